"""Writes, checks and compares the saved state of a loader."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxbatch import arguments
from jaxbatch.loader.checkpoints import StateDict, unpacked
from jaxbatch.loader.mixture_state import SavedRun
from jaxbatch.plan.schedule import Schedule
from jaxbatch.plan.timeline import MAX_STEP, Position, Timeline
from jaxbatch.sources.core.fingerprints import differing_fields

VERSION, _PLAIN_VERSION = 3, 2  # only a mixture with cursors is saved in the latest


class State(NamedTuple):
    """A saved state of any version.

    Attributes:
        position: Where `step` stands. Version 1 leaves it to be worked out from the batch size.
        origin: Where the run last changed its batch size, if it did.
        run: Set for a mixture whose sources have cursors.
    """

    step: int
    position: Position | None
    origin: Position | None
    fingerprint: Mapping[str, Any]
    run: SavedRun | None

    def position_in(self, schedule: Schedule) -> Position:
        """Returns the state's position, which for version 1 is worked out from the schedule."""
        if self.position is not None:
            return self.position
        saved = self.fingerprint
        size = schedule.grouping.size if saved.get("packed") else saved["rows"]
        if not isinstance(batch_size := saved.get("batch_size"), int) or not batch_size > 0:
            raise ValueError(f"The state is damaged: its batch_size is {batch_size!r:.80}.")
        steps = size // batch_size if saved["drop_last"] else -(-size // batch_size)
        epoch, done = divmod(self.step, max(steps, 1))
        return Position(self.step, epoch, done * batch_size)


def make_state(
    step: int, timeline: Timeline, fingerprint: Mapping[str, Any], run: SavedRun | None
) -> dict[str, Any]:
    """Returns a state that JSON can hold."""
    state = {"version": VERSION if run else _PLAIN_VERSION, **timeline.position(step)._asdict()}
    origin = {} if timeline.origin is None else {"origin": timeline.origin._asdict()}
    data = {"fingerprint": fingerprint} | ({"mixture": run.as_json()} if run else {})
    return StateDict(state | origin | copy.deepcopy(data))


def parse_state(state: Any) -> State:
    """Reads a state of this or an earlier release, and raises if it is damaged."""
    state = unpacked(state)
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a dict from state_dict(), not a {type(state).__name__}.")
    version, saved = state.get("version", VERSION), state.get("fingerprint")
    if version not in (1, _PLAIN_VERSION, VERSION):
        raise ValueError(
            f"The state has format version {version!r}, and this jaxbatch reads versions up to "
            f"{VERSION}. Upgrade jaxbatch."
        )
    if "version" not in state or "step" not in state or not isinstance(saved, Mapping):
        raise ValueError(
            f"This is not a loader's state: its keys are [{arguments.listed(state)}]. Pass all of "
            "what state_dict() returned, with 'version', 'step' and 'fingerprint'."
        )
    step, sample = _number(state, "step"), {} if saved.get("sample") is None else saved["sample"]
    if not (
        isinstance(sample, Mapping) and all(isinstance(h, str | None) for h in sample.values())
    ):
        raise ValueError(
            f"The state is damaged: its sample is {sample!r:.80}, not a dict of hashes. Use an "
            f"earlier state, or set loader.step = {step}."
        )
    position = None if version == 1 else _position(state)
    origin = _position(state["origin"]) if "origin" in state else None
    run = SavedRun.parse(state.get("mixture", {})) if version == VERSION else None
    return State(step, position, origin, saved, run)


def differences(
    one: Mapping[str, Any], other: Mapping[str, Any], wording: str = "was {} and is now {}"
) -> list[str]:
    """Says how two fingerprints differ. `wording` has a `{}` for each one's value."""
    found = [
        f"{name} {wording.format(repr(one.get(name)), repr(other.get(name)))}"
        for name in {**other, **one}
        if name != "sample" and one.get(name) != other.get(name)
    ]
    if one.get("data") != other.get("data"):
        found.append(
            "that hash covers the source's own options too, such as a picture's size or weights"
        )
    if fields := differing_fields(one.get("sample"), other.get("sample")):
        found.append(f"a sample of the rows differs in {arguments.listed(fields)}")
    return found


def _position(saved: Any) -> Position:
    return Position(*(_number(saved, name) for name in Position._fields))


def _number(saved: Any, name: str) -> int:
    value = saved.get(name) if isinstance(saved, Mapping) else None
    try:
        return arguments.integer(f"The state's {name}", value, 0, MAX_STEP)
    except TypeError as error:  # the state is damaged, and the call is not at fault
        raise ValueError(str(error)) from None
