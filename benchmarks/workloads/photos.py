"""JPEG files like ImageNet's, cut from the photographs that two packages ship."""

import importlib.resources
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

COUNT, BATCH, SIZE = 2048, 64, 224
_QUALITY = 95  # gives about 75 kB a file
_PHOTOGRAPHS = {
    "sklearn.datasets.images": ["china.jpg", "flower.jpg"],
    "skimage.data": ["astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png"],
}


def write(folder: Path, scale: float = 1.0) -> None:
    """Writes a folder for each photograph, with parts of it at about 500 x 375 or 375 x 500."""
    originals = {}
    for package, names in _PHOTOGRAPHS.items():
        for name in names:
            with Image.open(importlib.resources.files(package) / name) as photograph:
                originals[Path(name).stem] = photograph.convert("RGB")
            (folder / Path(name).stem).mkdir(parents=True)

    def write_one(number: int) -> None:
        rng, name = np.random.default_rng(number), list(originals)[number % len(originals)]
        whole, size = np.array(originals[name].size), np.array([500, rng.integers(333, 418)])
        if rng.random() < 0.25:
            size = size[::-1]
        part = size * (whole / size).min() * rng.uniform(0.85, 1)
        corner = (whole - part) * rng.random(2)
        picture = originals[name].resize(tuple(size.tolist()), box=(*corner, *(corner + part)))
        picture.save(folder / name / f"{number:04}.jpg", quality=_QUALITY)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(write_one, range(max(round(COUNT * scale / BATCH), 1) * BATCH)))
