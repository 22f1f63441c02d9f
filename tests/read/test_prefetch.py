import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import jaxbatch as jb
from tests.helpers import Counting, prefetch_threads, python_command


def settled_reads(source, least):
    """Waits for that many reads, and then a little for any more."""
    deadline = time.monotonic() + 60
    while len(source.reads) < least and time.monotonic() < deadline:
        time.sleep(0.01)
    time.sleep(0.1)
    return len(source.reads)


def test_reads_ahead_but_only_so_far():
    delivered = threading.Event()

    class Held(Counting):
        def read(self, rows):
            if self.reads and threading.current_thread() is not threading.main_thread():
                delivered.wait(60)  # so that no later batch is ready to start early
            return super().read(rows)

    source = Held(10**6)
    with jb.Loader(source, 4, prefetch=3) as loader:
        source.reads.clear()
        batches = iter(loader)
        next(batches)
        delivered.set()
        assert settled_reads(source, 1 + 3) == 1 + 3


def test_two_batches_that_start_early_make_room_for_two_more_reads():
    source = Counting(10**6)

    def transform(batch):  # traced as the first batch starts, which lets the next reads finish
        settled_reads(source, 1 + 3)
        return batch

    with jb.Loader(source, 4, prefetch=3, transform=transform) as loader:
        source.reads.clear()
        batches = iter(loader)
        next(batches)
        assert settled_reads(source, 1 + 2 + 3) == 1 + 2 + 3


def test_without_prefetch_there_is_no_thread_and_no_early_read():
    source = Counting(100)
    batches = iter(jb.Loader(source, 4, prefetch=0))
    source.reads.clear()
    next(batches), next(batches)
    assert (source.reads, prefetch_threads()) == ([4, 4], [])


def test_no_thread_outlives_its_loop():
    loader = jb.Loader(Counting(10**4), 4)
    for _ in loader.stream(0):
        assert len(prefetch_threads()) == 1
        break
    assert not prefetch_threads()

    def interrupted():
        for _ in loader:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert not prefetch_threads()
    assert len(list(loader.stream(0, 9))) == 9
    assert not prefetch_threads()


def test_close_ends_held_iterators_and_leaves_the_loader_usable():
    with jb.Loader(Counting(10**4), 4) as loader:
        held = [iter(loader), loader.stream(0)]
        next(held[0]), next(held[1])
        assert len(prefetch_threads()) == 2
    assert not prefetch_threads()
    for loop in held:
        with pytest.raises(RuntimeError, match=r"loader was closed before its end.*loader.stream"):
            next(loop)
    assert next(iter(loader)).valid.all()


def test_closing_from_another_thread_is_an_error_in_the_running_loop():
    reading, closed = threading.Event(), threading.Event()

    class Waiting(Counting):
        def read(self, rows):
            if len(rows) > 1:
                reading.set()
                closed.wait(60)
            return super().read(rows)

    loader = jb.Loader(Waiting(100), 4)
    with ThreadPoolExecutor(1) as pool:
        epoch = pool.submit(list, loader)
        assert reading.wait(60)
        loader.close()
        closed.set()
        with pytest.raises(RuntimeError, match="loader was closed"):
            epoch.result()
    assert not prefetch_threads()


def test_a_loop_that_failed_does_not_then_end_as_if_whole():
    loader = jb.Loader(Counting(100, bad=[5]), 4, order="sequential")
    finished, loop = loader.stream(0, 1), loader.stream(1)
    with pytest.raises(OSError, match="sector 5"):
        next(loop)
    with pytest.raises(RuntimeError, match="it raised OSError"):
        next(loop)
    assert len(list(finished)) == 1
    loader.close()
    assert next(finished, None) is None


def test_a_slow_read_is_abandoned_between_records():
    slow = threading.Event()

    class Slow:
        def __len__(self):
            return 10_000

        def __getitem__(self, row):
            if row >= 1000 and threading.current_thread() is not threading.main_thread():
                slow.set()
                time.sleep(0.05)
            return row

    for _ in jb.Loader(jb.Records(Slow()), 1000, order="sequential", on_error="mask"):
        assert slow.wait(60)
        break
    assert not prefetch_threads()


# Each line is one write, since two threads may be ready at once. Python drops a KeyboardInterrupt
# that lands in a callback, such as JAX's for the garbage collector, so Ctrl-C is then sent again.
SCRIPT = """
    import os, signal, sys, threading, h5py, numpy as np, jaxbatch as jb

    def dropped(report):
        if report.exc_type is KeyboardInterrupt:
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        else:
            sys.__unraisablehook__(report)

    sys.unraisablehook = dropped
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("x", data=np.zeros((10**5, 64), np.uint8), compression="gzip")

    class Stuck(jb.Arrays):
        def read(self, rows):
            if threading.current_thread() is not threading.main_thread():
                os.write(1, b"ready\\n")
                threading.Event().wait()
            return super().read(rows)

    batches = jb.Loader({kind}("a.h5", cache_bytes=0), 64).stream(0)
    next(batches)
    os.write(1, b"ready\\n")
    {then}
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "then", "interrupt"),
    [("jb.Arrays", "", False), ("jb.Arrays", "for _ in batches: pass", True), ("Stuck", "", True)],
)
def test_the_process_ends(tmp_path, kind, then, interrupt):
    command = python_command(SCRIPT.format(kind=kind, then=then))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, **pipes) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            if interrupt:
                time.sleep(0.2)
                process.send_signal(signal.SIGINT)
            _, errors = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == (-signal.SIGINT if interrupt else 0), errors
    assert "Exception ignored" not in errors
