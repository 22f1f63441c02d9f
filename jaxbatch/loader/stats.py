"""Where a loader's time goes."""

import dataclasses


@dataclasses.dataclass(slots=True)
class Stats:
    """Totals over this process's share of the batches that loops and streams have handed out.

    Subtract an earlier one to get the figures of the time between.

    Attributes:
        batches: How many there were.
        waiting: The seconds that the loop stood still because no batch had been read yet.
        reading: The seconds of planning, reading and padding, mostly in the background.
        transferring: The seconds of handing batches to JAX, with compiling `transform`.
        cells: The rows or, for a variable-length source, the frames or tokens that had room.
        used: Those of them that held data.
    """

    batches: int = 0
    waiting: float = 0.0
    reading: float = 0.0
    transferring: float = 0.0
    cells: int = 0
    used: int = 0

    @property
    def padding(self) -> float:
        """The share of `cells` that was padding or filler."""
        return 1 - self.used / self.cells if self.cells else 0.0

    def __sub__(self, earlier: "Stats") -> "Stats":
        pairs = zip(dataclasses.astuple(self), dataclasses.astuple(earlier), strict=True)
        return Stats(*(now - then for now, then in pairs))

    def __str__(self) -> str:
        return (
            f"{self.batches:,} batches: {self.waiting:.3f} s waiting, {self.reading:.3f} s "
            f"reading, {self.transferring:.3f} s transferring, {self.padding:.1%} padding"
        )
