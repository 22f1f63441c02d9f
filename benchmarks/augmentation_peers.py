"""torchvision's v2 transforms, as data sets. Worker processes import this, so it needs no JAX."""

import functools
from collections.abc import Iterator

import numpy as np
from PIL import Image

from benchmarks.photo_peers import WORKERS, Epochs, as_arrays, data_loader
from benchmarks.workloads.photos import SIZE

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Segmented:
    """A random resized crop of each photo and its mask."""

    def __init__(self, pairs: list[tuple[str, str]]) -> None:
        from torchvision.transforms import v2

        self.pairs, self.transform = pairs, v2.RandomResizedCrop(SIZE)

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, row: int) -> tuple:
        image, mask = self.transform(*self.decoded(row))
        return image.data.permute(1, 2, 0), mask.data[0]

    def decoded(self, row: int) -> tuple:
        from torchvision import tv_tensors
        from torchvision.io import decode_image

        image, mask = map(decode_image, self.pairs[row])
        return tv_tensors.Image(image), tv_tensors.Mask(mask)


class Augmented:
    """Flips pictures that are in memory, and applies RandAugment.

    Args:
        by_pillow: Whether the transforms get a Pillow image, or a tensor.
        normalizes: Whether it normalises each picture, or leaves that for the whole batch.
    """

    def __init__(self, pixels: np.ndarray, count: int, by_pillow: bool, normalizes: bool) -> None:
        from torchvision.transforms import v2

        self.pixels, self.count, self.by_pillow = pixels, count, by_pillow
        steps = [v2.RandomHorizontalFlip(), v2.RandAugment(), *[v2.PILToTensor()] * by_pillow]
        self.transform = v2.Compose([*steps, *[normalized] * normalizes])

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, row: int) -> tuple:
        import torch

        pixels = self.pixels[row % len(self.pixels)]
        if self.by_pillow:
            return (self.transform(Image.fromarray(pixels)),)
        return (self.transform(torch.from_numpy(pixels).permute(2, 0, 1).contiguous()),)


def normalized(pixels):
    import torch
    from torchvision.transforms.v2 import functional

    floats = functional.to_dtype(pixels, torch.float32, scale=True)
    return functional.normalize(floats, MEAN, STD, inplace=True)


def segmentation_ways(data: Segmented) -> Iterator[tuple[str, Epochs]]:
    for workers in WORKERS:
        loader = data_loader(data, workers, shuffle=True, persistent_workers=True)
        yield f"PyTorch: v2, {workers} workers", functools.partial(as_arrays, loader)


def augmentation_ways(pixels: np.ndarray, count: int) -> Iterator[tuple[str, Epochs]]:
    for by_pillow, in_workers in (True, True), (True, False), (False, False):
        data = Augmented(pixels, count, by_pillow, in_workers)
        loader = data_loader(data, WORKERS[0], shuffle=True, persistent_workers=True)

        def epoch(loader=loader, in_workers=in_workers):
            return as_arrays(loader if in_workers else ([normalized(x)] for (x,) in loader))

        kind, unit = "Pillow" if by_pillow else "tensors", "picture" if in_workers else "batch"
        yield f"torchvision on {kind}, normalising by {unit}", epoch
