"""What a saved state of format version 3 holds of a mixture: its sources, stages and cursors."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxbatch import arguments
from jaxbatch.permutation import MAX_SIZE
from jaxbatch.plan.mixture.queues import Cursor
from jaxbatch.plan.mixture.run import Run
from jaxbatch.plan.mixture.stages import Stage
from jaxbatch.plan.shapes import BatchShape
from jaxbatch.plan.timeline import MAX_STEP, Position
from jaxbatch.sources.core.checks import spread
from jaxbatch.sources.core.fingerprints import Sample, digest, fingerprint_of, sample_of
from jaxbatch.sources.core.probing import PROBES
from jaxbatch.sources.core.shares import MixedSource, Shares


class SavedSource(NamedTuple):
    """One of the sources that a run has had.

    Attributes:
        data, sample: Hashes of its description and of a few rows, which identify it.
        order: A hash of what decides its shuffles, once it has had a weight.
        window, skipped: As a `RunSource` has them.
        place: Its place among the mixture's sources, unless it has been removed.
    """

    data: str
    sample: Sample
    order: str | None = None
    window: int = 0
    skipped: int = 0
    place: int | None = None

    @classmethod
    def of(cls, part: MixedSource, shares: Shares) -> "SavedSource":
        """Fingerprints a source by a few rows, which in most cases `mix` has read already.

        A source in an inner mixture is sampled through what wraps that, which may change its rows.
        """
        source, first, outer = part
        rows, sample = spread(len(source), PROBES), None
        if source is shares.sources[outer]:
            sample = sample_of(source, rows)
        elif first is not None:
            sample = sample_of(shares.sources[outer], rows + first - shares.firsts[outer])
        return cls(data_hash(fingerprint_of(source.description), len(source)), sample)


class SavedRun(NamedTuple):
    """A mixture's saved run. `cursors` are those at the state's step, or `None` if unknown."""

    sources: list[SavedSource]
    stages: list[Stage]
    cursors: tuple[Cursor, ...] | None

    @classmethod
    def of(cls, run: Run, step: int, identities: Sequence[SavedSource]) -> "SavedRun":
        """Records a run at a step. `identities` has a `SavedSource` for each present source."""
        sources = []
        for number, (place, window, skipped, saved) in enumerate(run.sources):
            source = saved or identities[place or 0]
            order = run.queues[number].digest if number in run.queues else source.order
            sources.append(
                source._replace(order=order, window=window, skipped=skipped, place=place)
            )
        return cls(sources, run.stages, run.cursors_at(step))

    def as_json(self) -> dict[str, Any]:
        """Returns it as dicts and lists."""
        return {
            "sources": [source._asdict() for source in self.sources],
            "stages": [*map(_stage_as_json, self.stages)],
            "cursors": None if self.cursors is None else [*map(_cursor_as_json, self.cursors)],
        }

    @classmethod
    def parse(cls, saved: Any) -> "SavedRun":
        """Reads what `as_json` returned, and raises if it is damaged."""
        try:
            cursors = None if saved["cursors"] is None else tuple(map(_cursor, saved["cursors"]))
            run = cls([*map(_source, saved["sources"])], [*map(_stage, saved["stages"])], cursors)
            steps = [stage.start.step for stage in run.stages]
            if steps[:1] != [0] or any(a >= b for a, b in itertools.pairwise(steps)):
                raise ValueError(f"its stages begin at the steps [{arguments.listed(steps)}].")
            counts = {len(stage.rates) for stage in run.stages}
            if not 0 < max(counts) <= len(run.sources) or len(cursors or ()) not in {0, *counts}:
                raise ValueError("its sources, rates and cursors are not equally many.")
        except (KeyError, TypeError, ValueError) as error:
            cause = f"it lacks {error}." if isinstance(error, KeyError) else error
            raise ValueError(f"The state's mixture is damaged: {cause}") from None
        return run


def data_hash(fingerprint: Any, rows: Any) -> str:
    """Returns a short hash of a source's fingerprint and its count of rows."""
    return digest([fingerprint, rows])[:16]


def _stage_as_json(stage: Stage) -> dict[str, Any]:
    return stage.start._asdict() | {
        "shapes": [[rows, *widths] for rows, widths in stage.shapes],
        "rates": list(stage.rates),
        "size": stage.size,
        "phase": stage.phase,
        "cursors": [*map(_cursor_as_json, stage.cursors)],
    }


def _stage(saved: Mapping[str, Any]) -> Stage:
    start = Position(*(arguments.integer(n, saved[n], 0, MAX_STEP) for n in Position._fields))
    sizes = [[arguments.integer("a shape", n, 1, MAX_SIZE) for n in own] for own in saved["shapes"]]
    shapes = tuple(BatchShape(rows, tuple(widths)) for rows, *widths in sizes)
    rates = tuple(arguments.integer("a rate", rate, 0) for rate in saved["rates"])
    cursors = tuple(map(_cursor, saved["cursors"]))
    if rates and not (any(rates) and shapes and len(cursors) == len(rates)):
        raise ValueError(f"its stage at step {start.step} lacks a rate, a shape or a cursor.")
    size = arguments.integer("size", saved["size"], int(any(rates)))
    return Stage(start, shapes, rates, size, arguments.integer("phase", saved["phase"], 0), cursors)


def _cursor_as_json(cursor: Cursor) -> int | list[Any]:
    """Returns `next` alone, or `[next, pending, owed]`.

    `pending` is a hexadecimal number, whose bit `i` says that the draw `next - 1 - i` is pending.
    """
    behind = np.array([cursor.next - 1 - draw for draw in cursor.pending], np.int64)
    bits = int.from_bytes(np.packbits(np.bincount(behind) > 0, bitorder="little"), "little")
    return [cursor.next, f"{bits:x}", cursor.owed] if bits or cursor.owed else cursor.next


def _cursor(saved: Any) -> Cursor:
    given, digits, owed = saved if isinstance(saved, list | tuple) else (saved, "0", 0)
    bits = f"{arguments.integer('pending', int(digits, 16), 0):b}".lstrip("0")
    end = arguments.integer("a cursor", given, len(bits))
    pending = tuple(draw for draw, bit in enumerate(bits, end - len(bits)) if bit == "1")
    return Cursor(end, pending, arguments.integer("owed", owed, -MAX_STEP))


def _source(saved: Mapping[str, Any]) -> SavedSource:
    source = SavedSource(*(saved[name] for name in SavedSource._fields))
    hashes = [source.data, source.order, *dict(source.sample or {}).values()]
    if not all(isinstance(own, str | None) for own in hashes):
        raise TypeError(f"a source has the hashes {hashes!r:.80}.")
    arguments.integer("a window", source.window, 0, MAX_SIZE)
    arguments.integer("skipped", source.skipped, 0)
    arguments.integer("a place", source.place or 0, 0)
    return source
