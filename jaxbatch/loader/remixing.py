"""Matches a mixture's sources with those of a saved state, so that each keeps its cursor."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from jaxbatch import arguments
from jaxbatch.loader.mixture_state import SavedRun, SavedSource, data_hash
from jaxbatch.loader.pipeline import Pipeline
from jaxbatch.loader.state import State
from jaxbatch.plan.mixture.mixer import Mixer
from jaxbatch.plan.mixture.queues import Cursor
from jaxbatch.plan.mixture.run import PlainSchedule, Run, RunSource
from jaxbatch.plan.mixture.stages import Stage
from jaxbatch.plan.shapes import BatchShape, Shapes
from jaxbatch.plan.timeline import Position
from jaxbatch.sources.core.fingerprints import differing_fields, digest, sample_of


def match(saved: Sequence[SavedSource], now: Sequence[SavedSource]) -> list[int | None]:
    """Returns each saved source's place now. Those that look alike are matched in order."""
    places: list[int | None] = [None] * len(saved)
    free = set(range(len(now)))
    for number in sorted(range(len(saved)), key=lambda n: (saved[n].place is None, saved[n].place)):
        alike = [at for at, own in enumerate(now) if _are_alike(saved[number], own)]
        places[number] = place = next((at for at in alike if at in free), None)
        if place is not None:
            free.remove(place)
        elif alike and saved[number].place is not None:
            raise ValueError(
                f"The state has more sources than this mixture that look like its source "
                f"{alike[0]}, so it is not known which was removed. Keep them all and give one a "
                "weight of 0, or give each a fingerprint() of its own."
            )
    return places


def changes(saved: Sequence[SavedSource], places: Sequence[int | None], count: int) -> list[str]:
    """Says which sources were added, removed or moved. The mixture now has `count`."""
    pairs = [(old.place, new) for old, new in zip(saved, places, strict=True)]
    kept = {new: old for old, new in pairs if old is not None and new is not None}
    found = {
        "the sources [{}] are new or have other data": sorted({*range(count)} - kept.keys()),
        "the state's sources [{}] are gone": [a for a, b in pairs if a is not None and b is None],
        "the state's sources [{}] have moved": [old for new, old in kept.items() if old != new],
    }
    return [text.format(arguments.listed(own)) for text, own in found.items() if own]


def restored(saved: SavedRun, places: Sequence[int | None], mixer: Mixer) -> Run:
    """Returns the saved run over the mixer's sources, with the new ones after the others."""
    sources = []
    for old, place in zip(saved.sources, places, strict=True):
        window = old.window if old.order or place is None else mixer.window(place)
        sources.append(RunSource(place, window, old.skipped, old))
    sources += [
        RunSource(at, mixer.window(at)) for at in range(len(mixer.parts)) if at not in places
    ]
    if any(len(own.widths) != len(mixer.shapes.axes) for s in saved.stages for own in s.shapes):
        raise ValueError(
            "The fields that are aligned with one another are not those that were when the state "
            "was saved. Give buckets or max_width by field, from the start of the run."
        )
    run = Run(mixer, sources, saved.stages)
    for number, old in enumerate(saved.sources):
        if number in run.queues and old.order not in (None, run.queues[number].digest):
            raise _other_order(places[number])
    return run


def from_plain(state: State, place: int, pipeline: Pipeline, mixer: Mixer) -> Run:
    """Returns the run that goes on from a plain loader over one of the mixer's sources."""
    saved = state.fingerprint
    in_blocks = re.match(r"windows of (\d+) blocks", str(saved["order"]))
    start = state.origin or Position(0, 0, 0)
    stages = [Stage(Position(0, 0, 0), ()), Stage(start, _shapes_of_plain(saved, pipeline))]
    others = [RunSource(at, mixer.window(at)) for at in range(len(mixer.parts)) if at != place]
    run = Run(mixer, [RunSource(place, int(in_blocks[1]) if in_blocks else 0), *others], stages)
    alone, queue = run.epoch_of(state.step).schedule, run.queues.get(0)
    if queue is None or not isinstance(alone, PlainSchedule) or alone.plain is None:
        raise ValueError(f"Source {place} is the state's, so give it a weight above 0.")
    then, now = alone.plain.members, queue.members
    is_cut_alike = then.size == now.size and digest([then.starts]) == digest([now.starts])
    if alone.plain.name != saved["order"] or not is_cut_alike:
        raise _other_order(place)
    position = state.position_in(alone.plain)
    if position.slots and alone.batch_size is None:
        raise ValueError(
            f"The state was saved in the middle of epoch {position.epoch}, by a loader with "
            "buckets and no mixture. Its rows have no cursor, so it can become a mixture only at "
            "an epoch's end. To remix at any step, begin a run with jb.mix([source])."
        )
    if mixer.ordering.drop_last:
        tails = queue.size - start.slots, queue.size
        spans = (
            range(start.epoch, min(start.epoch + 1, position.epoch)),
            range(start.epoch + 1, position.epoch),
        )
        skipped = sum(map(queue.rows_in_last, [own % alone.most_rows for own in tails], spans))
        run.sources[0] = run.sources[0]._replace(skipped=skipped)
    run.go_on(position, (Cursor(position.epoch * queue.size + position.slots),))
    return run


def place_of_plain(saved: Mapping[str, Any], pipeline: Pipeline, mixer: Mixer) -> int:
    """Returns which of the mixer's sources a plain loader's fingerprint is from."""
    data = data_hash(saved.get("data"), saved.get("rows"))
    for place, (source, first, _) in enumerate(mixer.parts):
        if data != pipeline.identities[place].data:
            continue
        if not differing_fields(saved.get("sample"), sample_of(source)):
            has_lengths = first is not None and "lengths" in saved
            if has_lengths and saved["lengths"] != mixer.shapes_of(place).lengths_digest():
                raise _other_order(place)
            return place
    raise ValueError(
        f"The state was saved from other data or weights: its {saved.get('rows')} rows are neither "
        "this mixture nor one of its sources. A mixture's state from an earlier release has no "
        "cursors, and resumes only with the same sources and weights. To remix a plain loader's "
        "state, mix its source as it was, with any map_rows or Images inside the mixture."
    )


def _shapes_of_plain(saved: Mapping[str, Any], pipeline: Pipeline) -> tuple[BatchShape, ...]:
    size, shapes = saved["batch_size"], pipeline.shapes
    if isinstance(size, str) and size != repr(pipeline.batch_size):
        raise ValueError(
            f"The state's batch_size is {size}. Remix with that, and change it in a second step."
        )
    each = [_widths(own, shapes) for own in saved.get("widths", ())] or [()]
    budget: Any = pipeline.batch_size
    return tuple(
        BatchShape(budget.rows(sum(w)) if isinstance(size, str) else size, w) for w in each
    )


def _widths(public: Any, shapes: Shapes) -> tuple[int, ...]:
    return tuple(public[own[0]] if isinstance(public, Mapping) else public for own in shapes.axes)


def _are_alike(one: SavedSource, other: SavedSource) -> bool:
    return one.data == other.data and not differing_fields(one.sample, other.sample)


def _other_order(place: int | None) -> ValueError:
    return ValueError(
        f"Source {place} has other lengths, blocks or dropped rows than when the state was saved, "
        "or its rows are split at another width, so its cursor would point at other rows. Give the "
        "source, the order and max_width as they were."
    )
