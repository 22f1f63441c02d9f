"""Where a loader's time goes."""

import dataclasses


@dataclasses.dataclass(slots=True)
class Stats:
    """Totals over this process's share of the batches that loops and streams have handed out.

    Subtract an earlier one to get the figures of the time between.

    Attributes:
        batches: How many there were.
        waiting: The seconds that the loop stood still because no batch had been read yet.
        reading: The seconds of reading and padding, added up over the workers.
        transferring: The seconds of handing batches to JAX, with compiling `transform`.
        cells: The rows or, for a variable-length source, the frames or tokens that had room.
        used: Those of them that held data.
        truncated: The rows that were truncated or cropped for being too long.
        dropped: The rows that were left out for being too long. Those whose lengths are known
            beforehand count at each epoch's first step, on every host.
    """

    batches: int = 0
    waiting: float = 0.0
    reading: float = 0.0
    transferring: float = 0.0
    cells: int = 0
    used: int = 0
    truncated: int = 0
    dropped: int = 0

    @property
    def padding(self) -> float:
        """The share of `cells` that was padding or filler."""
        return 1 - self.used / self.cells if self.cells else 0.0

    def __sub__(self, earlier: "Stats") -> "Stats":
        pairs = zip(dataclasses.astuple(self), dataclasses.astuple(earlier), strict=True)
        return Stats(*(now - then for now, then in pairs))

    def __str__(self) -> str:
        lost = {"truncated": self.truncated, "dropped": self.dropped}
        return (
            f"{self.batches:,} batches: {self.waiting:.3f} s waiting, {self.reading:.3f} s "
            f"reading, {self.transferring:.3f} s transferring, {self.padding:.1%} padding"
        ) + "".join(f", {count:,} rows {what}" for what, count in lost.items() if count)
