"""The value that a loader yields."""

import dataclasses
from collections.abc import ItemsView, Iterator, KeysView, ValuesView
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int32, Key, Shaped

from jaxbatch import arguments


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Batch:
    """A pytree of arrays that all have the batch as their first axis.

    >>> batch = jb.Loader({"x": [5, 6, 7]}, 2, order="sequential")[1]
    >>> batch["x"].tolist(), batch.valid.tolist(), batch.index.tolist()
    ([7, 0], [True, False], [2, -1])
    """

    _fields: dict[str, Any]
    # Each row's number and the two words of its key. They share a leaf because every leaf adds
    # to the cost of a transfer and of a call.
    _tags: Any

    def __getitem__(self, name: str) -> Shaped[Array, "batch ..."]:
        if name not in self._fields:
            raise KeyError(f"The batch has no field {name!r}, only {arguments.listed(self)}.")
        return self._fields[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def keys(self) -> KeysView[str]:
        """The names of the fields."""
        return self._fields.keys()

    def values(self) -> ValuesView[Shaped[Array, "batch ..."]]:
        """The fields."""
        return self._fields.values()

    def items(self) -> ItemsView[str, Shaped[Array, "batch ..."]]:
        """The fields with their names."""
        return self._fields.items()

    def replace(self, /, **fields: Any) -> "Batch":
        """Returns a batch of the same rows, with these fields added or replaced."""
        return Batch({**self._fields, **fields}, self._tags)

    @property
    def index(self) -> Int32[Array, " batch"]:
        """Each row's number in the source, and -1 where the row is not valid."""
        return _index(self._intact_tags())

    @property
    def valid(self) -> Bool[Array, " batch"]:
        """False on filler and on rows that could not be read, whose fields are zero."""
        return _valid(self._intact_tags())

    @property
    def rngs(self) -> Key[Array, " batch"]:
        """A key for each row, from the seed, the epoch and the example alone."""
        return _rngs(self._intact_tags())

    def _intact_tags(self) -> Int32[Array, "batch 3"]:
        if self._tags.dtype != np.int32:
            raise TypeError(
                f"The batch's row numbers and keys were cast to {self._tags.dtype}, as by a "
                "jax.tree.map over all its leaves. Cast fields with batch.replace(...) instead."
            )
        return self._tags

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={_describe(value)}" for name, value in self.items())
        return f"Batch({fields})"


# Jitted, so that outside `jit` each of these is one call to the device.
@jax.jit
def _index(tags: Int32[Array, "*batch 3"]) -> Array:
    return tags[..., 0]


@jax.jit
def _valid(tags: Int32[Array, "*batch 3"]) -> Array:
    return tags[..., 0] >= 0


@jax.jit
def _rngs(tags: Int32[Array, "*batch 3"]) -> Array:
    words = jax.lax.bitcast_convert_type(tags[..., 1:], jnp.uint32)
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def _describe(value: Any) -> str:
    return f"{value.dtype}{list(np.shape(value))}" if hasattr(value, "dtype") else repr(value)
