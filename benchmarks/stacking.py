"""An epoch of a table whose columns are stacked, beside the same values as a ready matrix."""

import collections
import functools
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import jaxbatch as jb
from benchmarks.timing import Result, Settings, Target, race

ROWS, GROUP_ROWS, BATCH = 1_000_000, 2**16, 256
FLOATS, INTEGERS, CATEGORIES = 12, 4, (2, 7, 40, 1000)
STACKED, READY, ARRAY = "stacked columns", "a ready matrix", "a NumPy matrix"


def run(settings: Settings) -> Iterator[Result]:
    columns, matrix, y = _synthetic(round(ROWS * settings.scale))
    texts = [name for name, values in columns.items() if values.dtype.kind == "U"]
    options: dict[str, dict[str, Any]] = {
        READY: {},
        STACKED: {"categories": texts, "stack": {"x": list(columns)}},
    }
    lists = pa.FixedSizeListArray.from_arrays(matrix.reshape(-1), matrix.shape[1])
    tenth = (matrix.nbytes + y.nbytes) // 10
    with tempfile.TemporaryDirectory() as folder:
        paths = {READY: Path(folder, "ready.parquet"), STACKED: Path(folder, "columns.parquet")}
        for name, table in (READY, {"x": lists}), (STACKED, columns):
            pq.write_table(pa.table(table | {"y": y}), paths[name], row_group_size=GROUP_ROWS)
        for place, cache_bytes in ("past the cache", tenth), ("in memory", None):
            _epoch(_loader({"x": matrix, "y": y}))  # so that no first epoch compiles
            loaders, first = {}, {}
            for name, path in paths.items():
                began, cache_dir = time.perf_counter(), Path(folder, place, name)
                table = jb.Table(
                    path, cache_bytes=cache_bytes, cache_dir=cache_dir, **options[name]
                )
                loaders[name] = _loader(table)
                _epoch(loaders[name])
                first[name] = time.perf_counter() - began
            loaders[ARRAY] = _loader({"x": matrix, "y": y})
            yield from _later_epochs(place, loaders, settings)
            title = f"Stacked columns {place}, from the path to the end of the first epoch"
            yield Target(title, first[STACKED], "s")
            yield Target(f"{title}, against {READY}", first[STACKED] / first[READY], "x")


def _later_epochs(
    place: str, loaders: dict[str, jb.Loader], settings: Settings
) -> Iterator[Result]:
    calls = {name: functools.partial(_epoch, loader) for name, loader in loaders.items()}
    title, steps = f"A feature matrix {place}", len(loaders[STACKED])
    yield (result := race(title, STACKED, calls, settings, batches=steps))
    yield Target(f"Stacked columns {place} against {READY}", 1 / result.ratio(READY), "x", most=2)
    yield Target(f"Stacked columns {place} against {ARRAY}", 1 / result.ratio(ARRAY), "x")


def _synthetic(rows: int) -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]:
    """Returns columns of fractions, whole numbers and text, their matrix, and a target."""
    rng = np.random.default_rng(0)
    columns = {f"amount {n}": rng.normal(size=rows) for n in range(FLOATS)}
    columns |= {f"count {n}": rng.integers(100, size=rows) for n in range(INTEGERS)}
    numbers = list(columns.values())
    for count in CATEGORIES:
        words = np.array([f"kind {n}" for n in range(count)])[rng.integers(count, size=rows)]
        columns[f"one of {count}"] = words
        numbers.append(np.unique(words, return_inverse=True)[1])
    return columns, np.stack(numbers, 1, dtype=np.float32), rng.random(rows, np.float32)


def _loader(source: Any) -> jb.Loader:
    """With a sharding, batches go the way that an accelerator's do."""
    return jb.Loader(source, BATCH, sharding=jax.sharding.SingleDeviceSharding(jax.devices()[0]))


def _epoch(loader: jb.Loader) -> Any:
    last = collections.deque(loader.stream(0, len(loader)), maxlen=1)[0]
    return jax.block_until_ready(last["x"])
