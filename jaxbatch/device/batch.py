"""The value that a loader yields."""

import dataclasses
import functools
from collections.abc import ItemsView, Iterator, KeysView, ValuesView
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int32, Key, Shaped

from jaxbatch import arguments
from jaxbatch.ops.padding import length_mask


class Timing(NamedTuple):
    """What a variable-length batch knows while it is traced."""

    width: int
    packed: bool
    axes: tuple[tuple[str, int | None], ...]  # a row's time axis, or None, for fields it knows
    windowed: tuple[str, ...] = ()  # the fields whose padding is yet to be zeroed


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Batch:
    """A pytree of arrays that all have the batch as their first axis.

    >>> batch = jb.Loader({"x": [5, 6, 7]}, 2, order="sequential")[1]
    >>> batch["x"].tolist(), batch.valid.tolist(), batch.index.tolist()
    ([7, 0], [True, False], [2, -1])
    """

    _fields: dict[str, Any]
    # Each row's number (several if packed) and the two words of its key. They share a leaf because
    # every leaf adds to the cost of a transfer and of a call.
    _tags: Any
    _timing: Timing | None = dataclasses.field(default=None, metadata={"static": True})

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
        timing = self._timing
        if timing is not None:  # a field of another shape may have its time on another axis
            same = {n for n in self if n not in fields or np.shape(fields[n]) == self[n].shape}
            timing = timing._replace(axes=tuple(pair for pair in timing.axes if pair[0] in same))
        return Batch({**self._fields, **fields}, self._tags, timing)

    @property
    def index(self) -> Int32[Array, "batch ..."]:
        """Each row's number in the source, or -1. A packed row has one for each of its segments."""
        return _index(self._intact_tags(), bool(self._timing and self._timing.packed))

    @property
    def valid(self) -> Bool[Array, " batch"]:
        """False on filler and on rows that could not be read, which hold only padding."""
        return _valid(self._intact_tags())

    @property
    def mask(self) -> Bool[Array, "batch time"]:
        """False on padding, and so on all of a row that is not valid."""
        if self._timing is None:
            raise AttributeError(
                "Only a variable-length source gives batch.mask. For whole rows, use batch.valid."
            )
        lengths = self["length"]
        return length_mask(lengths.sum(-1) if self._timing.packed else lengths, self._timing.width)

    def mask_for(self, name: str) -> Bool[Array, "batch ..."]:
        """Marks a field's real entries, with the field's rank so that it broadcasts against it.

        >>> source = jb.Sequences([np.ones((3, 5, 2)), np.ones((3, 8, 2))], axis=1)
        >>> jb.Loader(source, 2)[0].mask_for("features").shape
        (2, 1, 8, 1)
        """
        field, lead = self[name], self._tags.ndim - 1
        axes = dict(self._timing.axes) if self._timing else {name: None}
        if name not in axes and field.ndim > lead:
            raise ValueError(
                f"Field {name!r} was added or reshaped after loading, so its time axis is not "
                "known. Use batch.mask, with axes of size 1 to match the field's."
            )
        if (axis := axes.get(name)) is not None:
            others = [a for a in range(lead, field.ndim) if a != lead + axis]
            return jnp.expand_dims(self.mask, others)
        mask = self.index >= 0 if name in axes else self.valid
        return jnp.expand_dims(mask, range(mask.ndim, field.ndim))

    @property
    def rngs(self) -> Key[Array, " batch"]:
        """A key for each row, from the seed, the epoch and the example alone."""
        return _rngs(self._intact_tags())

    def _intact_tags(self) -> Int32[Array, "batch tags"]:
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
@functools.partial(jax.jit, static_argnums=1)
def _index(tags: Int32[Array, "*batch tags"], packed: bool) -> Array:
    return tags[..., :-2] if packed else tags[..., 0]


@jax.jit
def _valid(tags: Int32[Array, "*batch tags"]) -> Array:
    return (tags[..., :-2] >= 0).any(axis=-1)


@jax.jit
def _rngs(tags: Int32[Array, "*batch tags"]) -> Array:
    words = jax.lax.bitcast_convert_type(tags[..., -2:], jnp.uint32)
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def _describe(value: Any) -> str:
    return f"{value.dtype}{list(np.shape(value))}" if hasattr(value, "dtype") else repr(value)
