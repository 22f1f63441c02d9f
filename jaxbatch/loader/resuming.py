"""Works out how a loader goes on from a saved state."""

from collections.abc import Mapping
from typing import Any

from jaxbatch.loader.pipeline import Pipeline
from jaxbatch.loader.state import State, differences
from jaxbatch.plan.sampling import ClassBatchOrder
from jaxbatch.plan.timeline import Position, Timeline
from jaxbatch.sources.description import LABELS


def timeline_after(state: State, pipeline: Pipeline, rebatch: bool) -> Timeline:
    """Returns the steps of a run that resumes there, unless the data or the settings differ."""
    timeline, saved = pipeline.timeline, state.fingerprint
    if len(timeline.schedules) == 1 and "take_turns" in pipeline.settings(timeline).keys() - saved:
        # A run that began with version 1 repeats the same rows of a mixture in every epoch.
        timeline = pipeline.make_timeline(pipeline.ordering, take_turns=False)
    now = pipeline.fingerprint(timeline)
    if LABELS in now.get("fill", ()) and isinstance(fills := saved.get("fill", {}), Mapping):
        # A state that holds no fill for them is from a release that padded labels with 0.
        saved = {**saved, "fill": {LABELS: now["fill"][LABELS], **fills}}
    if not (unlike := differences(saved, now)):
        return Timeline(timeline.schedules, state.origin)
    if not _differ_only_in_size(saved, now):
        raise ValueError(
            f"The state was saved from other data or settings: {'; '.join(unlike)}. Make the "
            "loader as it was or, to begin a new run, don't load the state."
        )
    if not rebatch:
        raise ValueError(
            f"The state was saved with other settings: {unlike[0]}. To go on with the rows that "
            "its epoch has not seen, pass rebatch=True."
        )
    position = state.position or _position_in_version_1(state, timeline)
    schedule = timeline.epoch_of(state.step).schedule
    free_size = schedule.grouping.batch_size and not isinstance(schedule.order, ClassBatchOrder)
    if position.slots and not (
        free_size and saved.get("widths") == now.get("widths") and _by_slots(saved)
    ):
        raise ValueError(
            f"The state was saved in the middle of epoch {position.epoch}. With buckets or "
            "per_class, which rows have been seen by then depends on the batch size, so rebatch "
            "works only at an epoch's end. Finish this epoch at the old size, or use buckets=1."
        )
    return Timeline(timeline.schedules, position)


def _differ_only_in_size(saved: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """A budget's widths follow from its size, so they may differ with it."""
    budget = any(isinstance(own.get("batch_size"), str) for own in (saved, now))
    same = {
        name: now.get(name) for name in (["batch_size", "widths"] if budget else ["batch_size"])
    }
    resized = saved.get("batch_size") != now["batch_size"]
    return resized and not differences({**saved, **same}, now)


def _by_slots(saved: Mapping[str, Any]) -> bool:
    """Whether the state's position counts slots, which it does not with a budget of many shapes."""
    return not isinstance(saved.get("batch_size"), str) or len(saved.get("widths", ())) == 1


def _position_in_version_1(state: State, timeline: Timeline) -> Position:
    saved, schedule = state.fingerprint, timeline.schedules[0]
    size = schedule.grouping.size if saved.get("packed") else saved["rows"]
    if not isinstance(batch_size := saved.get("batch_size"), int) or not batch_size > 0:
        raise ValueError(f"The state is damaged: its batch_size is {batch_size!r:.80}.")
    steps = size // batch_size if saved["drop_last"] else -(-size // batch_size)
    epoch, done = divmod(state.step, max(steps, 1))
    return Position(state.step, epoch, done * batch_size)
