"""Clusters of real processes must see what one loader without a sharding sees."""

import asyncio
import json

import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import slow_pad, write_samples
from tests.hosts import cluster, fetching, worker

pytestmark = pytest.mark.slow

SIZES = {"1x1": (1, 1), "1x4": (1, 4), "2x2": (2, 2)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_samples(tmp_path_factory.mktemp("data"))
    loader = worker.loaders(folder)["in turn"]()
    list(loader.stream(0, 8))
    (folder / "state.json").write_text(json.dumps(loader.state_dict()))
    return folder


@pytest.fixture(scope="module", params=SIZES)
def reports(request, folder, tmp_path_factory):
    """What each process of one cluster saw."""
    (processes, devices), out = SIZES[request.param], tmp_path_factory.mktemp("reports")
    cluster.run("tests/hosts/worker.py", folder, out, processes=processes, devices=devices)
    return [json.loads((out / f"{number}.json").read_text()) for number in range(processes)]


def whole(views):
    """Puts the processes' pieces of each batch together. Copies of a row must be equal."""
    batches = []
    for parts in zip(*views, strict=True):
        batch = {}
        for name in parts[0]:
            rows = {}
            for slots, values in (piece for part in parts for piece in part[name]):
                for slot, value in zip(slots, values, strict=True):
                    assert rows.setdefault(slot, value) == value
            batch[name] = [rows[slot] for slot in range(len(rows))]
        batches.append(batch)
    return batches


def alone(batches):
    return whole([worker.seen(batches, None)])


def under(reports, prefix):
    found = {k: [report[k] for report in reports] for k in reports[0] if k.startswith(prefix)}
    assert found
    return found.items()


def test_global_batches_are_the_same(reports, folder):
    for name, make in worker.loaders(folder).items():
        loader = make()
        expected = alone([*loader, *loader])
        for key, views in under(reports, f"batches/{name}/"):
            assert whole(views) == expected, key


def test_device_functions_give_the_same(reports, folder):
    expected = alone([worker.loaders(folder)["packed"](transform=worker.device_functions)[1]])
    for key, views in under(reports, "functions/"):
        assert whole(views) == expected, key


def test_evaluation_counts_each_example_once_and_one_process_reads_it(reports):
    assert all(report["counts"] == [1] * 50 for report in reports)
    assert sorted(row for report in reports for row in report["rows read"]) == list(range(50))
    assert min(len(report["rows read"]) for report in reports) >= 48 // len(reports)


def test_predict_gives_every_process_the_whole_result(reports):
    rows = [np.arange(1, n + 1) + 1000 * row for row, n in enumerate(worker.LENGTHS)]
    expected = {
        "fixed": [4 * row + 1 for row in range(21)],
        "bucketed": [row.sum() for row in rows],
        "padded": [[*row, *[-1] * (worker.LENGTHS.max() - len(row))] for row in rows],
        "packed": slow_pad(rows, worker.LENGTHS.max()).tolist(),
    }
    for key, views in under(reports, "predictions/"):
        assert views == [expected] * len(reports), key


def test_no_collective_begins_before_a_late_process_has_come(reports):
    if len(reports) == 1:
        pytest.skip("it has no collectives")
    for call in ("Loader", "load_state_dict"):
        warning, was_there = reports[0][f"late/{call}"]
        assert "Process 0 is still waiting for the others" in warning
        assert set(was_there) == {True}
    assert "Process 1 is still waiting for the others" in reports[1]["late/resident"][0]
    assert set(reports[1]["late/resident"][1]) == {True}
    assert all(report["reconciled at the start"] for report in reports)


def test_only_cpus_forgo_the_early_copy_and_collectives_wait_until_they_are_due(reports):
    if len(reports) == 1:
        pytest.skip("tests/loader covers one process")
    due = ["collective", "batch"]
    for report in reports:
        assert report["order/cpu"] == ["copy", *due] * 4
        assert report["order/gpu"] == ["copy", "copy", *["copy", *due] * 2, *due * 2]


def test_orbax_restores_every_process(reports):
    if len(reports) == 1:
        pytest.skip("tests/loader covers one process")
    for report in reports:
        assert report["orbax"].keys() >= {"one tree", "v1", "json, own disks"}
        assert set(report["orbax"].values()) == {7}


def test_statistics_are_global(reports, folder):
    frames = np.hstack([np.load(path) for path in (folder / "features").iterdir()], dtype=float)
    for _, views in under(reports, "statistics/"):
        np.testing.assert_allclose(views, [[frames.mean(1), frames.std(1)]] * len(views), rtol=1e-5)


def test_a_row_that_one_process_cannot_read_is_masked_alike_everywhere(reports):
    for key, views in under(reports, "masked/"):
        batches = whole([batches for batches, _ in views])
        index, x = (np.concatenate([batch[name] for batch in batches]) for name in ("index", "x"))
        lost = np.flatnonzero(index != np.arange(16)).tolist()
        # Where both processes hold a row, the first one's copy stands.
        assert lost == ([] if len(views) > 1 and "across" in key else views[-1][1]), key
        assert views[-1][1]
        np.testing.assert_array_equal(x, np.maximum(index, 0))


def test_a_state_moves_between_cluster_sizes(reports, folder):
    loader = worker.loaders(folder)["in turn"]()
    assert whole([report["resumed"] for report in reports]) == alone(loader.stream(8, 12))
    assert all(report["state"] == loader.state_dict() for report in reports)
    assert reports[-1]["sums"] == [int(np.sum(batch["x"].tolist())) for batch in loader]


def test_one_process_can_ask_for_a_batchs_step_and_rows(reports, folder):
    assert reports[-1]["alone"] == [3, worker.loaders(folder)["in turn"]()[3].index.tolist()]
    assert [report["step"] for report in reports] == [3] * len(reports)


def test_processes_that_differ_are_all_told_at_the_start(reports):
    for number, report in enumerate(reports):
        step, rows, values, seed, unreadable, size, spec = report["refusals"]
        if len(reports) == 1:
            assert step is rows is values is seed is None
        else:
            assert "step is 0 in process 0 and 1 in process 1" in step
            assert "rows is 9 in process 0 and 10 in process 1" in rows
            assert "a sample of the rows differs in '0'" in values
            assert "seed is 0 in process 0 and 1 in process 1" in seed
            assert ("Process 1 could not make its loader" in unreadable) == (number == 0)
        assert "sector 0 is gone" in unreadable
        assert "only the batch axis" in spec
        if "batches/few/interleaved" in report:
            assert "batch_size is 10, which the 4 devices" in size
            assert size.endswith("use 8 or 12.")


def test_with_lanes_two_hosts_fetch_the_data_about_once(tmp_path):
    pytest.importorskip("aiohttp")
    tars, table = tmp_path / "tars", tmp_path / "table"
    samples, rows = fetching.write_tars(tars, 16, 33), fetching.write_table(table, 2, 16, 301)
    *shared, alone = fetching.fetched([(tars, samples, 4), (table, rows, 2), (table, rows, 1)], 2)
    assert max(shared) < 1.3
    assert alone > 1.9


@pytest.mark.parametrize("size", ["1x4", "2x2"])
def test_microbatches_and_split_time_hold_what_one_device_gets(size, tmp_path):
    np.save(path := tmp_path / "tokens.npy", np.arange(100) % 11)
    processes, devices = SIZES[size]
    printed = cluster.run("tests/hosts/layouts.py", path, processes=processes, devices=devices)
    assert "checked" in printed


def test_what_is_not_a_sharding_is_refused():
    with pytest.raises(TypeError, match=r"jax\.NamedSharding"):
        jb.Loader({"x": [1]}, 1, sharding="data")


def test_only_the_first_process_needs_orbaxs_temporary_folder(tmp_path, monkeypatch):
    class Renamed:
        async def await_creation(self):
            return tmp_path / "gone"

    async def save(process):
        monkeypatch.setattr("jax.process_index", lambda: process)
        await (await loader.save(Renamed()))

    loader = jb.Loader({"x": np.arange(4)}, 2)
    asyncio.run(save(1))
    with pytest.raises(FileNotFoundError):
        asyncio.run(save(0))
