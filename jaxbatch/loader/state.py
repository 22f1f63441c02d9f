"""The format of a saved loader state."""

import copy
from collections.abc import Mapping
from typing import Any

from jaxbatch import arguments
from jaxbatch.loader.schedule import MAX_STEP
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
    step = arguments.integer("The state's step", state["step"], 0, MAX_STEP)
    differences = [
        f"{name} was {saved.get(name)!r} and is now {fingerprint.get(name)!r}"
        for name in {**fingerprint, **saved}
        if name != "sample" and saved.get(name) != fingerprint.get(name)
    ]
    if fields := differing_fields(saved.get("sample"), fingerprint["sample"]):
        differences.append(f"a sample of the rows differs in {arguments.listed(fields)}")
    if differences:
        raise ValueError(
            f"The state was saved from other data or settings: {'; '.join(differences)}. Make the "
            f"loader as it was, or use loader.stream({step}) to go on with different batches."
        )
    return step
