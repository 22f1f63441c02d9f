"""Works out which axes of `predict`'s results hold tokens, so that their padding can be masked."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxbatch import arguments
from jaxbatch.plan.shapes import Widths

TimeAxes = dict[int, int]  # from an axis of a result to the batch's length axis that it follows

_REMEDY = (
    "Pass per_token=True if the second axis holds the batch's tokens (or a field's name, if the "
    "fields differ in length), or per_token=False to leave the batch's padding unmasked. For "
    "several results, pass a pytree of these."
)


class Evidence:
    """The shapes that each result has had, at each of the batches' widths.

    An axis holds tokens if its size is always the batch's width, and has changed with it.
    """

    def __init__(self) -> None:
        self._seen: dict[tuple[Widths, tuple[tuple[int, ...], ...]], None] = {}
        # For each result, the axes whose size has always been a width, and which widths.
        self._matches: list[dict[int, list[int]]] = []

    def add(self, widths: Widths, leaves: Sequence[np.ndarray]) -> None:
        """Raises if a size changes in another way, since its padding could then be anywhere."""
        if (key := (widths, tuple(leaf.shape[1:] for leaf in leaves))) in self._seen:
            return
        self._seen[key] = None
        all_widths = np.array([own for own, _ in self._seen])
        self._matches = []
        for shapes in zip(*(shapes for _, shapes in self._seen), strict=True):
            self._matches.append({})
            for axis, sizes in enumerate(np.array(shapes).T, 1):
                if equal := np.flatnonzero((sizes[None] == all_widths.T).all(axis=1)).tolist():
                    self._matches[-1][axis] = equal
                elif np.ptp(sizes):
                    raise ValueError(
                        f"Axis {axis} of a result had the sizes {sizes.tolist()} in batches of the "
                        f"widths {all_widths.squeeze().tolist()}, so predict cannot tell which "
                        "entries are padding. Pad the result to the batch's width, or pass "
                        "per_token=True if it has that in the loader's own batches, or pass "
                        "per_token=False and return a mask or lengths beside it."
                    )

    def time_axes(self, widths: Widths, run: Callable[[], Any]) -> list[TimeAxes]:
        """Returns each result's. If an equal size could be chance, it calls `run`.

        Args:
            widths: Those at which `run` gives a result, which differ from the last batch's.
        """
        all_widths = np.array([own for own, _ in self._seen])
        matches = (equal for own in self._matches for equal in own.values())
        if any(len(equal) > 1 or not np.ptp(all_widths[:, equal]) for equal in matches):
            known = all_widths[-1]
            try:
                leaves = jax.tree.leaves(run())
            except Exception as error:
                raise ValueError(
                    f"A result is as wide as the batch, {known.squeeze()}, which may be chance. To "
                    f"find out, predict tried a batch of width {np.squeeze(widths)}, but that "
                    f"raised {type(error).__name__}. {_REMEDY}"
                ) from error
            self.add(widths, leaves)
        return [{axis: equal[0] for axis, equal in own.items()} for own in self._matches]


def other_widths(known: Widths, multiple: int) -> Widths:
    """Returns narrower ones, since a model may have a limit, but none near 1, which broadcasts.

    Each length axis moves by its own step, so that equal widths come apart.
    """
    steps = (multiple * number for number in range(1, len(known) + 1))
    return tuple(w - s if w - s > 2 else w + s for w, s in zip(known, steps, strict=True))


def stated_time_axes(
    per_token: Any, result: Any, allowed: Mapping[Any, Sequence[int]], widths: Widths
) -> list[TimeAxes]:
    """Checks `per_token` against one batch's result, and returns what it says of each leaf.

    Args:
        allowed: The length axes that each value but `False` may stand for.
    """
    try:
        stated = jax.tree.leaves(jax.tree.broadcast(per_token, result))
    except ValueError as error:
        raise ValueError(
            f"per_token is {per_token!r}, but fn returns {jax.tree.structure(result)}. Give one "
            "value for all the results, or one for each."
        ) from error
    found: list[TimeAxes] = []
    for own, leaf in zip(stated, jax.tree.leaves(result), strict=True):
        if own is False:
            found.append({})
            continue
        if not isinstance(own, bool | str) or own not in allowed:
            raise ValueError(
                f"per_token holds {own!r}, but this loader takes "
                f"{arguments.listed([False, *allowed])}."
            )
        if not (equal := [axis for axis in allowed[own] if leaf.shape[1:2] == (widths[axis],)]):
            sizes = " or ".join(f"{widths[axis]:,}" for axis in allowed[own])
            raise ValueError(
                f"per_token is {own!r} for a result of shape {leaf.shape}, whose second axis is "
                f"not the batch's width, {sizes}. Put the tokens there, or pass False for it."
            )
        found.append({1: equal[0]})
    return found
