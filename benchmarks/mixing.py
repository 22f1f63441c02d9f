"""Mixtures: the cost of a far step, their speed beside their sources' own, and their padding."""

import collections
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxbatch as jb
from benchmarks.timing import Result, Settings, Target, race

FILES, TOKENS, LENGTH, BATCH = 100, 10**10, 1024, 32
FAR, BATCHES_A_CALL = 10**7, 4096
ALONE, MIXED = "the sources alone", "their mixture"


def run(settings: Settings) -> Iterator[Result]:
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        count = max(round(FILES * settings.scale), 2)
        large = [_sparse(Path(folder, f"{number}.bin")) for number in range(count)]
        weights = rng.uniform(1, 10, count)
        yield from _far_step(jb.mix(large, weights), settings)
        # A loader for each file would stream too few steps, so the baselines are these two.
        baselines = {
            "one source of all": jb.TokenFile(folder, LENGTH, dtype="uint16"),
            "one of them": large[0],
        }
        for name, baseline in baselines.items():
            yield from _speed(
                f"{count} sparse token files ({name})", large, weights, settings, baseline
            )

        small = [Path(folder, f"{number}.npy") for number in range(4)]
        for path in small:
            np.save(path, rng.integers(50_000, size=round(2e7 * settings.scale), dtype=np.uint16))
        files = [jb.TokenFile(path, LENGTH) for path in small]
        yield from _speed("4 token files in memory", files, [4, 3, 2, 1], settings)

    rows = round(40_000 * settings.scale)
    images = [{"x": rng.integers(256, size=(rows, 32, 32, 3), dtype=np.uint8)} for _ in range(3)]
    yield from _speed("3 arrays of images", images, [3, 2, 1], settings, batch_size=256)

    texts = [_sequences(rng, rows, median) for median in (40, 100, 250)]
    layouts: dict[str, dict[str, Any]] = {
        "buckets": {},
        "a budget": {"batch_size": jb.Budget(8192)},
        "packed": {"pack": LENGTH},
    }
    for name, options in layouts.items():
        yield from _speed(f"3 sets of sequences, {name}", texts, [3, 2, 1], settings, **options)
        yield from _padding(f"sequences, {name}", jb.mix(texts, [3, 2, 1]), **options)
    # Rows of over half the width leave gaps that only the other source could fill.
    long = jb.Sequences(
        {"ids": [np.ones(n, np.uint16) for n in rng.integers(LENGTH // 2, LENGTH, rows // 8)]}
    )
    yield from _padding("long and short sequences, packed", jb.mix([long, texts[0]]), pack=LENGTH)


def _padding(title: str, mixture: Any, **options: Any) -> Iterator[Result]:
    """A subset of all a mixture's rows has no cursors, and is bucketed or packed all together."""
    sources = {"mixed": mixture, "as one source": jb.subset(mixture, np.arange(len(mixture)))}
    for kind, source in sources.items():
        loader = jb.Loader(source, **{"batch_size": BATCH} | options)
        collections.deque(loader, maxlen=0)
        yield Target(f"Padding of {title}, {kind}", 100 * loader.stats.padding, "%")


def _sparse(path: Path) -> jb.TokenFile:
    with open(path, "wb") as file:
        file.truncate(2 * TOKENS)
    return jb.TokenFile(path, LENGTH, dtype="uint16")


def _sequences(rng: np.random.Generator, rows: int, median: int) -> jb.Sequences:
    lengths = rng.lognormal(np.log(median), 0.7, rows).clip(1, LENGTH).astype(int)
    ids = rng.integers(50_000, size=lengths.sum(), dtype=np.uint16)
    return jb.Sequences({"ids": np.split(ids, lengths.cumsum()[:-1])})


def _far_step(mixture: Any, settings: Settings) -> Iterator[Result]:
    loader = jb.Loader(mixture, BATCH)

    def resumed(step: int) -> Any:
        loader.step = step
        state = loader.state_dict()

        def call() -> Any:
            loader.load_state_dict(state)
            return loader[loader.step]["tokens"]

        return call

    calls = {"step 0": lambda: loader[0]["tokens"], "step 10**7": lambda: loader[FAR]["tokens"]}
    calls |= {"resuming at 0": resumed(0), "resuming at 10**7": resumed(FAR)}
    title = f"One step of {len(mixture.sources)} files of 10**10 tokens"
    yield (result := race(title, "step 0", calls, settings))
    yield Target("Step 10**7 of a mixture against step 0", result.ratio("step 10**7"), "x", most=2)
    resuming = result.ratio("resuming at 10**7") / result.ratio("resuming at 0")
    yield Target("Resuming a mixture at 10**7 against at 0", resuming, "x", most=2)


def _speed(
    title: str,
    sources: Sequence[Any],
    weights: Any,
    settings: Settings,
    baseline: Any = None,
    **options: Any,
) -> Iterator[Result]:
    """The sources' own loaders give batches in the mixture's shares, to the same jitted step."""
    options = {"batch_size": BATCH} | options
    step = jax.jit(lambda batch: sum(array.sum() for array in batch.values()))
    mixed = jb.Loader(jb.mix(sources, weights), **options)
    own = [jb.Loader(source, **options) for source in ([baseline] if baseline else sources)]

    def take(loader: jb.Loader, count: int) -> Any:
        return collections.deque(map(step, loader.stream(0, count)), maxlen=1)[0]

    # Each call takes the same steps, so that the system has the files' pages after the first.
    shares = np.ones(1) if baseline else np.divide(weights, sum(weights))
    counts = np.ceil(shares * BATCHES_A_CALL * settings.scale).astype(int).tolist()
    calls = {
        MIXED: lambda: take(mixed, sum(counts)),
        ALONE: lambda: [*map(take, own, counts)][-1],
    }
    yield (result := race(title, MIXED, calls, settings, batches=sum(counts), same_job=False))
    cells = [sum(loader.stats.used for loader in some) for some in ([mixed], own)]
    batches = [sum(loader.stats.batches for loader in some) for some in ([mixed], own)]
    fuller = cells[0] / batches[0] / (cells[1] / batches[1])
    yield Target(f"{title}: mixed against alone", result.ratio(ALONE) * fuller, "x", least=0.8)
