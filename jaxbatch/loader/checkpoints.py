"""Lets Orbax save a loader beside a model, with no import of Orbax.

Its v1 API calls `Loader.save` and `Loader.load`, which keep the state as a JSON file. Its older
`StandardSave` takes one pytree, refuses text, and restores into a template that must have the saved
tree's structure. A state holds text, and its keys vary with the run. So as a pytree it is a single
array of a fixed size, which holds its JSON.
"""

import collections
import contextlib
import json
from collections.abc import Iterable, Mapping
from typing import Any, Self

import jax
import numpy as np

from jaxbatch.errors import DataError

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


async def write_state(text: str, directory: Any) -> None:
    """Writes a state's JSON into a checkpoint's folder, once Orbax has made that."""
    folder = await directory.await_creation()
    # All have the same state, but with primary_host=None each may have a disk of its own.
    process = jax.process_index()
    try:
        (folder / (f"state.{process}.json" if process else "state.json")).write_text(text)
    except FileNotFoundError:  # On a shared disk, process 0 may have committed the folder.
        if not process:
            raise


def read_state(directory: Any) -> Any:
    """Returns the state that any process wrote into a checkpoint's folder."""
    try:
        if not (file := directory / "state.json").exists():
            file = next(iter(directory.glob("state.*.json")), file)
        return json.loads(file.read_text())
    except (OSError, ValueError) as error:
        raise DataError(f"{directory} holds no loader's state: {error}.") from error
