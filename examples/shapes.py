"""Writes synthetic photos for the examples: a disc, a ring or a cross on a striped ground.

    python examples/shapes.py FOLDER

They lie in train/CLASS/ and val/CLASS/, and each has a mask at the same place under masks/.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

SHAPES = {
    "cross": lambda x, y: (np.minimum(abs(x), abs(y)) < 0.2) & (np.hypot(x, y) < 1),
    "disc": lambda x, y: np.hypot(x, y) < 0.9,
    "ring": lambda x, y: abs(np.hypot(x, y) - 0.8) < 0.2,
}


def write(folder: Path) -> Path:
    rng = np.random.default_rng(0)
    for split, count in ("train", 96), ("val", 20):
        for number, (name, shape) in enumerate(SHAPES.items(), 1):
            for place in folder / split / name, folder / "masks" / split / name:
                place.mkdir(parents=True)
            for at in range(count):
                size = rng.integers(60, 80, 2)
                centre = (size / 2 + rng.uniform(-6, 6, 2))[:, None, None]
                inside = shape(*(np.indices(size) - centre) / rng.uniform(18, 25))
                stripes = np.sin(np.tensordot(rng.normal(0, 0.3, 2), np.indices(size), 1))
                ground = rng.integers(30, 90, 3) + 30 * stripes[..., None]
                pixels = np.where(inside[..., None], rng.integers(150, 256, 3), ground)
                Image.fromarray(pixels.astype(np.uint8)).save(folder / split / name / f"{at}.jpg")
                mask = Image.fromarray(inside * np.uint8(number))
                mask.save(folder / "masks" / split / name / f"{at}.png")
    return folder


def main(run: Callable[..., None], doc: str, **defaults: int) -> None:
    """Calls an example's `run` with the command line's folder, or with synthetic pictures."""
    parser = argparse.ArgumentParser(description=doc.splitlines()[0])
    parser.add_argument("folder", type=Path, nargs="?", help="default: synthetic pictures")
    for name, default in defaults.items():
        flag = f"--{name.replace('_', '-')}"
        parser.add_argument(flag, type=int, default=default, help="default: %(default)s")
    options = vars(parser.parse_args())
    with tempfile.TemporaryDirectory() as scratch:
        try:
            run(options.pop("folder") or write(Path(scratch)), **options)
        except ValueError as error:
            raise SystemExit(str(error)) from None


if __name__ == "__main__":
    write(Path(sys.argv[1]))
