"""Lets a saved state lie in one pytree with a model's arrays.

Orbax's `StandardSave` refuses text, and restores into a template that must have the saved tree's
structure. A state holds text, and its keys vary with the run. So as a pytree it is a single array
of a fixed size, which holds its JSON.
"""

import collections
import contextlib
import json
from collections.abc import Iterable, Mapping
from typing import Any, Self

import jax
import numpy as np

_KEY = "json"
_PAGE = 4096  # the text is padded, so that a later step's state has the same shape


@jax.tree_util.register_pytree_with_keys_class
class StateDict(dict[str, Any]):
    """A dict for JSON, which JAX and Orbax see as one array of bytes.

    >>> [leaf.shape for leaf in jax.tree.leaves(StateDict(order="shuffle"))]
    [(4096,)]
    >>> jax.device_get(StateDict(order="shuffle"))
    {'order': 'shuffle'}
    """

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], None]:
        if self.keys() == {_KEY}:
            leaf = self[_KEY]
        else:
            text = json.dumps(self).encode()
            leaf = np.frombuffer(text + b" " * (-len(text) % _PAGE), np.uint8)
        return [(jax.tree_util.DictKey(_KEY), leaf)], None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: Iterable[Any]) -> Self:
        (leaf,) = leaves  # which may be anything, such as a ShapeDtypeStruct
        packed = {_KEY: leaf}
        return cls(unpacked(packed) if isinstance(leaf, np.ndarray) else packed)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as a type that `load_pickle` and `torch.load` allow."""
        return collections.OrderedDict, (), None, None, iter(self.items())


def unpacked(state: Any) -> Any:
    """Turns a `StateDict`'s array back into the state. Anything else is returned as it is."""
    if isinstance(state, Mapping) and state.keys() == {_KEY}:
        with contextlib.suppress(TypeError, ValueError):
            return dict(json.loads(np.asarray(state[_KEY]).tobytes()))
    return state
