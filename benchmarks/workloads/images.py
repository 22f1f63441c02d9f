"""Shuffled batches of 128 from 50,000 small images, normalised to float32, with labels."""

import jax
import numpy as np

import jaxbatch as jb
from benchmarks.workloads.base import Fixed

MEAN, STD = (0.49, 0.48, 0.45), (0.25, 0.24, 0.26)


def synthetic_images(scale: float) -> dict[str, np.ndarray]:
    rng, rows = np.random.default_rng(0), round(50_000 * scale)
    images = rng.integers(256, size=(rows, 32, 32, 3), dtype=np.uint8)
    return {"image": images, "label": rng.integers(10, size=rows, dtype=np.int32)}


class Images(Fixed):
    name, batch = "images", 128
    over_libraries, over_hand = 2.5, 1.3

    def __init__(self, folder):
        super().__init__(folder)
        with np.load(folder / "images.npz") as arrays:
            self.x, self.labels = arrays["image"], arrays["label"]
        self.rows = len(self.labels)

    @staticmethod
    def write(folder, scale):
        np.savez(folder / "images.npz", **synthetic_images(scale))

    @staticmethod
    def source(folder, **cache):
        return jb.Arrays(folder / "images.npz", **cache)

    @staticmethod
    def transform(batch):
        return Images.finish(batch["image"], batch["label"])

    @staticmethod
    @jax.jit
    def finish(images, labels):
        return jb.normalize(images, MEAN, STD, scale=255), labels

    @staticmethod
    def checksums(x, labels):
        weights = np.random.default_rng(0).integers(16, size=32 * 32 * 3).astype(np.float32)
        mean, std = np.tile(255 * np.float32([MEAN, STD]), 32 * 32)
        pixels = np.rint(x.reshape(len(x), -1) * std + mean)
        return np.einsum("ij,j->i", pixels, weights).astype(np.int64) * 10 + labels
