"""One pass over all of a source's rows, in pieces and on all cores. A bad row does not end it."""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TypeVar

import numpy as np

from jaxbatch import arguments
from jaxbatch.errors import DataError, SourceError
from jaxbatch.limits import usable_cores
from jaxbatch.offsets import Offsets
from jaxbatch.progress import Progress
from jaxbatch.sources.core.base import BaseSource, fetch_rows
from jaxbatch.sources.core.probing import first_results, probe_rows
from jaxbatch.sources.core.protocol import Fields, Request, Rows
from jaxbatch.sources.core.runs import check_plannable
from jaxbatch.threads import thread_map

T = TypeVar("T")

# These decide a tokenized source's blocks, and so a `BlockShuffle`'s order: they may never change.
_MOST_ROWS, _USUAL_ROWS = 2**13, 2**10
_MOST_THREADS = 8


def pieces_of(source: BaseSource) -> Offsets:
    """Cuts the rows along their stored blocks, alike in every process."""
    check_plannable(len(source))
    if (edges := source.description.block_edges()) is None:
        return Offsets([len(source)]).split(_USUAL_ROWS)
    return Offsets(np.diff(edges)).split(_MOST_ROWS)


def threads_for(source: BaseSource) -> int:
    """Returns how many pieces to work on at once."""
    waits = source.description.bottleneck == "latency"
    return _MOST_THREADS if waits else min(usable_cores(), _MOST_THREADS)


def each_piece(source: BaseSource, work: Callable[[Rows], T], title: str) -> list[T]:
    """Returns `work(rows)` for each piece, and shows progress."""

    def run(ends: tuple[int, int]) -> T:
        result = work(np.arange(*ends))
        bar.update(ends[1] - ends[0])
        return result

    with Progress(total=len(source), desc=title, unit=" rows") as bar:
        pieces = itertools.pairwise(pieces_of(source).edges.tolist())
        return thread_map(run, pieces, threads_for(source))


def halved(
    work: Callable[[Rows], T], rows: Rows, faults: dict[int, str], source: BaseSource
) -> Iterator[tuple[Rows, T]]:
    """Yields runs of `rows` with their results. Each row that fails alone goes into `faults`."""
    try:
        result = work(rows)
    except (SourceError, MemoryError):
        raise
    except Exception as error:
        failure = error
    else:
        yield rows, result
        return
    if len(rows) > 1:
        for half in np.array_split(rows, 2):
            yield from halved(work, half, faults, source)
    elif isinstance(failure, DataError):
        faults[int(rows[0])] = str(failure)
    else:
        name = source.description.name_of(int(rows[0]))
        faults[int(rows[0])] = f"{name} raised {type(failure).__name__}: {failure}."


def sound_rows(
    source: BaseSource, rows: Rows, fields: Collection[str] | None, faults: dict[int, str]
) -> Iterator[tuple[Rows, Fields]]:
    """Yields runs of those `rows` that can be read, with their fields."""

    def read(some: Rows) -> Fields:
        # The search for bad rows reads the same blocks again and again, so it caches them.
        request = Request.of(some, fields)._replace(once=len(some) == len(rows))
        return {n: a for n, a in fetch_rows(source, request).items() if request.wants(n)}

    return halved(read, rows, faults, source)


def field_names(source: BaseSource) -> list[str]:
    """Returns the names of all fields."""
    if (names := getattr(source, "fields", None)) is not None:
        return list(names)
    return list(first_results(lambda row: source.read([row]), probe_rows(source), 1)[0])


def check_fields(source: BaseSource, fields: Sequence[str]) -> list[str]:
    """Returns the fields that these name, where a struct stands for its members."""
    known, found = field_names(source) if fields else [], []
    for field in fields:
        if not (own := [name for name in known if f"{name}/".startswith(f"{field}/")]):
            raise ValueError(
                f"The source has no field {field!r}. It has {arguments.listed(known)}."
            )
        found += own
    return found


def version_of(source: BaseSource) -> str | None:
    """Returns a string that changes with any of a source's values, if that takes no reading.

    A fingerprint will not do, since it covers only a few of them.
    """
    return source.version() if "version" in vars(type(source)) else None  # type: ignore[attr-defined]
