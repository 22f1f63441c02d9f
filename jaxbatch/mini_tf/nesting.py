"""Fetches that nest. Unlike a pytree's, a dict's keys keep their order and need not sort."""

from collections.abc import Callable, Mapping
from typing import Any


def leaves(nest: Any) -> list[Any]:
    """Lists what lies inside lists, tuples and dicts."""
    found: list[Any] = []
    map_leaves(found.append, nest)
    return found


def map_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    """Returns the same nesting, with `function` applied to each leaf."""
    if isinstance(nest, list | tuple):
        items = [map_leaves(function, item) for item in nest]
        return getattr(nest, "_make", type(nest))(items)
    if isinstance(nest, Mapping):
        return {key: map_leaves(function, item) for key, item in nest.items()}
    return function(nest)
