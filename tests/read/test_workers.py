import threading
import time

import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch.limits import usable_cores
from tests.helpers import Counting, numbered, plain, prefetch_threads, rows_of


class Slow:
    """Takes a little while, by chance, so that tasks end out of order. It counts calls at once."""

    def __init__(self, size, bad=()):
        self.size, self.bad, self.now, self.most = size, bad, [], 0

    def __len__(self):
        return self.size

    def __getitem__(self, row):
        self.now.append(row)
        self.most = max(self.most, len(self.now))
        time.sleep(row * 7 % 3 / 2000)
        self.now.remove(row)
        if row in self.bad:
            raise OSError(f"sector {row} is gone")
        return {"x": np.full(1 + row % 5, row)}


def records(dataset, **options):
    return jb.Records(dataset, lengths=1 + np.arange(len(dataset)) % 5, **options)


@pytest.mark.parametrize(
    "shapes", [{"buckets": 2}, {"pack": 9}, {"buckets": [3], "too_long": "crop"}]
)
def test_batches_are_the_same_for_any_number_of_workers(shapes):
    source = records(Slow(45), thread_safe=True)
    expected = [plain(batch) for batch in jb.Loader(source, 8, prefetch=0, **shapes).stream(0, 9)]
    for workers, prefetch in (3, 2), (16, 1), (4, 0):
        loader = jb.Loader(source, 8, workers=workers, prefetch=prefetch, **shapes)
        assert [plain(batch) for batch in loader.stream(0, 9)] == expected
        assert plain(loader[5]) == expected[5]
        assert not prefetch_threads()


def test_one_batch_is_shared_out_among_the_workers():
    barrier = threading.Barrier(4, timeout=60)

    def meet(row, rng):
        if threading.current_thread() is not threading.main_thread():
            barrier.wait()
        return {"thread": threading.current_thread().native_id}

    batch = jb.Loader(jb.map_rows(Counting(100), meet), 4, workers=4)[3]
    assert len(set(batch["thread"].tolist())) == 4


@pytest.mark.slow
@pytest.mark.parametrize("processes", [False, True])
def test_a_shared_batch_equals_one_that_is_read_whole(processes):
    def work(row, rng):
        if row["x"] == 4:
            raise OSError("unreadable")
        large = rng.integers(0, 256, 2**14, np.uint8)
        return {"large": large, "odd": row["x"] % 2 == 1, "none": np.zeros(0, np.float32)}

    # The parts are of unequal size, and the last is all filler.
    source, options = jb.map_rows(Counting(6), work), {"on_error": "mask", "order": "sequential"}
    with pytest.warns(UserWarning, match="Masked row 4"):
        whole = jb.Loader(source, 10, workers=1, **options)[0]
    loader = jb.Loader(source, 10, workers=3, processes=processes, **options)
    with loader, pytest.warns(UserWarning, match="Masked row 4"):
        assert plain(loader[0]) == plain(whole)


def test_single_steps_use_the_same_threads_until_the_loader_is_closed(monkeypatch):
    monkeypatch.setattr("jaxbatch.threads._IDLE_SECONDS", 600)
    barrier, used = threading.Barrier(2, timeout=60), set()

    def meet(row, rng):
        if threading.current_thread() is not threading.main_thread():
            used.add(threading.current_thread())
            barrier.wait()
            time.sleep(0.005)  # or later steps would be too quick to share out
        return row

    with jb.Loader(jb.map_rows(Counting(100), meet), 2, workers=2) as loader:
        assert len([loader[step] for step in range(5)]) == 5
        assert [thread.is_alive() for thread in used] == [True, True]
    assert not any(thread.is_alive() for thread in used)


@pytest.mark.parametrize("row", [1, 17, 38])
def test_an_error_comes_at_its_own_step_with_its_row(row):
    source, batches = records(Slow(40, [row, 39]), thread_safe=True), []
    loader = jb.Loader(source, 4, order="sequential", workers=8)
    with pytest.raises(OSError, match=f"(?s)sector {row} .*row {row}, at step {row // 4}"):
        batches.extend(loader)
    assert rows_of(batches) == list(range(row // 4 * 4))
    masking = jb.Loader(source, 4, workers=8, on_error="mask")
    with pytest.warns(UserWarning, match="Masked row"):
        assert sorted(rows_of(masking)) == sorted({*range(39)} - {row})


def test_a_data_set_is_called_by_one_thread_at_a_time_unless_it_is_thread_safe():
    dataset = Slow(40)
    with pytest.warns(UserWarning, match="workers=8 has no effect.*thread_safe=True") as caught:
        list(jb.Loader(records(dataset), 8, workers=8))
    list(jb.Loader(jb.map_rows(records(dataset), lambda row, rng: row), 8, workers=8))
    assert (dataset.most, caught[0].filename) == (1, __file__)
    dataset.thread_safe = True
    list(jb.Loader(records(dataset), 8, workers=8))
    assert dataset.most > 1


def test_the_default_goes_by_the_source():
    mapped, cores = jb.map_rows(numbered([1]), lambda row, rng: row), min(usable_cores(), 32)
    assert [jb.Loader(s, 1).workers for s in (numbered([1]), Counting(1), mapped)] == [1, 1, cores]
    assert jb.Loader(mapped, 1, prefetch=0).workers == 1


def test_the_rows_in_flight_are_bounded():
    class Large(Counting):
        thread_safe = True

        def read(self, rows):
            self.reads.append(len(rows))
            return {"x": np.broadcast_to(np.uint8(0), (len(rows), 2**20))}

    source = Large(10**4)
    with jb.Loader(source, 4, workers=3) as loader:
        source.reads.clear()
        batches = loader.stream(0)
        for _ in range(30):
            next(batches)
        time.sleep(0.2)
        # Two tasks for each worker and the one being handed out, of 16 MiB each.
        assert max(source.reads) <= 16
        assert 0 < sum(source.reads) - 30 * 4 <= (2 * 3 + 1) * 16


def test_two_wrappers_of_one_data_set_take_turns_too():
    class Part:  # as PyTorch's random_split makes
        def __init__(self, dataset):
            self.dataset = dataset

        def __len__(self):
            return len(self.dataset)

        def __getitem__(self, row):
            return self.dataset[row]

    dataset = Slow(40)
    assert (
        len(list(zip(*(jb.Loader(records(Part(dataset)), 8) for _ in range(2)), strict=True))) == 5
    )
    assert dataset.most == 1


class Waiting(Counting):
    thread_safe = True

    def read(self, rows):
        time.sleep(0.04 * len(rows) * (threading.current_thread() is not threading.main_thread()))
        return {"x": rows}


@pytest.mark.parametrize(("workers", "grows"), [(None, True), (1, False)])
def test_the_default_rises_if_reads_wait_as_on_a_network_disk(monkeypatch, workers, grows):
    monkeypatch.setattr(time, "process_time", time.thread_time)  # leaves other tests' threads out
    monkeypatch.setattr("jaxbatch.read.tasks.usable_cores", lambda: 1)
    loader = jb.Loader(Waiting(16), 1, order="sequential", workers=workers)
    before = loader.workers
    assert rows_of(loader) == list(range(16))
    assert (loader.workers > before) == grows
