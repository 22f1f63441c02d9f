import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import jax
import numpy as np

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"


def write_files(root, files):
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return root


def read_all(source):
    return source.read(np.arange(len(source)))


def rows_of(batches):
    """The source's row numbers of the valid rows, in order."""
    return [row for batch in batches for row in batch.index.tolist() if row >= 0]


def plain(batch):
    """All that a batch holds, as lists that compare with ==."""
    fields = {name: (str(array.dtype), array.tolist()) for name, array in batch.items()}
    return fields, batch.index.tolist(), jax.random.key_data(batch.rngs).tolist()


def prefetch_threads():
    return [thread for thread in threading.enumerate() if thread.name == "jaxbatch-prefetch"]


def python_command(code):
    return [sys.executable, "-c", textwrap.dedent(code)]


def run_python(code, **options):
    done = subprocess.run(
        python_command(code), capture_output=True, text=True, timeout=120, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


class Counting:
    """A source of any size whose row `i` holds `i`, and that fails on the `bad` rows."""

    def __init__(self, size, bad=()):
        self.size, self.bad, self.reads = size, set(bad), []

    def __len__(self):
        return self.size

    def read(self, rows):
        self.reads.append(len(rows))
        for row in self.bad.intersection(rows.tolist()):
            raise OSError(f"sector {row} is gone")
        return {"x": rows}
