"""A job in pieces: kept when its process is killed, and shared out among processes."""

import os
import signal
import subprocess

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxbatch as jb
from jaxbatch.storage import sharing
from jaxbatch.storage.cache import Cache
from tests.helpers import python_command
from tests.sources.test_tars import write_tar

pytest.importorskip("fcntl")
KEYS = [("piece", number) for number in range(6)]

# Does the pieces in order, and stops within the one that is named until it gets a line.
WORKER = """
import sys
import numpy as np
from jaxbatch.storage.cache import Cache
from jaxbatch.storage.sharing import shared_map

def work(number):
    print(number, flush=True)
    if number == int(sys.argv[2]):
        input()
    return {"by": np.array(1)}

keys = [("piece", number) for number in range(6)]
pieces = shared_map(work, keys, Cache(cache_dir=sys.argv[1]), threads=1, title="")
print([int(piece["by"]) for piece in pieces])
"""


@pytest.fixture
def at_piece_2(tmp_path):
    """A process that has done pieces 0 and 1, and is at work on piece 2."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*python_command(WORKER), tmp_path, "2"], **pipes) as process:
        try:
            assert [process.stdout.readline() for _ in range(3)] == ["0\n", "1\n", "2\n"]
            yield process
        finally:
            process.kill()


def finish(folder, after_last=lambda: None):
    """Returns who made each piece: 0 for this process, and 1 for the other."""

    def work(number):
        if number == 5:
            after_last()
        return {"by": np.array(0)}

    pieces = sharing.shared_map(work, KEYS, Cache(cache_dir=folder), threads=1, title="")
    return [int(piece["by"]) for piece in pieces]


@pytest.mark.slow
def test_processes_share_the_pieces_and_each_gets_all(tmp_path, at_piece_2):
    assert finish(tmp_path, lambda: print(file=at_piece_2.stdin, flush=True)) == [1, 1, 1, 0, 0, 0]
    assert at_piece_2.stdout.read() == "[1, 1, 1, 0, 0, 0]\n"
    assert not list(tmp_path.glob("claims-*/*"))


@pytest.mark.slow
def test_a_killed_process_leaves_its_pieces_and_no_claim(tmp_path, at_piece_2, monkeypatch):
    monkeypatch.setattr(sharing, "PATIENCE_SECONDS", 10**6)
    assert finish(tmp_path, at_piece_2.kill) == [1, 1, 0, 0, 0, 0]


@pytest.mark.slow
def test_a_process_that_hangs_is_not_waited_for_for_ever(tmp_path, at_piece_2, monkeypatch):
    monkeypatch.setattr(sharing, "PATIENCE_SECONDS", 0.1)
    os.kill(at_piece_2.pid, signal.SIGSTOP)
    assert finish(tmp_path) == [1, 1, 0, 0, 0, 0]


def test_without_locks_or_a_folder_each_does_its_own(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(38, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", refuse)
    assert finish(tmp_path) == finish(False) == [0] * 6


def test_an_error_keeps_what_was_done_and_progress_counts_it(tmp_path, monkeypatch):
    def fail():
        raise jb.DataError("The last piece is bad.")

    with pytest.raises(jb.DataError):
        finish(tmp_path, fail)
    counted, made = [], []
    monkeypatch.setattr(sharing.Progress, "update", lambda _, count: counted.append(count))
    work, sizes = (lambda n: made.append(n) or {"by": np.array(0)}), [3, 1, 4, 1, 5, 9]
    sharing.shared_map(work, KEYS, Cache(cache_dir=tmp_path), threads=1, title="", sizes=sizes)
    assert (made, counted) == ([5], sizes)


def write_tars(folder):
    for shard in range(12):
        write_tar(folder / f"{shard:02}.tar", {f"{shard}-{n}.x": bytes(30_000) for n in range(9)})
    return "Tars", "*.tar"


def write_table(folder):
    lists = [np.random.default_rng(n).integers(2**30, size=n % 300) for n in range(4000)]
    pq.write_table(pa.table({"x": lists}), folder / "a.parquet", row_group_size=20)
    return "Table", "a.parquet"


@pytest.mark.slow
@pytest.mark.parametrize("write", [write_tars, write_table])
def test_processes_that_open_one_source_fetch_it_once(web, write):
    kind, name = write(web.folder)
    code = f"""
        import aiohttp, jaxbatch as jb
        make = jb.{kind}
        print(flush=True), input()
        print(make("{web.url}/{name}").fingerprint())
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen(python_command(code), **pipes) for _ in range(2)]
    web.delay = 0.02  # so that they overlap
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    found = {process.communicate(timeout=120)[0].strip() for process in processes}
    assert found == {getattr(jb, kind)(web.folder).fingerprint()}
    assert web.sent < 1.1 * sum(path.stat().st_size for path in web.folder.iterdir())
