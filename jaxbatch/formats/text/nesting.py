"""Nests a table's fields again, since it has a list of messages as a field for each member."""

import itertools
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxbatch.errors import DataError

Steps = tuple[Any, ...]  # each a key, `list` for the items of a list, or `dict` for JSON text


def values_of(field: str, columns: Mapping[str, Any], steps: Mapping[str, Steps]) -> list[Any]:
    """Returns each row's value of a field, or of the struct whose members are among `columns`.

    Args:
        steps: The way from a row to each column's values, if they come from a table.

    >>> values_of("a", {"a/x": [[1, 2]], "a/y": [[3, None]]}, {})
    [[{'x': 1, 'y': 3}, {'x': 2}]]
    """
    if field in columns and dict not in steps.get(field, ()):
        return list(columns[field])
    rows: list[Any] = [None] * len(next(iter(columns.values())))
    for name, values in columns.items():
        if f"{name}/".startswith(f"{field}/"):
            way = _way(field, name, steps.get(name))
            rows = [_with(row, way, own) for row, own in zip(rows, values, strict=True)]
    return rows


def _way(field: str, name: str, steps: Steps | None) -> Steps:
    """Returns the steps from the field on. A struct of lists counts as a list of structs."""
    if steps is None:
        if "/" in (key := name.removeprefix(f"{field}/")):
            raise DataError(f"nothing shows how {name!r} is nested. Give a list of dicts.")
        return list, key
    way, path = [*steps], ""
    while path != f"{field}/" and way:
        path += f"{way.pop(0)}/"
    if list in way:
        way.insert(0, way.pop(way.index(list)))
    return tuple(way)


def _with(whole: Any, way: Steps, value: Any) -> Any:
    """Adds one member's values. It leaves out nulls, which stand for keys that only others have."""
    if value is None or not way:
        return whole if value is None else value
    step, rest = way[0], way[1:]
    if step is dict:
        return json.loads(value) if isinstance(value, str) else value
    if step is list:
        if not isinstance(
            items := value.tolist() if isinstance(value, np.ndarray) else value, list
        ):
            raise DataError(f"it holds {value!r:.80} in place of a list.")
        return [_with(old, rest, own) for old, own in itertools.zip_longest(whole or (), items)]
    found = _with((whole or {}).get(step), rest, value)
    return whole if found is None else (whole or {}) | {step: found}
