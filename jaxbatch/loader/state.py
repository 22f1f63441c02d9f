"""The format of a saved loader state."""

import copy
from collections.abc import Mapping
from typing import Any

from jaxbatch import arguments
from jaxbatch.plan.schedule import MAX_STEP
from jaxbatch.sources.fingerprints import differing_fields

VERSION = 1


def make_state(step: int, fingerprint: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a state that JSON can hold."""
    return {"version": VERSION, "step": step, "fingerprint": copy.deepcopy(fingerprint)}


def step_of(state: Any, fingerprint: Mapping[str, Any]) -> int:
    """Returns the state's step, if it was saved by a loader with this fingerprint."""
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a dict from state_dict(), not a {type(state).__name__}.")
    version = state.get("version", VERSION)
    if version != VERSION:
        raise ValueError(
            f"The state has format version {version!r}, and this jaxbatch reads version "
            f"{VERSION}. Upgrade jaxbatch."
        )
    saved = state.get("fingerprint")
    if "version" not in state or "step" not in state or not isinstance(saved, Mapping):
        raise ValueError(
            f"This is not a loader's state: its keys are [{arguments.listed(state)}]. Pass all of "
            "what state_dict() returned, with 'version', 'step' and 'fingerprint'."
        )
    try:
        step = arguments.integer("The state's step", state["step"], 0, MAX_STEP)
    except TypeError as error:  # the state is damaged, and the call is not at fault
        raise ValueError(str(error)) from None
    sample = {} if saved.get("sample") is None else saved["sample"]
    if not (
        isinstance(sample, Mapping) and all(isinstance(h, str | None) for h in sample.values())
    ):
        raise ValueError(
            f"The state is damaged: its sample is {sample!r:.80}, not a dict of hashes. Use an "
            f"earlier state, or loader.stream({step})."
        )
    if unlike := differences(saved, fingerprint, "was {} and is now {}"):
        raise ValueError(
            f"The state was saved from other data or settings: {'; '.join(unlike)}. Make the "
            f"loader as it was, or use loader.stream({step}) to go on with different batches."
        )
    return step


def differences(one: Mapping[str, Any], other: Mapping[str, Any], wording: str) -> list[str]:
    """Says how two fingerprints differ. `wording` has a `{}` for each one's value."""
    found = [
        f"{name} {wording.format(repr(one.get(name)), repr(other.get(name)))}"
        for name in {**other, **one}
        if name != "sample" and one.get(name) != other.get(name)
    ]
    if fields := differing_fields(one.get("sample"), other.get("sample")):
        found.append(f"a sample of the rows differs in {arguments.listed(fields)}")
    return found
