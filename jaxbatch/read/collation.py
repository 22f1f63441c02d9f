"""Turns the rows that a step plans into the dense host arrays of its batch."""

import math

import numpy as np
from jaxtyping import Bool, Int64

from jaxbatch.errors import DataError
from jaxbatch.permutation import crop_starts
from jaxbatch.plan.schedule import Tags
from jaxbatch.plan.shapes import Sizing, too_long_error
from jaxbatch.read.padding import Places, pad, windows
from jaxbatch.read.schema import Layout
from jaxbatch.sources.protocol import Fields, Rows, Source
from jaxbatch.sources.ragged import Ragged, with_time
from jaxbatch.sources.request import Request


class Collator:
    """Reads rows, checks them, pads or packs them, and adds filler.

    Attributes:
        added: The `int32` fields that it adds to the source's, with a value for each sequence.
        sizes: About how many bytes a slot takes, and how many more for each unit of width.
    """

    def __init__(self, source: Source, layout: Layout, sizing: Sizing) -> None:
        self._source, self._layout, self._sizing = source, layout, sizing
        self.added = ["length"] * bool(sizing.widths) + ["start"] * (sizing.too_long == "crop")
        fields = [(shape, layout.fills[name].itemsize) for name, shape in layout.shapes.items()]
        fixed, frame = (
            sum(size * math.prod(filter(None, s)) for s, size in fields if (None in s) == timed)
            for timed in (False, True)
        )
        # A row that is cut short is still fetched whole.
        lengths = sizing.lengths
        spare = 0 if lengths is None else np.maximum(lengths - sizing.widths[-1], 0).mean()
        self.sizes = fixed + int(frame * spare) + 12, frame  # with the tags
        for name in [*self.added[1:], *["segment_ids", "position_ids"] * sizing.packed]:
            if name in layout.shapes:
                raise ValueError(
                    f"The source has a field {name!r}, and with these options the loader adds one "
                    "of that name. Rename the source's."
                )

    def read(self, tags: Tags, width: int) -> Fields:
        """Returns the fields of these slots."""
        rows = tags[:, :-2]
        rows = rows[rows >= 0].astype(np.int64)
        return self.collate(self.fetch(rows), tags, width)

    def read_one(self, row: int) -> Fields:
        """Returns a batch of one variable-length row, at the widest width."""
        return self.read(np.array([[row, 0, 0]], np.int32), self._sizing.widths[-1])

    def fetch(self, rows: Rows) -> Fields:
        """Returns the rows as the source has them, once their shapes are known to be right."""
        if not rows.size:
            return {}
        fields = self._source.serve(Request.of(rows, self._layout.shapes))
        return self._layout.check({n: a for n, a in fields.items() if n in self._layout.shapes})

    def collate(self, fields: Fields, tags: Tags, width: int) -> Fields:
        """Lays out `fields`, which has an entry for each row that `tags` names."""
        real = tags[:, :-2] >= 0 if self._sizing.packed else tags[:, 0] >= 0
        if not fields:
            return self.filler(real.shape, width)
        ragged = {name: fields[name] for name in self._layout.time_axes}
        dense = {n: self._layout.cast(n, a) for n, a in fields.items() if n not in ragged}
        if not ragged:
            return {name: _spread(array, real) for name, array in dense.items()}
        places = self._places(ragged, dense.get("length"), tags, real, width)
        added = zip(self.added, (places.counts, places.starts), strict=False)
        dense |= {name: values.astype(np.int32) for name, values in added}
        out = {name: _spread(array, real) for name, array in dense.items()}
        for name, field in ragged.items():
            fill = self._layout.fills[name]
            if name in self._layout.windowed and len(field) == len(tags) and real.ndim == 1:
                copied = windows(field, places.starts, width)
                if copied is not None:
                    out[name] = self._layout.cast(name, copied)
                    continue
            if not np.can_cast(field.dtype, fill.dtype):  # then `cast` must see the real values
                fill = fill.astype(np.result_type(field.dtype, fill.dtype))
            out[name] = self._layout.cast(name, pad(field, places, len(tags), width, fill))
        return out

    def filler(self, slots: tuple[int, ...], width: int) -> Fields:
        """Returns a batch with no rows. `slots` is its size, and then its segments if packed."""
        layout, fields = self._layout, {}
        for name, shape in layout.shapes.items():
            leading = slots[:1] if name in layout.time_axes else slots
            fields[name] = np.broadcast_to(layout.fills[name], (*leading, *with_time(shape, width)))
        return fields | {name: np.zeros(slots, np.int32) for name in self.added}

    def _places(
        self,
        ragged: dict[str, Ragged],
        stated: np.ndarray | None,
        tags: Tags,
        real: Bool[np.ndarray, "slots ..."],
        width: int,
    ) -> Places:
        slots, rows = np.nonzero(real)[0], tags[:, :-2].reshape(real.shape)[real]
        lengths = next(iter(ragged.values())).lengths
        if self._sizing.lengths is not None:
            self._agree(rows, lengths, self._sizing.lengths[rows], "the source's lengths")
        if stated is not None:
            self._agree(rows, lengths, stated, "its field 'length'")
        counts = np.minimum(lengths, width)
        starts = lengths - counts
        if self._sizing.too_long == "raise" and starts.any():
            at = starts.argmax()
            raise too_long_error(self._source, int(rows[at]), int(lengths[at]), width)
        if self._sizing.too_long == "crop":
            high, low = tags[slots, -2:].view(np.uint32).T
            starts = crop_starts((high, low), starts.astype(np.uint32)).astype(np.int64)
        else:
            starts[:] = 0
        offsets = _spread(counts, real).cumsum(axis=1)[real] - counts if real.ndim > 1 else None
        return Places(slots, offsets, starts, counts)

    def _agree(
        self, rows: Rows, lengths: Int64[np.ndarray, " n"], stated: np.ndarray, where: str
    ) -> None:
        if not np.array_equal(lengths, stated):
            at = (lengths != stated).argmax() if stated.shape == lengths.shape else 0
            raise DataError(
                f"{self._source.description.name_of(int(rows[at]))} has length {lengths[at]:,}, but "
                f"{stated[at]} according to {where}. Make them agree."
            )


def _spread(array: np.ndarray, real: Bool[np.ndarray, "slots ..."]) -> np.ndarray:
    """Puts the array's rows where `real` is true, and zeros elsewhere."""
    if len(array) == real.size:
        return array.reshape(real.shape + array.shape[1:])
    out = np.zeros(real.shape + array.shape[1:], array.dtype)
    out[real] = array
    return out
