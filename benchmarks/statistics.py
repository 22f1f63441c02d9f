"""`mean_std` on the images workload, beside the usual average of each batch's own statistics."""

import tracemalloc
from collections.abc import Iterable, Iterator

import numpy as np

import jaxbatch as jb
from benchmarks.timing import Result, Settings, Target, race
from benchmarks.workloads.images import Images, synthetic_images

BATCH = Images.batch


def run(settings: Settings) -> Iterator[Result]:
    images = synthetic_images(settings.scale)["image"]
    batches = [images[at : at + BATCH] for at in range(0, len(images), BATCH)]
    loader = jb.Loader({"image": images}, BATCH, order="sequential")
    recipes = {
        "NumPy recipe": lambda: _recipe((x.astype(np.float32) for x in batches), (0, 1, 2)),
        "NumPy recipe, channels moved first": lambda: _recipe(
            (np.moveaxis(x, -1, 0).astype(np.float32, order="C") for x in batches), (1, 2, 3)
        ),
    }
    ours = {
        "mean_std": lambda: jb.mean_std(batches),
        "mean_std, loader": lambda: jb.mean_std(loader),
    }
    title = f"Statistics of {len(images):,} images, batch {BATCH}"
    # The recipe is close only because these images are all alike.
    result = race(title, "mean_std", ours | recipes, settings, batches=len(batches), tolerance=1e-2)
    yield result
    for name in recipes:
        yield Target(f"mean_std against the {name}", result.ratio(name), "x", least=3)
    growth = _peak_bytes(batches * 10) / _peak_bytes(batches)
    yield Target("Peak memory of mean_std, 10 epochs against 1", growth, "x", most=1.1)


def _recipe(batches: Iterable[np.ndarray], axes: tuple[int, ...]) -> np.ndarray:
    return np.mean([(x.mean(axes), x.std(axes)) for x in batches], axis=0)


def _peak_bytes(batches: list[np.ndarray]) -> int:
    """Each batch is a fresh copy, so that any that was kept would show."""
    tracemalloc.start()
    try:
        jb.mean_std(x.copy() for x in batches)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
