"""Hands out the batches of a loop's reads, and begins each one's transfer before it is due.

It all runs in the caller's thread, where JAX's context managers and warning filters apply.
"""

import collections
import contextlib
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any

from jaxbatch.device.transfer import Pending
from jaxbatch.loader.pipeline import Pipeline
from jaxbatch.loader.stats import Stats
from jaxbatch.plan.timeline import Timeline
from jaxbatch.read.bad_rows import RowError
from jaxbatch.read.reader import HostBatch, Read

Report = Callable[[tuple[RowError, ...]], None]
Delivered = Generator[tuple[HostBatch, Any], None, None]


def deliver(
    pipeline: Pipeline, timeline: Timeline, steps: range, stats: Stats, report: Report, ahead: bool
) -> Delivered:
    """Yields the host's and the device's form of each batch. Masked rows go to `report`.

    A batch that is ready never waits for a later one's read, and comes before that read's error.
    """
    transfer, started = pipeline.transfer, collections.deque[tuple[HostBatch, Pending]]()
    most, clock = pipeline.prefetch if ahead else 0, time.perf_counter

    def all_but(count: int) -> Iterator[tuple[HostBatch, Any]]:
        while len(started) > count:
            began, (host, finish) = clock(), started.popleft()
            if host.errors:
                report(host.errors)
            batch = finish()
            stats.transferring += clock() - began
            yield host, batch

    reads = pipeline.reads(timeline, steps.start, steps.stop, ahead=ahead, wait=lambda: not started)
    with contextlib.closing(reads), contextlib.ExitStack() as at_the_end:
        if ahead:  # a series of `loader[step]` goes on recycling
            at_the_end.callback(transfer.release)
        latest = clock()
        while (read := _next_read(reads, stats)) is not None:
            for host in read.batches:
                began = clock()
                started.append((host, transfer.start(host)))
                stats.transferring += clock() - began
                depth, latest = min(transfer.batches_ahead(began - latest), most), began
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
