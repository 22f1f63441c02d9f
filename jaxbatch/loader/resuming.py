"""Works out how a loader goes on from a saved state."""

from collections.abc import Mapping
from typing import Any

from jaxbatch.loader import remixing
from jaxbatch.loader.mixture_state import SavedRun
from jaxbatch.loader.pipeline import Pipeline
from jaxbatch.loader.state import State, differences
from jaxbatch.plan.mixture import version_2
from jaxbatch.plan.mixture.mixer import Mixer
from jaxbatch.plan.mixture.run import Run
from jaxbatch.plan.sampling import ClassBatchOrder
from jaxbatch.plan.schedule import Schedule
from jaxbatch.plan.timeline import Timeline
from jaxbatch.sources.core.description import LABELS


def timeline_after(state: State, pipeline: Pipeline, rebatch: bool, remix: bool) -> Timeline:
    """Returns the run that goes on from a state. Raises if the data or the settings differ."""
    timeline = pipeline.timeline
    now = pipeline.fingerprint(timeline)
    fills = state.fingerprint.get("fill", {})
    if LABELS in now.get("fill", ()) and isinstance(fills, Mapping):
        # A state that holds no fill for them is from a release that padded labels with 0.
        fills = {LABELS: now["fill"][LABELS], **fills}
        state = state._replace(fingerprint={**state.fingerprint, "fill": fills})
    if not isinstance(timeline, Run):
        return _plain(state, pipeline, timeline, rebatch, remix)
    if state.run is not None:
        return _mixed(state, state.run, pipeline, timeline.mixer, rebatch, remix)
    if all(state.fingerprint.get(name) == now[name] for name in ("rows", "data")):
        return _plain(state, pipeline, _before_cursors(state, pipeline), rebatch, False)
    return _become_mixed(state, pipeline, timeline.mixer, rebatch, remix)


def _mixed(
    state: State, saved: SavedRun, pipeline: Pipeline, mixer: Mixer, rebatch: bool, remix: bool
) -> Run:
    """Resumes a mixture from a mixture's state."""
    then, now = state.fingerprint, pipeline.fingerprint(pipeline.timeline)
    places = remixing.match(saved.sources, pipeline.identities)
    edits = remixing.changes(saved.sources, places, len(mixer.parts))
    edits += differences(_weights(then), _weights(now))
    is_resized = _check_settings(then, now, _remixable(then, now) if edits else [], rebatch)
    if edits and not remix:
        raise ValueError(
            f"The state was saved from another mixture: {'; '.join(edits)}. To go on with this "
            "one, with each source where it stood, pass remix=True to load_state_dict."
        )
    run = remixing.restored(saved, places, mixer)
    if edits or is_resized:
        if saved.cursors is None or state.position is None:
            raise ValueError(
                f"The state was saved at step {state.step:,}, before its run became a mixture or "
                "where it lacked a source, so it has no cursors. Use a state from a later step."
            )
        run.go_on(state.position, saved.cursors)
    return run


def _become_mixed(
    state: State, pipeline: Pipeline, mixer: Mixer, rebatch: bool, remix: bool
) -> Run:
    """Resumes a mixture from the state of a loader over one of its sources."""
    then, now = state.fingerprint, pipeline.fingerprint(pipeline.timeline)
    place = remixing.place_of_plain(then, pipeline, mixer)
    in_blocks = str(then.get("order")).startswith("windows") and now["order"].startswith("Block")
    _check_settings(then, now, _remixable(then, now) + ["order"] * in_blocks, rebatch)
    if not remix:
        raise ValueError(
            f"The state was saved from this mixture's source {place} alone. To go on with the "
            "mixture, with that source where it stood, pass remix=True to load_state_dict."
        )
    return remixing.from_plain(state, place, pipeline, mixer)


def _weights(fingerprint: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fingerprint.items() if name.startswith("weights")}


def _remixable(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Returns the keys of two fingerprints that follow from a mixture's sources and weights."""
    widths = [] if now.get("packed") else ["widths"]
    return ["rows", "data", "sample", "lengths", *widths, *_weights({**then, **now})]


def _check_settings(
    then: Mapping[str, Any], now: Mapping[str, Any], free: list[str], rebatch: bool
) -> bool:
    """Raises if two fingerprints differ, but for the `free` keys. Says if the batch size does."""
    then = {**then, **{name: now.get(name) for name in free}}
    if not (unlike := differences(then, now)):
        return False
    if not _differ_only_in_size(then, now):
        raise ValueError(
            f"The state was saved from other data or settings: {'; '.join(unlike)}. Make the "
            "loader as it was or, to begin a new run, don't load the state."
        )
    if not rebatch:
        raise ValueError(
            f"The state was saved with other settings: {unlike[0]}. To go on with the rows that "
            "its epoch has not seen, pass rebatch=True."
        )
    return True


def _before_cursors(state: State, pipeline: Pipeline) -> Timeline:
    """Returns the steps of a mixture whose state is of version 1 or 2."""
    timeline = version_2.timeline(pipeline.description, pipeline.shapes, pipeline.ordering)
    is_older = "take_turns" in pipeline.settings(timeline).keys() - state.fingerprint
    if is_older and len(timeline.schedules) == 1:
        # A run that began with version 1 repeats the same rows of a mixture in every epoch.
        return pipeline.plain_timeline(pipeline.ordering)
    return timeline


def _plain(
    state: State, pipeline: Pipeline, timeline: Timeline, rebatch: bool, remix: bool
) -> Timeline:
    """Resumes a loader that has no cursors."""
    saved, now = state.fingerprint, pipeline.fingerprint(timeline)
    if state.run is not None or (remix and any(saved.get(n) != now[n] for n in ("rows", "data"))):
        raise ValueError(
            f"{'The state was saved from' if state.run else 'remix=True needs'} a mixture whose "
            "sources have cursors, and this loader has none. Give it jb.mix(sources, weights), "
            "even for one source, and no Balanced or Weighted order."
        )
    if not _check_settings(saved, now, [], rebatch):
        return Timeline(timeline.schedules, state.origin)
    schedule = timeline.epoch_of(state.step).schedule
    assert isinstance(schedule, Schedule)
    position = state.position_in(schedule)
    free_size = schedule.batch_size and not isinstance(schedule.order, ClassBatchOrder)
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
    """Whether only the batch size differs, along with any widths that follow from a budget."""
    budget = any(isinstance(own.get("batch_size"), str) for own in (saved, now))
    same = {
        name: now.get(name) for name in (["batch_size", "widths"] if budget else ["batch_size"])
    }
    resized = saved.get("batch_size") != now["batch_size"]
    return resized and not differences({**saved, **same}, now)


def _by_slots(saved: Mapping[str, Any]) -> bool:
    """Whether the state's position counts slots, which it does not with a budget of many shapes."""
    return not isinstance(saved.get("batch_size"), str) or len(saved.get("widths", ())) == 1
