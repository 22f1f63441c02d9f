"""Shuffled, padded batches of token lists from Parquet, and what ten times the rows cost."""

import contextlib
import functools
import itertools
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import jaxbatch as jb
from benchmarks.processes import in_new_process, peak_own_bytes, status_bytes
from benchmarks.table_peers import BATCH, CLASSES, WIDTH, grain_streams, hugging_face_streams
from benchmarks.timing import Missing, Result, Settings, Target, race
from benchmarks.workloads.tokens import token_lengths

ROWS, GROUP_ROWS = 200_000, 1000  # row groups as small as those on the Hub
TURN_BATCHES, COLUMNS = 8, 200
SMALL_CACHE_BYTES = 2**23
INDEX_BYTES = 25  # a row: the table's lengths and offsets, and the loader's planning of buckets
PEERS = {"Hugging Face": (hugging_face_streams, 4), "Grain": (grain_streams, 10)}


def write_table(path: Path, rows: float) -> None:
    """A row's label is a checksum of its tokens, so that any batch can be checked."""
    offsets = np.append(0, np.cumsum(token_lengths(rows)))
    ids = np.random.default_rng(0).integers(1, 30_000, offsets[-1], np.int32)
    labels = np.add.reduceat(ids, offsets[:-1]) % CLASSES
    table = pa.table({"input_ids": pa.ListArray.from_arrays(offsets, ids), "label": labels})
    pq.write_table(table, path, row_group_size=GROUP_ROWS)


def run(settings: Settings) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_table(folder / "0.parquet", max(ROWS * settings.scale, 4 * BATCH))
        yield from _speed(folder, settings)
        yield from _growth(folder, settings)
        yield _width(folder, settings)


@jax.jit
def _step(ids: jax.Array, lengths: jax.Array, labels: jax.Array) -> jax.Array:
    """Whether every row is one of the table's, with padding after it."""
    padded = (ids != 0) == (jnp.arange(WIDTH) < lengths[:, None])
    return padded.all() & (ids.sum(axis=1) % CLASSES == labels).all()


def _loader(paths: list[Path], cache: Path, **options: int) -> jb.Loader:
    return jb.Loader(jb.Table(paths, cache_dir=cache, **options), BATCH, buckets=[WIDTH])


def _speed(folder: Path, settings: Settings) -> Iterator[Result]:
    path = folder / "0.parquet"
    with contextlib.ExitStack() as stack:
        loader = stack.enter_context(_loader([path], folder / "cache"))
        fields = (
            (batch["input_ids"], batch["length"], batch["label"]) for batch in loader.stream()
        )
        streams = {"jaxbatch": fields}
        for peer, (make, _) in PEERS.items():
            try:
                streams |= make(path, folder / "converted")
            except ImportError as error:
                yield Missing(f"{peer} on table", str(error))

        def turn(stream: Iterator[tuple]) -> bool:
            checks = [_step(*arrays) for arrays in itertools.islice(stream, TURN_BATCHES)]
            return all(jax.device_get(checks))

        turns = {name: functools.partial(turn, stream) for name, stream in streams.items()}
        if not turns["jaxbatch"]():
            raise RuntimeError("The batches are not rows of the table.")
        title = f"Token lists from Parquet, batch {BATCH}"
        result = race(title, "jaxbatch", turns, settings, batches=TURN_BATCHES)
        for stream in streams.values():
            stream.close()
    yield result
    for peer, (_, least) in PEERS.items():
        if ratios := [result.ratio(name) for name in result.timings if name.startswith(peer)]:
            yield Target(f"table: against the fastest way of {peer}", min(ratios), "x", least=least)


def _growth(folder: Path, settings: Settings) -> Iterator[Result]:
    paths = [folder / f"{number}.parquet" for number in range(10)]
    for path in paths[1:]:
        shutil.copy(paths[0], path)
    rows, steps = pq.read_metadata(paths[0]).num_rows, max(int(200 * settings.scale), 2)
    for run_name, options in (
        ("first run", {}),
        ("later run", {}),
        ("small cache", {"cache_bytes": SMALL_CACHE_BYTES}),
    ):
        count = steps if options else 1
        (seconds, size), (more_seconds, more_size) = (
            in_new_process(_start, paths[:files], folder / f"cache{files}", count, options)
            for files in (1, 10)
        )
        if not options:
            yield Target(f"table, {run_name}: to the first batch", seconds, " s")
            growth = more_seconds / seconds
            yield Target(f"table, {run_name}: that at 10 times the rows", growth, "x", most=10)
        name = f"table, {run_name}: peak memory by batch {count}, for each added row"
        yield Target(name, (more_size - size) / (9 * rows), " bytes", most=INDEX_BYTES)


def _width(folder: Path, settings: Settings) -> Target:
    """Times opening a table, with an empty cache, and making its loader."""
    seconds, rng = [], np.random.default_rng(0)
    for count in (fewer := max(round(COLUMNS * settings.scale), 2), 10 * fewer):
        columns = {f"c{at}": rng.random(2000, np.float32) for at in range(count)}
        pq.write_table(pa.table(columns), path := folder / "wide.parquet", row_group_size=500)
        rounds = []
        for _ in range(min(settings.rounds, 3)):
            began = time.perf_counter()
            jb.Loader(jb.Table(path, cache_dir=tempfile.mkdtemp(dir=folder)), BATCH)
            rounds.append(time.perf_counter() - began)
        seconds.append(float(np.median(rounds)))
    name = f"table: time to open {count:,} columns ({seconds[1]:.1f} s) over a tenth of them"
    return Target(name, seconds[1] / seconds[0], "x")


def _start(paths: list[Path], cache: Path, steps: int, options: dict) -> tuple[float, int]:
    """Returns the seconds to the first batch, and the memory that `steps` batches add."""
    jax.block_until_ready(jb.Loader(jb.Table({"x": [[1], []]}), 1)[0])  # imports, and starts JAX
    before, began = status_bytes("RssAnon"), time.perf_counter()
    with _loader(paths, cache, **options) as loader:
        jax.block_until_ready(loader[0])
        seconds = time.perf_counter() - began
        for _ in loader.stream(1, steps):
            pass
    return seconds, peak_own_bytes() - before
