"""Moves bounding boxes as their picture was turned, cropped and resized."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float32, Float64

from jaxbatch.formats.images.pictures import FLIPS
from jaxbatch.formats.images.resizing import Box

Boxes = Float64[np.ndarray, "n 4"]
Corners = Float64[np.ndarray, "n 2 2"]  # the top left and the bottom right, each as x and y

_FLIPS = np.array([FLIPS.get(orientation, (0, 0))[::-1] for orientation in range(9)], bool)
_LEAST_SIDE = 1e-3  # in pixels. Less than this is left by rounding, where a box only touches.


class Frame(NamedTuple):
    """Where a picture lies in its decoded layers. Each part is a number, or one for each box.

    Attributes:
        width, height: Its size when upright.
        orientation: The EXIF orientation that its boxes are yet to get.
        across, down, left, top: The scale, and then the shift, from its pixels to the layers'.
    """

    width: Any
    height: Any
    orientation: Any
    across: Any
    down: Any
    left: Any
    top: Any

    @classmethod
    def of(cls, width: int, height: int, orientation: int, box: Box, target: Box) -> "Frame":
        """Returns the frame of a picture whose part `box` lies at `target`."""
        across, down = ((target[i + 2] - target[i]) / (box[i + 2] - box[i]) for i in (0, 1))
        left, top = target[0] - box[0] * across, target[1] - box[1] * down
        return cls(width, height, orientation, across, down, left, top)

    @property
    def drawn_size(self) -> Float64[np.ndarray, "n 1 2"]:
        """The width and height of the picture that the boxes were drawn on."""
        size = _pairs(self.width, self.height)
        return np.where(self.orientation[:, None, None] >= 5, size[..., ::-1], size)


def corners_of(boxes: Boxes, box_format: str, frames: Frame) -> Corners:
    """Returns boxes in the pixels of the picture that they were drawn on."""
    pairs = boxes.reshape(-1, 2, 2)
    if box_format == "yxyx":
        return pairs[..., ::-1] * frames.drawn_size
    return pairs.cumsum(axis=1) if box_format == "xywh" else pairs


def misfits(
    boxes: Boxes, box_format: str | None, frames: Frame
) -> dict[str, Bool[np.ndarray, " n"]]:
    """Marks the boxes that cannot be in this format, by cause. `None` is an unstated `"xywh"`."""
    corners, is_small = corners_of(boxes, box_format or "xywh", frames), (boxes <= 1).all(axis=1)
    found: dict[str, Any] = {
        "is not finite": ~np.isfinite(boxes).all(axis=1),
        "ends before it begins": (corners[:, 1] < corners[:, 0]).any(axis=1),
    }
    if box_format == "yxyx":
        found["is in pixels, and not in fractions"] = (boxes > 2).any(axis=1)
    else:
        found["is in fractions, and not in pixels"] = is_small & (boxes[:, 2:] % 1).any(axis=1)
    if box_format is None:
        found["ends past its picture"] = (corners > frames.drawn_size + 1).any(axis=(1, 2))
    return found


def moved(
    boxes: Boxes, box_format: str, frames: Frame, crops: Boxes, size: tuple[int, int]
) -> Float32[np.ndarray, "n 4"]:
    """Returns boxes in a result of this width and height, or zeros for those outside it.

    Args:
        crops: The part of the layers that the result shows, for each box.
    """
    drawn, orientation = frames.drawn_size, frames.orientation.astype(int)
    corners = np.clip(corners_of(boxes, box_format, frames), 0, drawn)
    corners = np.where(_FLIPS[orientation][:, None], drawn - corners[:, ::-1], corners)
    corners = np.where(orientation[:, None, None] >= 5, corners[..., ::-1], corners)
    corners = corners * _pairs(frames.across, frames.down) + _pairs(frames.left, frames.top)
    start, stop = crops[:, None, :2], crops[:, None, 2:]
    corners = np.clip((corners - start) / (stop - start) * size, 0, size)
    sides = corners[:, 1] - corners[:, 0]
    if box_format == "xywh":
        corners[:, 1] = sides
    elif box_format == "yxyx":
        corners = (corners / size)[..., ::-1]
    corners[(sides < _LEAST_SIDE).any(axis=1)] = 0
    return corners.reshape(-1, 4).astype(np.float32)


def _pairs(x: np.ndarray, y: np.ndarray) -> Float64[np.ndarray, "n 1 2"]:
    return np.stack([x, y], axis=1)[:, None]
