"""Races this checkout against another git revision: `python -m benchmarks.revision REVISION`.

Each timing has a new process and an empty cache folder, and the two revisions take turns.
"""

import argparse
import io
import itertools
import json
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import jaxbatch as jb
from benchmarks import flat, table
from benchmarks.loaders import WORKLOADS
from benchmarks.timing import time_turn
from benchmarks.workloads import photos, speech

ROOT = Path(__file__).parents[1]
_SECONDS = 1.0  # for which later epochs are timed


class Case(NamedTuple):
    """Writes a folder at some scale, and makes a loader of it with some cache options."""

    write: Callable[[Path, float], None]
    loader: Callable[..., jb.Loader]


def _write_flat(folder: Path, scale: float) -> None:
    ids = np.random.default_rng(0).integers(50_000, size=round(1e8 * scale), dtype=np.uint16)
    ids.tofile(folder / "train.bin")


def _flat(folder: Path, **cache: int) -> jb.Loader:
    source = jb.TokenFile(folder, flat.LENGTH, dtype="uint16", **cache)
    return jb.Loader(source, flat.BATCH, transform=jb.lm_inputs)


def _write_mixture(folder: Path, scale: float) -> None:
    rng = np.random.default_rng(0)
    for number in range(100):
        rng.integers(50_000, size=round(2e6 * scale), dtype=np.uint16).tofile(folder / f"{number}")


def _mixture(folder: Path, **cache: int) -> jb.Loader:
    paths = sorted(folder.iterdir())
    each = {name: size // len(paths) for name, size in cache.items()}
    sources = [jb.TokenFile(path, flat.LENGTH, dtype="uint16", **each) for path in paths]
    return jb.Loader(jb.mix(sources, [1] * len(paths)), flat.BATCH, transform=jb.lm_inputs)


def _write_parquet(folder: Path, scale: float) -> None:
    table.write_table(folder / "a.parquet", max(table.ROWS * scale, table.BATCH))


def _write_arrow(folder: Path, scale: float) -> None:
    _write_parquet(folder, scale)
    rows = pq.read_table(folder / "a.parquet")
    (folder / "a.parquet").unlink()
    with pa.ipc.new_stream(folder / "a.arrow", rows.schema) as writer:
        writer.write_table(rows, max_chunksize=table.GROUP_ROWS)


def _table(folder: Path, **cache: int) -> jb.Loader:
    return jb.Loader(jb.Table(folder, **cache), table.BATCH, buckets=[table.WIDTH])


def _write_hdf5(folder: Path, scale: float) -> None:
    x = np.random.default_rng(0).integers(64, size=(round(25_600 * scale), 4096), dtype=np.uint8)
    with h5py.File(folder / "a.h5", "w") as file:
        file.create_dataset("x", data=x, chunks=(min(256, len(x)), 4096), compression=1)


def _write_tars(folder: Path, scale: float) -> None:
    rng = np.random.default_rng(0)
    for shard in range(8):
        with tarfile.open(folder / f"{shard}.tar", "w") as archive:
            for row in range(round(4000 * scale)):
                np.save(content := io.BytesIO(), rng.integers(256, size=3072, dtype=np.uint8))
                for name, data in {"npy": content.getvalue(), "cls": b"%d" % (row % 10)}.items():
                    member = tarfile.TarInfo(f"{shard}-{row}.{name}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))


CASES = {
    **{name: Case(kind.write, kind.loader) for name, kind in WORKLOADS.items()},
    "flat": Case(_write_flat, _flat),
    "mixture": Case(_write_mixture, _mixture),
    "table": Case(_write_parquet, _table),
    "arrow": Case(_write_arrow, _table),
    "hdf5": Case(_write_hdf5, lambda folder, **cache: jb.Loader(jb.Arrays(folder, **cache), 128)),
    "tars": Case(_write_tars, lambda folder, **cache: jb.Loader(jb.Tars(folder, **cache), 128)),
    "photos": Case(
        lambda folder, scale: photos.write(folder, scale / 2),
        lambda folder, **cache: jb.Loader(
            jb.Images(folder, photos.SIZE, crop="random", **cache), photos.BATCH
        ),
    ),
    "speech": Case(
        speech.write,
        lambda folder, **cache: jb.Loader(
            jb.Audio(folder, speech.RATE, **cache), jb.Budget(speech.BUDGET, multiple_of=1)
        ),
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.revision", description=__doc__)
    parser.add_argument("revision")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--scale", type=float, default=1.0)
    args = parser.parse_args()
    print("| Workload | Cache | First epoch, ms | Speed | Later, µs a batch | Speed |")
    print("|---|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as other:
        archive = ["git", "archive", "--end-of-options", args.revision, "jaxbatch"]
        with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(archive, cwd=ROOT))) as tar:
            tar.extractall(other, filter="data")
        for name in args.only:
            with tempfile.TemporaryDirectory() as folder:
                CASES[name].write(Path(folder), args.scale)
                size = sum(path.stat().st_size for path in Path(folder).rglob("*"))
                for label, cache in {"default": {}, "a tenth": {"cache_bytes": size // 10}}.items():
                    ours, theirs = _race([str(ROOT), other], [name, folder, cache], args.rounds)
                    first, later = ours[0] * 1e3, ours[1] * 1e6
                    speeds = [f"{b / a:.2f}" for a, b in zip(ours, theirs, strict=True)]
                    cells = name, label, f"{first:,.0f}", speeds[0], f"{later:,.0f}", speeds[1]
                    print("|", " | ".join(cells), "|", flush=True)


def _race(packages: list[str], job: list[Any], rounds: int) -> list[list[float]]:
    """Returns the medians of `measure(*job)` with the jaxbatch in each of these folders."""
    code = "import sys; from benchmarks.revision import measure; measure(sys.argv[1])"
    found: dict[str, list[list[float]]] = {package: [] for package in packages}
    for turn, package in itertools.product(range(rounds), packages):
        package = package if turn % 2 else packages[1 - packages.index(package)]
        with tempfile.TemporaryDirectory() as cache:
            env = {"PYTHONPATH": os.pathsep.join([package, str(ROOT)]), "JAXBATCH_CACHE_DIR": cache}
            command = [sys.executable, "-P", "-c", code, json.dumps(job)]
            found[package].append(
                json.loads(subprocess.check_output(command, env=os.environ | env))
            )
    return [[*map(statistics.median, zip(*own, strict=True))] for own in found.values()]


def measure(job: str) -> None:
    """Prints the seconds from the path to a first epoch's end, and those of a later batch."""
    name, folder, cache = json.loads(job)
    jax.block_until_ready(jb.Loader({"x": [1]}, 1)[0])  # imports, and starts JAX

    def epoch() -> None:
        for batch in loader:
            jax.block_until_ready(batch)

    began = time.perf_counter()
    with CASES[name].loader(Path(folder), **cache) as loader:
        epoch()
        first = time.perf_counter() - began
        print(json.dumps([first, time_turn(epoch, _SECONDS) / len(loader)]))


if __name__ == "__main__":
    main()
