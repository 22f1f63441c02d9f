"""Checks of a user's arguments, with errors that name the argument and what it should be."""

import numbers
import operator
import reprlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

BOX_FORMATS = ("xywh", "xyxy", "yxyx")


def integer(name: str, value: Any, low: int, high: int | None = None) -> int:
    """Returns `value` as an `int` from `low` to `high`, both included."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        raise TypeError(f"{name} must be an integer, but it is {reprlib.repr(value)}.")
    if number < low or (high is not None and number > high):
        allowed = f"at least {low:,}" if high is None else f"from {low:,} to {high:,}"
        raise ValueError(f"{name} must be {allowed}, but it is {number:,}.")
    return number


def number(name: str, value: Any, low: float, high: float) -> float:
    """Returns `value` as a `float` from `low` to `high`, both included."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, but it is {reprlib.repr(value)}.")
    if not low <= float(value) <= high:
        raise ValueError(f"{name} must be from {low:g} to {high:g}, but it is {value}.")
    return float(value)


def choice(name: str, value: Any, options: Collection[str]) -> str:
    """Returns `value` if it is one of `options`."""
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"Unknown {name} {reprlib.repr(value)}. Use one of {listed(options)}.")
    return value


def distinct(name: str, values: Iterable[Any]) -> list[Any]:
    """Returns `values` as a list with at least one item and none twice."""
    is_no_list = isinstance(values, str | bytes | set | frozenset | Mapping)
    if is_no_list or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list, but it is {reprlib.repr(values)}.")
    items = list(values)
    if not items or len(set(items)) < len(items):
        raise ValueError(f"{name} must name one or more, each once, but it is [{listed(items)}].")
    return items


def names(name: str, given: Any) -> list[str]:
    """Returns one name or a list of them, which may be empty, as a list."""
    if isinstance(given, list | tuple) and not given:
        return []
    return distinct(name, [given] if isinstance(given, str) else given)


def holds_boxes(shape: tuple[Any, ...]) -> bool:
    """Whether a row's shape ends in 4, or is a flat list of fours."""
    return shape[-1:] == (4,) or (len(shape) == 1 and (shape[0] or 0) % 4 == 0)


def listed(items: Iterable[Any], most: int = 12) -> str:
    """Spells out the first few items, for a message.

    >>> listed("abcd", most=2)
    "'a', 'b' and 2 more"
    """
    items = list(items)
    rest = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(map(repr, items[:most])) + rest
