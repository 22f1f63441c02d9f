import os
import signal
import subprocess
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image

import jaxbatch as jb
from tests.helpers import plain, python_command, rows_of, run_python

pytestmark = pytest.mark.slow

ROWS = {"x": np.arange(40)}


def alive(pid):
    """A killed orphan stays a zombie where nothing collects it."""
    status = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return status.stdout.strip()[:1] not in ("", "Z")


def wait_until_gone(pids):
    deadline = time.monotonic() + 30
    while any(map(alive, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(alive, pids))


def pids_in(batches):
    return {pid for batch in batches for pid in batch["pid"][batch.valid].tolist()}


def test_processes_give_the_same_batches_and_last_until_the_loader_ends():
    def work(row, rng):
        return {"noise": rng.random(5000, np.float32), "x": row["x"], "pid": os.getpid()}

    def values(batches):
        return [plain(batch.replace(pid=batch["x"])) for batch in batches]

    source = jb.map_rows(ROWS, work)
    with jb.Loader(source, 16, workers=2, processes=True) as loader:
        first, second = list(loader), list(loader)
        next(iter(loader))  # leaves tasks behind
        assert values([*first, *second, loader[6]]) == values(jb.Loader(source, 16).stream(0, 7))
        pids = pids_in(first)
        assert pids_in([*second, loader[9]]) <= pids
        assert (len(pids), os.getpid() in pids) == (2, False)
    assert not any(map(alive, pids))
    pids = pids_in([loader[0]])
    del loader
    assert not any(map(alive, pids))


def test_processes_end_with_a_loader_whose_loop_was_left_in_a_read():
    parent = os.getpid()

    def work(row, rng):
        if os.getpid() != parent and row["x"] > 0:
            time.sleep(600)
        return {"pid": os.getpid()}

    loader = jb.Loader(jb.map_rows(ROWS, work), 1, order="sequential", workers=1, processes=True)
    pids = pids_in([next(iter(loader))])
    del loader
    assert not any(map(alive, pids))


def test_errors_keep_their_type_step_and_row():
    class Odd(Exception):
        def __init__(self, a, b):  # so it cannot be unpickled
            super().__init__(f"{a} and {b}")

    def work(row, rng):
        if row["x"] == 13:
            raise KeyError("thirteen")
        if row["x"] == 22:
            raise Odd(1, 2)
        return row

    options = {"order": "sequential", "workers": 1, "processes": True}
    with jb.Loader(jb.map_rows(ROWS, work), 4, **options) as loader:
        with pytest.raises(KeyError, match=r"(?s)thirteen.*row 13, at step 3.*in work"):
            list(loader)
        assert loader.step == 3
        with pytest.raises(RuntimeError, match=r"(?s)Odd: 1 and 2.*row 22, at step 5"):
            loader[5]
    masking = jb.Loader(jb.map_rows(ROWS, work), 4, on_error="mask", **options)
    with masking, pytest.warns(UserWarning, match="Masked row"):
        assert rows_of(masking) == [row for row in range(40) if row not in (13, 22)]


def test_a_worker_that_dies_is_an_error_and_loses_no_batch(tmp_path):
    def work(row, rng):
        if row["x"] == 13 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return row

    options = {"order": "sequential", "workers": 2, "processes": True, "on_error": "mask"}
    with jb.Loader(jb.map_rows(ROWS, work), 4, **options) as loader:
        batches = []
        with pytest.raises(RuntimeError, match=r"worker process died of signal 9.*loader.stream"):
            batches.extend(loader)
        batches.extend(loader.stream(stop=10))
    assert rows_of(batches) == list(range(40))


def test_a_source_that_cannot_be_pickled_says_so():
    lock = threading.Lock()
    source = jb.map_rows(ROWS, lambda row, rng: row | {"held": lock.locked()})
    with pytest.raises(TypeError, match=r"cannot be pickled.*_thread.lock.*use threads"):
        jb.Loader(source, 4, workers=1, processes=True)[0]


def test_a_script_needs_no_guard_and_its_random_data_set_repeats(tmp_path):
    Path(tmp_path, "script.py").write_text("""
import importlib.util, os, random, sys
import jax, numpy as np, jaxbatch as jb

jax.random.key(0)
print("ran")
torch = importlib.util.find_spec("torch") and importlib.import_module("torch")
copies = []

class Augmenting:
    def __len__(self):
        return 12
    def __getitem__(self, row):
        draws = [random.random(), np.random.random()]
        draws.append(float(torch.rand(())) if torch else random.random())
        return {"draws": draws, "jax": "jax" in sys.modules, "copies": len(copies)}
    def __getitems__(self, rows):
        return [self[row] for row in rows]
    def __reduce__(self):
        return lambda: copies.append(0) or Augmenting(), ()

class Own:
    def __len__(self):
        return 12
    def read(self, rows):
        return {"draws": np.random.random((len(rows), 3))}

def epochs(source, size, workers):
    with jb.Loader(source, size, workers=workers, processes=True, order="sequential") as loader:
        batches = [*loader, *loader]
    return {name: np.concatenate([b[name] for b in batches]) for name in batches[0].keys()}

source = jb.Records(Augmenting())
one, two = epochs(source, 6, 1), epochs(source, 4, 2)
assert (one["draws"] == two["draws"]).all() and len(np.unique(one["draws"])) == 72
assert not one["jax"].any() and (one["copies"] == 1).all()
one, two = (epochs(Own(), size, 1)["draws"] for size in (6, 4))
assert (one == two).all() and len(np.unique(one)) == 72
""")
    assert (
        run_python("import runpy; runpy.run_path('script.py', None, '__main__')", cwd=tmp_path)
        == "ran\n"
    )


def test_workers_end_when_their_parent_is_killed():
    code = """
        import os, time, jaxbatch as jb
        parent = os.getpid()

        def work(row, rng):
            if os.getpid() != parent:
                os.write(1, b"%d\\n" % os.getpid())
                time.sleep(600)
            return row

        jb.Loader(jb.map_rows({"x": [1, 2]}, work), 2, workers=2, processes=True)[0]
    """
    with subprocess.Popen(python_command(code), stdout=subprocess.PIPE) as parent:
        try:
            pids = [int(parent.stdout.readline()) for _ in range(2)]
            assert all(map(alive, pids))
        finally:
            parent.kill()
    wait_until_gone(pids)


@pytest.mark.parametrize("kind", ["pictures", "recordings"])
def test_processes_together_keep_as_many_rows_as_one_would(tmp_path, kind):
    rng = np.random.default_rng(0)
    for row in range(40):  # of 12 kB each, once decoded
        if kind == "pictures":
            pixels = rng.integers(256, size=(64, 64, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(tmp_path / f"{row}.png")
        else:
            soundfile.write(tmp_path / f"{row}.flac", rng.random(6000) - 0.5, 8000, "PCM_16")
    make, size = (jb.Images, 64) if kind == "pictures" else (jb.Audio, 8000)
    source = make(tmp_path, size, label=None, cache_bytes=800_000)  # half holds 32 rows
    expected = [*map(plain, jb.Loader(source, 12).stream(0, 12))]
    with jb.Loader(source, 12, workers=2, processes=True) as loader:
        batches = list(loader)
        for path in tmp_path.iterdir():
            path.unlink()
        assert [*map(plain, [*batches, *loader, *loader])] == expected
