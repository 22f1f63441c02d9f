"""A batch size that is stated in tokens or frames."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int64, Integer

from jaxbatch import arguments
from jaxbatch.permutation import MAX_SIZE

_COST_SCALE = 16  # costs are whole numbers, so that every machine chooses the same shapes


@dataclasses.dataclass(frozen=True)
class Budget:
    """As `batch_size`, gives each shape as many rows as fit in `cells` padded tokens or frames.

    Args:
        cells: The most that a batch holds, padding included, summed over its length axes.
        multiple_of: What the rows of every shape are a multiple of, so that devices can share them.

    >>> source = jb.Sequences([[1] * 4] * 32 + [[2] * 16] * 8)
    >>> [spec["features"].shape for spec in jb.Loader(source, Budget(128)).specs]
    [(32, 4), (8, 16)]
    """

    cells: int
    _: dataclasses.KW_ONLY
    multiple_of: int = 8

    def __post_init__(self) -> None:
        multiple = arguments.integer("A Budget's multiple_of", self.multiple_of, 1, MAX_SIZE)
        cells = arguments.integer("A Budget's cells", self.cells, multiple, MAX_SIZE)
        vars(self).update(cells=cells, multiple_of=multiple)

    def __repr__(self) -> str:
        return f"Budget({self.cells}, multiple_of={self.multiple_of})"

    def rows(self, width: int) -> int:
        """Returns the rows of a batch in which each takes `width` cells."""
        if width * self.multiple_of > self.cells:
            raise ValueError(
                f"{self.multiple_of} rows of width {width:,} exceed {self!r}. Raise the budget, "
                "or lower its multiple_of or the width."
            )
        return self.cells // width // self.multiple_of * self.multiple_of

    def costs(self, widths: Int64[np.ndarray, " n"]) -> Int64[np.ndarray, " n"]:
        """Returns a measure of how much of the budget a row takes, in batches of each width."""
        rows = self.cells // widths // self.multiple_of * self.multiple_of
        return self.cells * _COST_SCALE // np.maximum(rows, 1)

    def limits(
        self,
        lengths: Sequence[Integer[np.ndarray, " rows"]],
        limits: tuple[int, ...],
        multiple: int,
    ) -> tuple[int, ...]:
        """Lowers the limit on each axis, the longest first, until the fewest rows fit."""
        needs = [max(-(-int(own.max()) // multiple), 1) * multiple for own in lengths]
        widths, room = list(map(min, needs, limits)), self.cells // self.multiple_of
        for done, axis in enumerate(sorted(range(len(widths)), key=widths.__getitem__)):
            share = room // (len(widths) - done) // multiple * multiple
            widths[axis] = max(min(widths[axis], share), multiple)
            room -= widths[axis]
        return tuple(widths)
