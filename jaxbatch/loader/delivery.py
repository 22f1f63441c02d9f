"""Hands out a loop's batches, begins each one's transfer before it is due, and times the work.

It all runs in the caller's thread, where JAX's context managers and warning filters apply.
"""

import collections
import contextlib
import dataclasses
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any

from jaxbatch.device.transfer import Pending
from jaxbatch.loader.pipeline import Pipeline
from jaxbatch.plan.timeline import Timeline
from jaxbatch.read.bad_rows import RowError
from jaxbatch.read.reader import HostBatch, Read

Report = Callable[[tuple[RowError, ...]], None]
Delivered = Generator[tuple[HostBatch, Any], None, None]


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
        truncated: The rows that lost tokens or frames for being too long.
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


def deliver(
    pipeline: Pipeline, timeline: Timeline, steps: range, stats: Stats, report: Report, ahead: bool
) -> Delivered:
    """Yields each step's host arrays and its batch. Masked rows go to `report`.

    A batch that is ready never waits for a later one's read, and comes before that read's error.
    """
    transfer, started = pipeline.transfer, collections.deque[tuple[HostBatch, Pending]]()
    depth = min(pipeline.prefetch, transfer.batches_ahead) if ahead else 0
    clock = time.perf_counter

    def all_but(count: int) -> Iterator[tuple[HostBatch, Any]]:
        while len(started) > count:
            began, (host, finish) = clock(), started.popleft()
            if host.errors:
                report(host.errors)
            batch = finish()
            stats.transferring += clock() - began
            yield host, batch

    reads = pipeline.reads(timeline, steps.start, steps.stop, ahead=ahead, wait=lambda: not started)
    with contextlib.closing(reads):
        while (read := _next_read(reads, stats)) is not None:
            for host in read.batches:
                began = clock()
                started.append((host, transfer.start(host)))
                stats.transferring += clock() - began
                yield from all_but(depth)
            if read.error is not None:
                yield from all_but(0)
                raise read.error
            if not read.batches:  # the next read is not ready
                yield from all_but(max(len(started) - 1, 0))
        yield from all_but(0)


def _next_read(reads: Iterator[Read], stats: Stats) -> Read | None:
    asked = time.perf_counter()
    try:
        read = next(reads, None)
    except Exception as error:  # such as a worker's death
        return Read([], 0, error)
    if read is not None:
        stats.waiting += time.perf_counter() - asked
        stats.reading += read.seconds
    return read


class Loop(Iterator[Any]):
    """The iterator that a loader hands out.

    Once it has been closed or has raised, it raises `RuntimeError` and not `StopIteration`, so
    that a loop that was cut short never passes for a whole epoch.

    Args:
        count: How many batches there are, if that is known.
    """

    def __init__(self, batches: Generator[Any, None, None], count: int | None = None) -> None:
        self._batches, self._count = batches, count
        self._cut_short: str | None = None

    def __next__(self) -> Any:
        if self._cut_short:
            self._end()
            raise self._error()
        try:
            return next(self._batches)
        except StopIteration:
            raise
        except BaseException as error:
            if self._cut_short:  # by another thread, while this one was waiting
                raise self._error() from error
            if not self._batches.gi_running:  # type: ignore[attr-defined]
                self._cut_short = f"it raised {type(error).__name__}"
            raise

    def __len__(self) -> int:
        """Returns the number of batches in a bounded stream, for a progress bar."""
        if self._count is None:
            raise TypeError("Only a stream with a stop has a length. An epoch's is len(loader).")
        return self._count

    def __bool__(self) -> bool:
        return True

    def close(self, reason: str = "it was closed") -> None:
        """Ends the loop and its threads. If another thread is waiting in it, that one ends them."""
        if self._batches.gi_frame is not None:  # type: ignore[attr-defined]
            self._cut_short = reason
            self._end()

    def _end(self) -> None:
        with contextlib.suppress(ValueError):  # it is running in another thread
            self._batches.close()

    def _error(self) -> RuntimeError:
        return RuntimeError(
            f"This loop has no more batches, since {self._cut_short} before its end. To go on "
            "from loader.step, start another with loader.stream()."
        )
