"""Which steps of a series each row of `Windows` takes, for each of its fields."""

import reprlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxbatch import arguments
from jaxbatch.offsets import Numbers
from jaxbatch.permutation import MAX_SIZE

Steps = range | tuple[int, ...]  # offsets from a row's own step, as a range if they are consecutive


class WindowSteps:
    """The arguments `length`, `stride` and `pad` of `Windows`.

    Attributes:
        named: Each field's offsets, or `None` if all fields have those of a plain length.
        lowest, highest: The least and the greatest offset.
        span: The steps that a series needs for an unpadded row. They include the row's own.
        first: The step of a series' first row.
    """

    def __init__(self, length: Any, stride: Any, pad: Any) -> None:
        if not isinstance(pad, bool | np.bool_):
            raise TypeError(f"pad must be True or False, but it is {reprlib.repr(pad)}.")
        self.named: dict[str, Steps] | None = None
        if isinstance(length, Mapping):
            arguments.distinct("length", [*length])
            self.named = {name: _checked(name, own) for name, own in length.items()}
            self._kinds = [*dict.fromkeys(self.named.values())]
        else:
            self._kinds = [range(arguments.integer("length", length, 1, MAX_SIZE))]
        self.stride, self.pad = arguments.integer("stride", stride, 1, MAX_SIZE), bool(pad)
        ends = [(own[0], own[-1]) if isinstance(own, range) else own for own in self._kinds]
        self.lowest, self.highest = min(map(min, ends)), max(map(max, ends))
        self.span = max(self.highest, 0) - min(self.lowest, 0) + 1
        self.first = 0 if pad else max(-self.lowest, 0)

    def of(self, field: str) -> Steps:
        """Returns a field's offsets."""
        return self._kinds[0] if self.named is None else self.named[field]

    def grouped(self, fields: Iterable[str]) -> dict[Steps, list[str]]:
        """Groups the fields that have the same offsets, and so can be read together."""
        groups: dict[Steps, list[str]] = {}
        for field in fields:
            groups.setdefault(self.of(field), []).append(field)
        return groups

    def counts(self, sizes: Numbers) -> Numbers:
        """Returns how many rows each series of these sizes has."""
        return np.maximum((sizes - (1 if self.pad else self.span)) // self.stride + 1, 0)

    def step_of(self, window: Any) -> Any:
        """Returns the own step of a series' row with this number, or of each of an array."""
        return self.first + window * self.stride

    def first_reader(self, step: int, count: int) -> int | None:
        """Returns the first of a series' `count` rows in which every field has this step."""
        shared: Collection[int] = self._kinds[0]
        if len(self._kinds) > 1:
            shared = sorted(set(shared).intersection(*self._kinds[1:]))
        windows, rest = np.divmod(step - self.first - as_numbers(shared), self.stride)
        windows = windows[(rest == 0) & (windows >= 0) & (windows < count)]
        return int(windows.min()) if windows.size else None

    def identity(self) -> list[object]:
        """Returns what stands for these steps in a fingerprint."""
        named = self.named and [[name, list(own)] for name, own in sorted(self.named.items())]
        return [named or self.span, self.stride, *["pad"] * self.pad]


def as_numbers(steps: Collection[int]) -> Numbers:
    """Returns offsets as an array."""
    if isinstance(steps, range):
        return np.arange(steps.start, steps.stop, dtype=np.int64)
    return np.array(steps, np.int64)


def _checked(field: Any, given: Any) -> Steps:
    if not isinstance(field, str):
        raise TypeError(f"A field's name must be a str, but one in length is {field!r}.")
    if isinstance(given, int | np.integer) and not isinstance(given, bool):
        raise TypeError(
            f"The offsets of {field!r} are just {given}, which could mean one step or that many. "
            f"Write [{given}] or range({given})."
        )
    is_list = isinstance(given, Sequence) or getattr(given, "ndim", None) == 1
    if not is_list or isinstance(given, str | bytes):
        raise TypeError(
            f"The offsets of {field!r} must be a list or a range, not {reprlib.repr(given)}."
        )
    if not len(given):
        raise ValueError(f"{field!r} has no offsets. Give it some, or leave it out.")
    name = f"An offset of {field!r}"
    steps = tuple(arguments.integer(name, step, -MAX_SIZE, MAX_SIZE) for step in given)
    consecutive = range(steps[0], steps[0] + len(steps))
    return consecutive if steps == tuple(consecutive) else steps
