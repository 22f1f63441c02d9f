"""Which part of a picture is kept."""

import math
import numbers
from typing import Any, NamedTuple

import numpy as np

from jaxbatch import arguments
from jaxbatch.formats.images.resizing import FILTERS, MAX_SIDE, Box

IntegerBox = tuple[int, int, int, int]

AREA, RATIO = (0.08, 1.0), (3 / 4, 4 / 3)
_TRIES = 10


class Crop(NamedTuple):
    """A way to crop, and the size of the result."""

    kind: str
    height: int
    width: int
    area: tuple[float, float]
    ratio: tuple[float, float]
    resize: int | None
    filter: str | None

    @classmethod
    def checked(
        cls, kind: str, size: Any, area: Any, ratio: Any, resize: Any = None, filter: Any = None
    ) -> "Crop":
        """Takes the arguments of `Images`."""
        arguments.choice("crop", kind, ("center", "random", "stretch", "pad"))
        sides = list(size) if np.ndim(size) else [size, size]
        if len(sides) != 2:
            raise ValueError(f"size must be a number or (height, width), but it is {size!r:.80}.")
        height, width = (arguments.integer("size", side, 1, MAX_SIDE) for side in sides)
        area, ratio = _bounds("area", area, 1), _bounds("ratio", ratio, 1000)
        if kind != "random" and (area, ratio) != (AREA, RATIO):
            raise ValueError(f'area and ratio are for crop="random", but crop is {kind!r}.')
        if resize is not None:
            if kind != "center":
                raise ValueError(f'resize is for crop="center", but crop is {kind!r}.')
            resize = arguments.integer("resize", resize, max(height, width), 2 * MAX_SIDE)
            filter = "bilinear" if filter is None else filter
        if filter is not None:
            arguments.choice("filter", filter, FILTERS)
        return cls(kind, height, width, area, ratio, resize, filter)

    def spare(self, height: int, width: int) -> float:
        """Returns the factor by which a picture of this size may be reduced before it is cropped.

        It does not depend on the crop that is drawn, so one decoded picture serves every epoch.
        The smallest random crop keeps a pixel for each of the result's, and other crops keep two.
        With a named filter those keep all, so that the result is Pillow's.
        """
        if self.kind != "random":
            scales = height / self.height, width / self.width
            return 1 if self.filter else (max if self.kind == "pad" else min)(scales) / 2
        area, (narrowest, widest) = self.area[0] * height * width, self.ratio
        shortest = min(math.sqrt(area / widest), width / widest, height)
        thinnest = min(math.sqrt(area * narrowest), height * narrowest, width)
        return min(shortest / self.height, thinnest / self.width)

    def fixed_box(self, whole: Box) -> Box:
        """Returns the part that is resized, unless that is random."""
        if self.kind != "center" or self.resize:
            return whole
        left, top, right, bottom = whole
        scale = min((right - left) / self.width, (bottom - top) / self.height)
        x = max(right - left - scale * self.width, 0) / 2
        y = max(bottom - top - scale * self.height, 0) / 2
        return left + x, top + y, right - x, bottom - y

    def target(self, height: int, width: int) -> IntegerBox:
        """Returns where that part of a picture goes in the result. With `resize` it overhangs."""
        if self.resize:  # rounded down, as transformers' processors do
            w, h = (self.resize * side // min(height, width) for side in (width, height))
            left, top = -((w - self.width) // 2), -((h - self.height) // 2)
        elif self.kind == "pad":
            scale = min(self.height / height, self.width / width)
            w, h = max(round(width * scale), 1), max(round(height * scale), 1)
            left, top = (self.width - w) // 2, (self.height - h) // 2
        else:
            left, top, w, h = 0, 0, self.width, self.height
        return left, top, left + w, top + h

    def random_box(self, height: int, width: int, rng: np.random.Generator) -> IntegerBox:
        """Draws an area, and a ratio on a log scale, until a box of that shape fits.

        Failing that, it is the largest box in the middle whose ratio is allowed.
        """
        (least, most), (narrowest, widest) = self.area, self.ratio
        for _ in range(_TRIES):
            for_area, for_ratio, for_left, for_top = rng.random(4).tolist()
            area = height * width * (least + (most - least) * for_area)
            ratio = narrowest * (widest / narrowest) ** for_ratio
            w, h = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if 0 < w <= width and 0 < h <= height:
                left, top = int(for_left * (width - w + 1)), int(for_top * (height - h + 1))
                return left, top, left + w, top + h
        w, h = min(width, math.ceil(height * widest)), min(height, math.ceil(width / narrowest))
        left, top = (width - w) // 2, (height - h) // 2
        return left, top, left + w, top + h


def _bounds(name: str, given: Any, most: float) -> tuple[float, float]:
    pair = list(given) if np.ndim(given) == 1 else []
    is_pair = len(pair) == 2 and all(isinstance(bound, numbers.Real) for bound in pair)
    if not is_pair or not 0 < pair[0] <= pair[1] <= most:
        raise ValueError(
            f"{name} must be (low, high) with 0 < low <= high <= {most:,}, but it is {given!r:.80}."
        )
    return float(pair[0]), float(pair[1])
