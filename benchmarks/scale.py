"""What must stay flat on a large corpus: memory, compilations and the cost of a far step."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax

import jaxbatch as jb
from benchmarks.processes import in_new_process, peak_own_bytes
from benchmarks.timing import Result, Settings, Target, compilations, race

FILES, BATCH = 200, 256


def run(settings: Settings) -> Iterator[Result]:
    size = round(20e9 * settings.scale)
    with tempfile.TemporaryDirectory() as folder:
        for number in range(FILES):
            with open(Path(folder, f"{number}.sparse"), "wb") as file:
                file.truncate(size // FILES)

        steps = max(round(2000 * settings.scale), 2)
        peak, compiled = in_new_process(_stream, folder, steps)
        job = f"{steps:,} steps in each of two orders over {size / 1e9:g} GB"
        yield Target(f"Peak memory, {job}", peak / 1e6, " MB", most=1000)
        yield Target("Compilations after the first batch", compiled, "", most=0)

        loader = jb.Loader(jb.FileBlocks(folder), BATCH)
        calls = {"loader[0]": lambda: loader[0]["block"]}
        calls["loader[10**9]"] = lambda: loader[10**9]["block"]
        yield (result := race(f"One step of {size / 1e9:g} GB", "loader[0]", calls, settings))
    yield Target("loader[10**9] against loader[0]", result.ratio("loader[10**9]"), "x", most=1.2)


def _stream(folder: str, steps: int) -> tuple[int, float]:
    """Returns the peak resident bytes, and the compilations after the first batch."""
    train, _ = jb.split(jb.FileBlocks(folder))
    step = jax.jit(lambda batch: jb.masked_mean(jb.encode(batch["block"], "8bits_11"), batch.valid))
    step(jb.Loader(train, BATCH)[0])
    with compilations() as later:
        for order in ("shuffle", jb.Balanced("file")):
            loader = jb.Loader(train, BATCH, order=order)
            start = max(len(loader) - steps // 2, 0)  # takes in the last batch and a new epoch
            for batch in loader.stream(start, start + steps):
                step(batch).block_until_ready()
            loader.state_dict()
    return peak_own_bytes(), later["count"]
