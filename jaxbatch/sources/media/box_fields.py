"""The fields of `Images` that hold bounding boxes."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float64

from jaxbatch import arguments
from jaxbatch.casting import is_numeric
from jaxbatch.columns.ragged import Packed, Ragged, format_shape
from jaxbatch.errors import DataError
from jaxbatch.formats.images.boxes import Frame, misfits, moved
from jaxbatch.formats.images.crops import Crop
from jaxbatch.sources.core.base import BaseSource
from jaxbatch.sources.core.description import Description
from jaxbatch.sources.core.probing import probe
from jaxbatch.sources.core.protocol import Fields, Rows

# These take a name in lower case, with "_" between its words.
_BOX = r"(.*_)?(b|bnd|bounding)?box(es|s)?(_?2_?d)?"
_BOXES = re.compile(rf"{_BOX}(_([xywh]{{4}}|cxcywh|ltrb|npy))*")
_ABOUT_BOXES = re.compile(rf"{_BOX}(_.*)?")
_EDGE = re.compile(
    rf"(.*_)?[xy]_?(min|max|[12])|{_BOX}_([xywh]|left|top|right|bottom|width|height)"
)

Sample = Sequence[Mapping[str, Any]]


def plain_boxes(rows: Sample) -> list[str]:
    """Returns the fields of numbers that are named and shaped as boxes are, or as their edges."""
    boxes, edges = [], []
    for name in rows[0]:
        values = [row[name] for row in rows if isinstance(row[name], np.ndarray | np.generic)]
        shapes, words = [own.shape for own in values if is_numeric(own.dtype)], _words(name)
        # A fifth and sixth number may be a class and a score.
        is_table = any(len(shape) > 1 and 4 <= shape[-1] <= 6 for shape in shapes)
        if shapes and _EDGE.fullmatch(words):
            edges.append(name)
        elif (_ABOUT_BOXES if is_table else _BOXES).fullmatch(words):
            boxes += [name] * (is_table or any(map(arguments.holds_boxes, shapes)))
    return boxes + edges * (len(edges) >= 4)


class BoxFields:
    """Moves the boxes in some fields. It refuses others that a crop would leave out of place.

    Args:
        rows: A few of the source's rows.
        given, box_format, views: As `Images` takes them.
    """

    def __init__(
        self,
        inner: BaseSource,
        rows: Sample,
        given: str | Sequence[str] | None,
        box_format: str | None,
        crop: Crop,
        views: int | None,
    ) -> None:
        self.names = [] if given is None else arguments.names("boxes", given)
        self._inner, self._crop, self._views, self.format = inner, crop, views, box_format
        if box_format is not None:
            arguments.choice("box_format", box_format, arguments.BOX_FORMATS)
            if not self.names:
                raise ValueError("box_format is for the fields that boxes= names. Name one.")
        shapes = probe(inner).shapes if self.names else {}
        for name in self.names:
            shape = shapes.get(arguments.choice("field in boxes", name, rows[0]), ())
            if (
                not arguments.holds_boxes(shape)
                or None in shape[1:]
                or _EDGE.fullmatch(_words(name))
            ):
                found = f"shape {format_shape(shape)}" if name in shapes else repr(rows[0][name])
                raise ValueError(
                    f"Field {name!r} must hold 4 numbers for each box, but a row has {found:.60}. "
                    "Make such a field with jb.map_rows, or with a Table's stack=."
                )
        self._shapes = {name: shapes[name] for name in self.names}
        if given is None or self.names:
            self._check_none_is_left(rows)

    def describe(self, inner: Description) -> Description:
        """Returns a description in which the boxes are floats, with an axis for the views."""
        gone = self.names if self._views else ()
        return dataclasses.replace(
            inner,
            time_axes={name: axis + (name in gone) for name, axis in inner.time_axes.items()},
            dtypes={name: own for name, own in inner.dtypes.items() if name not in self.names},
            uniform_lists={n: own for n, own in inner.uniform_lists.items() if n not in gone},
            counted_by={name: own for name, own in inner.counted_by.items() if name not in gone},
        )

    def move(
        self,
        fields: Fields,
        rows: Rows,
        frames: Float64[np.ndarray, "rows 7"],
        crops: Float64[np.ndarray, "rows views 4"],
    ) -> Fields:
        """Returns the boxes among `fields`, given each row's `Frame` and crops."""
        names = [name for name in self.names if name in fields]
        return {name: self._moved(name, fields[name], rows, frames, crops) for name in names}

    def _moved(
        self, name: str, field: Any, rows: Rows, frames: np.ndarray, crops: np.ndarray
    ) -> Any:
        boxes, owners = self._flat(name, field, rows)
        own, size = Frame(*frames[owners].T), (self._crop.width, self._crop.height)
        with np.errstate(invalid="ignore"):
            found = misfits(boxes, self.format, own)
        for cause, is_bad in found.items():
            if is_bad.any():
                at = is_bad.argmax()
                raise DataError(
                    f"{self._inner.description.name_of(int(rows[owners[at]]))} has the box "
                    f"{boxes[at].tolist()} in {name!r}, which as {self.format or 'xywh'!r} "
                    f"{cause}. Correct it, or pass the right box_format: one of "
                    f"{arguments.listed(arguments.BOX_FORMATS)}."
                )
        views = crops[owners].swapaxes(0, 1)
        results = np.stack([moved(boxes, self.format or "xywh", own, v, size) for v in views])
        if not isinstance(field, Ragged):
            results = results.reshape(len(views), *field.shape)
            return np.ascontiguousarray(results.swapaxes(0, 1) if self._views else results[0])
        shape = self._shapes[name]
        results = results.reshape(len(views), int(field.lengths.sum()), *shape[1:])
        if not self._views:
            return Packed.end_to_end(results[0], field.lengths)
        arrays = np.split(results, field.lengths.cumsum()[:-1], axis=1)
        return Ragged(arrays, field.lengths, (len(views), *shape), results.dtype)

    def _flat(self, name: str, field: Any, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Returns the boxes of all rows, and the place of each one's row."""
        arrays, shape = list(field), self._shapes[name]
        for row, array in zip(rows.tolist(), arrays, strict=True):
            is_usual = is_numeric(field.dtype) and array.shape[1:] == shape[1:]
            if (not is_usual and np.size(array)) or np.size(array) % 4:
                raise DataError(
                    f"{self._inner.description.name_of(row)} has {array!r:.80} in {name!r}, and "
                    "not 4 numbers for each box. Correct the row."
                )
        boxes = np.concatenate([array.reshape(-1, 4) for array in arrays], dtype=np.float64)
        return boxes, np.arange(len(arrays)).repeat([array.size // 4 for array in arrays])

    def _check_none_is_left(self, rows: Sample) -> None:
        left = [name for name in plain_boxes(rows) if name not in self.names]
        values = np.concatenate([[], *(np.ravel(row[name]) for row in rows for name in left)])
        are_fractions = values.any() and values.max() <= 1
        if left and not (are_fractions and self._crop.kind == "stretch"):
            is_edge = bool(_EDGE.fullmatch(_words(left[0])))
            join = "Join them with jb.map_rows, or with a Table's stack=. " * is_edge
            raise ValueError(
                f"The source has boxes in {arguments.listed(left)}, which would not fit the "
                f"resized pictures. {join}Name the field in boxes=, with its box_format, to move "
                "them. If you need no boxes, leave them out of the source's fields=, or pass "
                "boxes=[] to leave them as they are."
            )


def _words(name: str) -> str:
    return re.sub(r"\W|(?<=[a-z])(?=[A-Z])", "_", name).lower()
