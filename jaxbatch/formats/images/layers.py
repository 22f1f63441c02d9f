"""Decodes a picture with its masks, and crops them alike."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxbatch.casting import checked_cast
from jaxbatch.errors import DataError
from jaxbatch.formats.images import pictures, stored_values
from jaxbatch.formats.images.boxes import Frame
from jaxbatch.formats.images.crops import Crop, IntegerBox
from jaxbatch.formats.images.jpeg import Bytes
from jaxbatch.formats.images.pictures import Picture
from jaxbatch.formats.images.resizing import Box, nearest_into, resize_into
from jaxbatch.storage.buffers import aligned_empty

# A picture, then its masks, and then its `Frame` as an array if it has boxes.
Layers = Sequence[np.ndarray]

NO_CLASS = 255


class Layering(NamedTuple):
    """What the layers of a row are, and how they are made.

    Attributes:
        masks: The type of each mask.
        is_upright: Whether masks and boxes were drawn on the upright picture, and not as stored.
    """

    crop: Crop
    channels: int
    dtype: np.dtype
    masks: Mapping[str, np.dtype]
    has_boxes: bool
    is_upright: bool

    @property
    def count(self) -> int:  # type: ignore[override]
        """How many layers a row has."""
        return 1 + len(self.masks) + self.has_boxes

    def layouts(self, height: int, width: int) -> list[tuple[tuple[int, ...], np.dtype]]:
        """Returns the shape and type of a picture of this size, and of each of its masks."""
        masks = [((height, width), dtype) for dtype in self.masks.values()]
        return [((height, width, self.channels), self.dtype), *masks]

    def decode(self, files: Sequence[tuple[str, Bytes]], rows: int | None = None) -> Layers:
        """Does all the work that is the same in every epoch, so all of it but a random crop.

        Args:
            files: The name and the bytes of the picture, and of each mask.
            rows: As for `pictures.decode`.
        """
        crop, (name, data) = self.crop, files[0]
        if self.channels == 4 or self.dtype.itemsize > 1:
            picture = stored_values.decode_bands(data, name, self.channels, self.dtype)
        else:
            picture = pictures.decode(data, name, self.channels, crop.spare, rows)
        if crop.kind == "random" and not (self.masks or self.has_boxes):
            return (picture.pixels,)
        (left, top, right, bottom), factor = picture.box, picture.factor
        height, width = round((bottom - top) * factor), round((right - left) * factor)
        orientation = 1 if self.is_upright else picture.orientation
        masks = [
            _mask(*file, dtype, (height, width), orientation, name)
            for file, dtype in zip(files[1:], self.masks.values(), strict=True)
        ]
        box: Box
        if crop.kind == "random":
            box = target = (0, 0, picture.pixels.shape[1], len(picture.pixels))
            layers = [picture.pixels, *(_reduced(mask, picture) for mask in masks)]
        else:
            box, target = crop.fixed_box(picture.box), crop.target(height, width)
            if crop.resize:
                left, top, right, bottom = target
                pictures.check_size(bottom - top, right - left, f"Resized, {name}")
            layers = self._placed(picture, masks, box, target)
        if self.has_boxes:
            frame = Frame.of(width, height, orientation, _unreduced(box, picture), target)
            layers.append(np.array(frame, np.float64))
        return layers

    def _placed(
        self, picture: Picture, masks: Layers, box: Box, target: IntegerBox
    ) -> list[np.ndarray]:
        """Resizes `box` to `target`, and cuts that down to the result or adds a border."""
        crop, (left, top, right, bottom) = self.crop, target
        layers = [np.empty(*layout) for layout in self.layouts(bottom - top, right - left)]
        resize_into(layers[0], picture.pixels, box, crop.filter)
        for out, mask in zip(layers[1:], masks, strict=True):
            nearest_into(out, mask, _unreduced(box, picture))
        if crop.resize:  # Pillow's values depend on all that it resizes.
            return [layer[-top : crop.height - top, -left : crop.width - left] for layer in layers]
        if crop.kind != "pad":
            return layers
        borders = [(top, crop.height - bottom), (left, crop.width - right)]
        padded = [np.pad(mask, borders, constant_values=NO_CLASS) for mask in layers[1:]]
        return [np.pad(layers[0], [*borders, (0, 0)]), *padded]


class Crops:
    """The results for some rows.

    Attributes:
        layers: The pictures, and then each mask, with one view after another.
        frames: Each row's `Frame`, if it has boxes.
        boxes: The part of its layers that each of its views shows.
    """

    def __init__(self, layering: Layering, rows: int, views: int) -> None:
        crop = layering.crop
        self._has_boxes, self._filter = layering.has_boxes, crop.filter
        layouts = layering.layouts(crop.height, crop.width)
        self.layers = [aligned_empty((rows * views, *shape), dtype) for shape, dtype in layouts]
        self._pictures, self._masks = self.layers[0], [*enumerate(self.layers)][1:]
        self.frames = np.empty((rows, len(Frame._fields)))
        self.boxes = np.full((rows, views, 4), (0.0, 0.0, crop.width, crop.height))

    def put(self, at: int, layers: Layers, boxes: Sequence[IntegerBox] | None) -> None:
        """Takes a row's layers with the random crop of each view, or layers that are cropped."""
        if self._has_boxes:
            self.frames[at], self.boxes[at] = layers[-1], boxes or self.boxes[at]
        if boxes is None:
            self._pictures[at] = layers[0]
            for number, out in self._masks:
                out[at] = layers[number]
            return
        at *= len(boxes)
        for box in boxes:
            if self._filter is None:
                resize_into(self._pictures[at], layers[0], box)
            else:  # Pillow would also read around the box, where rows may be missing.
                part = layers[0][box[1] : box[3], box[0] : box[2]]
                resize_into(
                    self._pictures[at], part, (0, 0, part.shape[1], len(part)), self._filter
                )
            for number, out in self._masks:
                nearest_into(out[at], layers[number], box)
            at += 1


def _mask(
    name: str, data: Bytes, dtype: np.dtype, size: tuple[int, int], orientation: int, picture: str
) -> np.ndarray:
    """Returns a mask upright. One with no orientation of its own takes its picture's."""
    mask, own = stored_values.decode_mask(data, name)
    if own == 1:
        mask = pictures.turned(mask[..., None], orientation)[..., 0]
    if mask.shape != size:
        remedy = "Save it at the picture's size."
        if mask.shape == size[::-1]:
            remedy += ' If EXIF turns the picture, choose drawn_on="stored" or "upright".'
        raise DataError(
            f"{name} has a mask of {mask.shape[1]:,} x {len(mask):,} pixels when upright, but "
            f"{picture} has a picture of {size[1]:,} x {size[0]:,}. {remedy}"
        )
    values, lost = checked_cast(mask, dtype)
    if lost is not None:
        raise DataError(
            f"{name} has a mask with {mask[lost][0]:,}, which does not fit the {dtype} of other "
            "rows. Save all masks with the same number of bits."
        )
    return values


def _reduced(mask: np.ndarray, picture: Picture) -> np.ndarray:
    """Returns a mask with a pixel for each of the picture's."""
    if picture.factor == 1:
        return mask
    out = np.empty(picture.pixels.shape[:2], mask.dtype)
    nearest_into(out, mask, _unreduced((0, 0, out.shape[1], len(out)), picture))
    return out


def _unreduced(box: Box, picture: Picture) -> Box:
    """Returns a box of a reduced picture in the pixels of its file."""
    (left, top, right, bottom), (x, y, _, _), factor = box, picture.box, picture.factor
    return (left - x) * factor, (top - y) * factor, (right - x) * factor, (bottom - y) * factor
