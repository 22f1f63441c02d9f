import json
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch.errors import SourceError
from tests.helpers import DATA, plain, random_instances, rows_of, write_shard
from tests.servers import web  # noqa: F401

INSTANCES = random_instances(50)
each_cache = pytest.mark.parametrize("cache_bytes", [0, 10**6])


def check(source, instances):
    rows = np.random.default_rng(0).integers(len(instances), size=3 * len(instances))
    fields = source.read(rows)
    assert source.lengths.tolist() == [len(instance["token_ids"]) for instance in instances]
    for at, instance in enumerate(instances[row] for row in rows):
        targets = np.zeros(len(instance["token_ids"]), np.int64)
        targets[instance["masked_lm_positions"]] = np.add(instance["masked_lm_label_ids"], 1)
        assert fields["input_ids"][at].tolist() == instance["token_ids"]
        assert fields["mlm_targets"][at].tolist() == targets.tolist()
        assert fields["segment_a_length"][at] == instance["segment_a_length"]


def rewrite(path, file_options=None, **changes):
    """Writes the shard again with h5py. A change is a dataset's values, or else its options."""
    with h5py.File(path) as file:
        arrays = {name: file[name][()] for name in file}
    with h5py.File(path, "w", **file_options or {}) as file:
        for name, array in arrays.items():
            change = changes.get(name, changes.get("every", {}))
            change = change(array) if callable(change) else change
            if isinstance(change, dict):
                file.create_dataset(name, data=array, **change)
            elif change is not None:
                file[name] = change


@each_cache
def test_a_shard_from_the_legacy_code(cache_bytes):
    instances = list(map(json.loads, (DATA / "instances.jsonl").read_text().splitlines()))
    check(jb.TokenShards(DATA / "epoch_0.shard0.h5", cache_bytes=cache_bytes), instances)


def test_a_shard_of_version_1():
    with h5py.File(DATA / "shard_v1.h5") as file:
        expected = [file["sequences"][a:b].tolist() for a, b in file["sequence_offsets"]]
    source = jb.TokenShards(DATA / "shard_v1.h5")
    assert [ids.tolist() for ids in source.read(np.arange(len(source)))["input_ids"]] == expected


@each_cache
@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"every": lambda a: {"chunks": (7, *a.shape[1:]), "maxshape": (None, *a.shape[1:])}},
        {"every": {"compression": "gzip", "shuffle": True}},
        {"every": {"compression": "lzf", "fletcher32": True}},
        {"every": {"dtype": ">i8"}},
        {"every": {"chunks": True}, "file_options": {"userblock_size": 512}},
        {"every": {"chunks": True}, "file_options": {"libver": "latest"}},
    ],
)
def test_any_storage_layout(tmp_path, layout, cache_bytes):
    rewrite(write_shard(tmp_path / "a.h5", INSTANCES), **layout)
    check(jb.TokenShards(tmp_path / "a.h5", cache_bytes=cache_bytes), INSTANCES)


@pytest.mark.parametrize("kind", ["link", "virtual", "external"])
def test_tokens_that_lie_in_another_file(tmp_path, kind):
    real, front = write_shard(tmp_path / "real.h5", INSTANCES), tmp_path / "front.h5"
    with h5py.File(real) as old, h5py.File(front, "w") as new:
        for name, dataset in old.items():
            if kind == "link":
                new[name] = h5py.ExternalLink(real, name)
            elif kind == "external":
                new.create_dataset(name, data=dataset[()], external=str(tmp_path / name))
            else:
                layout = h5py.VirtualLayout(dataset.shape, dataset.dtype)
                layout[...] = h5py.VirtualSource(dataset)
                new.create_virtual_dataset(name, layout)
    check(jb.TokenShards(front, cache_bytes=0), INSTANCES)
    if kind == "virtual":
        real.unlink()
        with pytest.raises(jb.DataError, match=r"front\.h5.*real\.h5"):
            jb.TokenShards(front)


@each_cache
def test_ranges_in_any_order_and_overlapping(tmp_path, cache_bytes):
    rows = [9, 3, 3, 40, 0]
    indexed = ["sequence_offsets", "masked_lm_offsets", "segment_a_lengths"]
    rewrite(write_shard(tmp_path / "a.h5", INSTANCES), **dict.fromkeys(indexed, lambda a: a[rows]))
    check(jb.TokenShards(tmp_path / "a.h5", cache_bytes=cache_bytes), [INSTANCES[r] for r in rows])


@each_cache
@pytest.mark.parametrize("largest", [65_534, 65_535, 2**31 - 1])
def test_many_files_of_different_types(tmp_path, largest, cache_bytes):
    wide = {"token_ids": [largest, 0], "segment_a_length": 1}
    wide |= {"masked_lm_positions": [0, 1], "masked_lm_label_ids": [0, largest]}
    for name, instances in {"a": INSTANCES, "b": [], "c": [], "d": [wide]}.items():
        write_shard(tmp_path / f"{name}.h5", instances)
    rewrite(tmp_path / "c.h5", every=np.zeros(0))  # as the legacy code wrote an empty shard
    (tmp_path / "a.sample.json").touch()
    for paths in (
        tmp_path,
        tmp_path / "*.h5",
        tmp_path.glob("*.h5"),
        sorted(tmp_path.glob("*.h5")),
    ):
        source = jb.TokenShards(paths, cache_bytes=cache_bytes)
        check(source, [*INSTANCES, wide])
    assert source.locate(50) == (str(tmp_path / "d.h5"), 0)
    batch = jb.Loader(source, 1, order="sequential")[50]
    assert jb.mlm_inputs(batch)["labels"].tolist()[0][:2] == [0, largest]
    assert batch["mlm_targets"].dtype == (np.uint16 if largest == 65_534 else np.uint32)


def test_a_shard_without_masks_sends_no_targets(tmp_path):
    batch = jb.Loader(jb.TokenShards(write_shard(tmp_path / "a.h5", [{"token_ids": [5]}])), 1)[0]
    assert set(batch.keys()) == {"input_ids", "length", "segment_a_length"}
    assert jb.mlm_inputs(batch)["labels"].tolist() == [[-100]]


@pytest.mark.parametrize("layout", [{}, {"every": {"compression": "gzip"}}])
def test_threads_and_the_cache_change_nothing(tmp_path, layout):
    rewrite(write_shard(tmp_path / "a.h5", INSTANCES), **layout)
    cached, source = jb.TokenShards(tmp_path), jb.TokenShards(tmp_path, cache_bytes=0)
    expected = [plain(batch) for batch in jb.Loader(cached, 4, buckets=2).stream(0, 30)]
    with ThreadPoolExecutor(3) as pool:
        runs = pool.map(lambda _: list(jb.Loader(source, 4, buckets=2).stream(0, 30)), range(3))
        assert all([plain(batch) for batch in run] == expected for run in runs)
    jb.Loader(source, 4).load_state_dict(jb.Loader(cached, 4).state_dict())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"masked_lm_offsets": None}, "no dataset 'masked_lm_offsets'"),
        ({"sequences": lambda a: a[:-1]}, "gives instance 49 the range"),
        ({"sequence_offsets": lambda a: a[:, ::-1]}, "gives instance 0 the range"),
        ({"sequence_offsets": lambda a: a.astype(int) - 1}, "the range -1 to"),
        ({"sequence_offsets": lambda a: a[:, 0]}, r"should be integers of shape \(N, 2\)"),
        ({"sequences": lambda a: a / 2}, "is float64"),
        ({"sequences": 5}, r"of shape \(\)"),
        ({"segment_a_lengths": lambda a: a[1:]}, "has 50 entries, but.* has 49"),
        ({"masked_lm_label_ids": lambda a: a[1:]}, "masked_lm_label_ids has"),
    ],
)
def test_a_malformed_shard_is_named(tmp_path, changes, message):
    rewrite(write_shard(tmp_path / "a.h5", INSTANCES), **changes)
    with pytest.raises(jb.DataError, match=f"a.h5' is not a usable token shard: .*{message}"):
        jb.TokenShards(tmp_path / "a.h5")


@pytest.mark.parametrize("chunks", [None, (1024,)])
def test_a_dataset_that_claims_a_terabyte(tmp_path, chunks):
    rewrite(write_shard(tmp_path / "a.h5", INSTANCES), masked_lm_label_ids=None)
    with h5py.File(tmp_path / "a.h5", "a") as file:
        file.create_dataset("masked_lm_label_ids", (2**39,), "u2", chunks=chunks)
    with pytest.raises(jb.DataError, match="never written"):
        jb.TokenShards(tmp_path)


def test_a_truncated_newer_missing_or_empty_shard(tmp_path):
    path = write_shard(tmp_path / "a.h5", INSTANCES)
    whole = path.read_bytes()
    with h5py.File(path, "a") as file:
        file.attrs["format_version"] = 2
    with pytest.raises(jb.DataError, match=r"format version 2.*Upgrade"):
        jb.TokenShards(path)
    for size in (0, 100, len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(jb.DataError, match=r"a\.h5' cannot be read as HDF5"):
            jb.TokenShards(path)
    with pytest.raises(jb.DataError, match=r"hdf' does not exist"):
        jb.TokenShards(tmp_path / "*.hdf")
    with pytest.raises(jb.DataError, match="no instances"):
        jb.TokenShards(write_shard(path, []))


@each_cache
def test_a_bad_instance_is_named_or_masked(tmp_path, cache_bytes):
    instances = [
        {"token_ids": [i, 9], "masked_lm_positions": [0], "masked_lm_label_ids": [i]}
        for i in range(9)
    ]
    rewrite(
        write_shard(tmp_path / "a.h5", instances),
        masked_lm_positions=[0, 2, 0, 0, 0, 0, 0, 0, 0],
        sequences=lambda ids: np.where(ids == 5, 2**32 + 5, ids.astype(np.int64)),
    )
    source = jb.TokenShards(tmp_path, cache_bytes=cache_bytes)
    with pytest.raises(jb.DataError, match=r"Instance 1 of .*a\.h5' has a masked position"):
        jb.Loader(source, 9, order="sequential")[0]
    with pytest.warns(UserWarning, match="Masked row 1 and 1 more"):
        batch = jb.Loader(source, 9, order="sequential", on_error="mask")[0]
    assert rows_of([batch]) == [0, 2, 3, 4, 6, 7, 8]
    assert batch["mlm_targets"].tolist() == [[0 if i in (1, 5) else i + 1, 0] for i in range(9)]


def test_a_shard_that_is_replaced_is_never_masked(tmp_path):
    source = jb.TokenShards(write_shard(tmp_path / "a.h5", INSTANCES), cache_bytes=0)
    loader = jb.Loader(source, 4, on_error="mask")
    write_shard(tmp_path / "a.h5", INSTANCES[::-1])
    with pytest.raises(jb.DataError, match="was changed"):
        list(loader)


@pytest.mark.parametrize("layout", [{}, {"every": {"compression": "gzip"}}])
@each_cache
def test_shards_at_a_url(web, layout, cache_bytes):  # noqa: F811
    for name, part in {"a": INSTANCES[:20], "b": INSTANCES[20:]}.items():
        rewrite(write_shard(web.folder / f"{name}.h5", part), **layout)
    source = jb.TokenShards(f"{web.url}/*.h5", cache_bytes=cache_bytes)
    check(source, INSTANCES)
    assert source.locate(20) == (f"{web.url}/b.h5", 0)
    assert source.fingerprint() == jb.TokenShards(web.folder).fingerprint()
    np.testing.assert_equal(source.description.block_rows, [20, 30] if layout else None)


@each_cache
def test_a_copy_is_small_and_notices_a_change_behind_a_link(tmp_path, cache_bytes):
    instances = random_instances(400)
    real = write_shard(tmp_path / "real.h5", instances)
    with h5py.File(real) as old, h5py.File(tmp_path / "front.h5", "w") as new:
        for name in old:
            new[name] = h5py.ExternalLink(real, name)
    source = jb.TokenShards(tmp_path / "front.h5", cache_bytes=cache_bytes)
    jb.Loader(source, 4)[0]
    content = pickle.dumps(source)
    assert len(content) < 1600
    check(pickle.loads(content), instances)
    write_shard(real, instances[::-1])
    for reader in [pickle.loads(content), source][: 1 if cache_bytes else 2]:
        with pytest.raises(SourceError, match=r"real\.h5' was changed"):
            reader.read([0])


def test_a_shard_that_is_cut_while_it_is_opened(tmp_path, monkeypatch):
    path, read = write_shard(tmp_path / "a.h5", INSTANCES), h5py.Dataset.__getitem__
    monkeypatch.setattr(h5py.Dataset, "__getitem__", lambda *a: os.truncate(path, 999) or read(*a))
    with pytest.raises(SourceError, match="was changed"):
        jb.TokenShards(path)
