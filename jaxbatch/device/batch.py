"""The value that a loader yields."""

import dataclasses
import functools
from collections.abc import ItemsView, KeysView, ValuesView
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int32, Key, Shaped, UInt32

from jaxbatch import arguments
from jaxbatch.ops.padding import length_mask
from jaxbatch.ops.time_sharding import MeshAxes, split
from jaxbatch.permutation import MAX_SIZE
from jaxbatch.read.bookkeeping import KEY, ROWS, STEP, Bookkeeping
from jaxbatch.read.schema import ways_to_device


class Remark(str):
    """Text for an error. All remarks compare equal, so that one never causes a compilation."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Remark)

    def __hash__(self) -> int:
        return 0


class Padding(NamedTuple):
    """How a variable-length batch is laid out. This is known while the batch is traced.

    Attributes:
        widths: What each variable-length field was padded to.
        axes: A row's time axis, or `None`, for each field that has kept its shape since loading.
        left: Whether the padding comes before the data.
        unaligned: If each field has its own length and mask, says where their lengths differ.
        groups: The fields that are aligned with one another, if not all are.
        unzeroed: The fields whose padding is yet to be zeroed.
    """

    widths: tuple[tuple[str, int], ...]
    axes: tuple[tuple[str, int | None], ...]
    packed: bool = False
    left: bool = False
    unaligned: Remark | None = None
    groups: tuple[tuple[str, ...], ...] = ()
    unzeroed: tuple[str, ...] = ()

    def length_field(self, name: str) -> str:
        """Returns the field that holds a variable-length field's lengths."""
        return "length" if self.unaligned is None else f"{name}_length"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Batch:
    """A pytree of arrays that all have the batch as their first axis.

    With a loader's `microbatches`, they all have one more axis in front, for `lax.scan`.

    >>> batch = jb.Loader({"x": [5, 6, 7]}, 2, order="sequential")[1]
    >>> batch["x"].tolist(), batch.valid.tolist(), batch.index.tolist()
    ([7, 0], [True, False], [2, -1])
    """

    fields: dict[str, Any]
    bookkeeping: Any  # each slot's step, key and rows, as the columns of one `int32` array
    replaced: dict[str, Any] | None = None  # the members, such as `valid`, that `replace` has set
    padding: Padding | None = dataclasses.field(default=None, metadata={"static": True})
    # Each fixed-size field whose rows may end in padding, with the field of its real lengths.
    counted: tuple[tuple[str, str], ...] = dataclasses.field(default=(), metadata={"static": True})
    # The mesh axes that split time, so that masks and a model's inputs can be split alike.
    split_over: MeshAxes = dataclasses.field(default=(), metadata={"static": True})

    def __getitem__(self, name: str) -> Shaped[Array, "batch ..."]:
        if name not in self.fields:
            raise KeyError(
                f"The batch has no field {name!r}, only {arguments.listed(self.fields)}. If "
                "loader.source[0] has it, it is one of the host fields: text, bytes, dates or a "
                f"table's integers that need 64 bits. {ways_to_device(name)} Or get it with "
                "loader.source.read(rows[rows >= 0]), where rows is loader.rows(step)."
            )
        return self.fields[name]

    def __contains__(self, name: object) -> bool:
        return name in self.fields

    def __iter__(self) -> NoReturn:
        taken = ", ".join(f"batch[{name!r}]" for name in list(self.fields)[:3])
        raise TypeError(
            "A Batch cannot be unpacked or looped over. Write `for batch in loader:` and take its "
            f"fields by name, as in {taken}. batch.keys() and batch.items() give them all."
        )

    def keys(self) -> KeysView[str]:
        """The names of the fields."""
        return self.fields.keys()

    def values(self) -> ValuesView[Shaped[Array, "batch ..."]]:
        """The fields."""
        return self.fields.values()

    def items(self) -> ItemsView[str, Shaped[Array, "batch ..."]]:
        """The fields with their names."""
        return self.fields.items()

    def replace(self, /, **fields: Any) -> "Batch":
        """Returns a batch of the same rows, with these fields added or replaced.

        `valid`, `mask`, `index` and `rngs` replace those members, unless a field has that name.
        A row that is made invalid also loses its index and its mask. A variable-length field
        keeps its mask, unless another loaded one of its shape replaces it, which brings its own.
        """
        members = {"valid", "index", "rngs", *["mask"] * (self.padding is not None)}
        given = {name: fields.pop(name) for name in members & fields.keys() - self.keys()}
        for name, value in given.items():
            old, given[name] = getattr(self, name), jnp.asarray(value)
            if given[name].shape != old.shape or (given[name].dtype == bool) != (old.dtype == bool):
                raise ValueError(
                    f"batch.{name} is {_describe(old)}, so it cannot be replaced by "
                    f"{_describe(given[name])}. To add a field, give it another name."
                )
        shapes = {n: (np.shape(self[n]), np.shape(fields[n])) for n in fields if n in self}
        padding = self.padding
        if padding is not None:
            axes = {n: axis for n, axis in padding.axes if axis is not None and n in self}
            loaded = {id(self[name]): name for name in axes}
            for name in axes.keys() & shapes.keys() if padding.unaligned is not None else ():
                origin = loaded.get(id(fields[name]), name)
                fits = origin != name and axes[origin] == axes[name] and len(set(shapes[name])) == 1
                if fits and fields[name] is not self[name]:
                    lengths = self[padding.length_field(origin)]
                    fields.setdefault(padding.length_field(name), lengths)
            # A field of another shape may have its time on another axis.
            same = {name for name in self.keys() if len(set(shapes.get(name, ()))) < 2}
            padding = padding._replace(axes=tuple(pair for pair in padding.axes if pair[0] in same))
        lead = self.bookkeeping.ndim
        counted = (c for c in self.counted if len({s[:lead] for s in shapes.get(c[0], ())}) < 2)
        replaced = (self.replaced or {}) | given or None
        fields = self.fields | fields
        return Batch(fields, self.bookkeeping, replaced, padding, tuple(counted), self.split_over)

    @property
    def index(self) -> Int32[Array, "batch ..."]:
        """Each row's number in the source, or -1. A packed row has one for each of its segments."""
        if (index := self._replaced("index")) is None:
            index = _index(self._columns(), bool(self.padding and self.padding.packed))
        return self._where_valid(index, -1)

    @property
    def valid(self) -> Bool[Array, " batch"]:
        """False on filler and on rows that could not be read, which hold only padding."""
        valid = self._replaced("valid")
        return _valid(self._columns()) if valid is None else valid

    @property
    def rngs(self) -> Key[Array, " batch"]:
        """A key for each row, from the seed, the epoch and the example alone."""
        rngs = self._replaced("rngs")
        return _rngs(self._columns()) if rngs is None else rngs

    @property
    def step(self) -> Int32[Array, "..."]:
        """The batch's step, as an array, so that using it compiles nothing. -1 from 2**31 on.

        A stack of microbatches has one for each.
        """
        return _step(self._columns())

    @property
    def mask(self) -> Bool[Array, "batch time"]:
        """False on padding, and so on all of a row that is not valid."""
        if self.padding is None:
            raise AttributeError(
                "Only a variable-length source gives batch.mask. For whole rows, use batch.valid."
            )
        if self.padding.unaligned is not None:
            raise ValueError(f"The fields have no one mask. {self.padding.unaligned}")
        return self.mask_of(self.padding.widths[0][0])

    def mask_of(self, name: str) -> Bool[Array, "batch time"]:
        """False on the padding of one variable-length field, for fields that differ in length.

        >>> pairs = jb.Sequences({"source": [[4, 5, 6], [7]], "target": [[8], [9, 9]]})
        >>> jb.Loader(pairs, 2, order="sequential")[0].mask_of("target").tolist()
        [[True, False], [True, True]]
        """
        widths = dict(self.padding.widths if self.padding else ())
        if self.padding is None or name not in widths:
            raise ValueError(
                f"{name!r} is not among the variable-length fields, which are "
                f"[{arguments.listed(widths)}]. For whole rows, use batch.valid."
            )
        if (mask := self._replaced("mask")) is None:
            lengths = self[self.padding.length_field(name)]
            mask = _mask(lengths, widths[name], self.padding.packed, self.padding.left)
        return split(self._where_valid(mask, False), -1, self.split_over)

    def mask_for(self, name: str) -> Bool[Array, "batch ..."]:
        """Marks a field's real entries, with the field's rank so that it broadcasts against it.

        >>> source = jb.Sequences([np.ones((3, 5, 2)), np.ones((3, 8, 2))], axis=1)
        >>> jb.Loader(source, 2)[0].mask_for("features").shape
        (2, 1, 8, 1)
        """
        field, lead = self[name], self.bookkeeping.ndim - 1
        axes = dict(self.padding.axes) if self.padding else {name: None}
        if name not in axes and field.ndim > lead:
            raise ValueError(
                f"Field {name!r} was added or reshaped after loading, so its time axis is not "
                "known. Use batch.mask, with axes of size 1 to match the field's."
            )
        if (axis := axes.get(name)) is not None:
            others = [a for a in range(lead, field.ndim) if a != lead + axis]
            return jnp.expand_dims(self.mask_of(name), others)
        if (counts := dict(self.counted).get(name)) is not None:
            mask = self._where_valid(length_mask(self[counts], field.shape[lead]), False)
            mask = split(mask, -1, self.split_over)
        else:
            mask = self.index >= 0 if name in axes else self.valid
        return jnp.expand_dims(mask, range(mask.ndim, field.ndim))

    def _replaced(self, member: str) -> Any:
        return self.replaced.get(member) if self.replaced else None

    def _where_valid(self, values: Array, otherwise: int) -> Array:
        if (valid := self._replaced("valid")) is None:
            return values
        return jnp.where(jnp.expand_dims(valid, range(valid.ndim, values.ndim)), values, otherwise)

    def _columns(self) -> Any:
        if self.bookkeeping.dtype != np.int32:
            raise TypeError(
                f"The batch's row numbers and keys were cast to {self.bookkeeping.dtype}, as by a "
                "jax.tree.map over all its leaves. Cast fields with batch.replace(...) instead."
            )
        return self.bookkeeping

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={_describe(value)}" for name, value in self.items())
        return f"Batch({fields})"


def pack_bookkeeping(
    rows: Int32[Array, " n"], keys: UInt32[Array, "n 2"], step: Array
) -> Bookkeeping:
    """Does on the device what `pack` in `read/bookkeeping.py` does, for one step."""
    steps = jnp.broadcast_to(jnp.where(step <= MAX_SIZE, step, -1).astype(jnp.int32), rows.shape)
    words = jax.lax.bitcast_convert_type(keys, jnp.int32)
    return jnp.concatenate([steps[:, None], words, rows[:, None]], axis=1)


# These read the bookkeeping. They are jitted so that outside `jit` each is one call to the device.
@functools.partial(jax.jit, static_argnums=1)
def _index(columns: Bookkeeping, packed: bool) -> Int32[Array, "..."]:
    """Returns each slot's row or, if they are `packed`, its rows."""
    return columns[..., ROWS] if packed else columns[..., ROWS.start]


@jax.jit
def _valid(columns: Bookkeeping) -> Bool[Array, "*batch"]:
    """Says which slots hold a row."""
    return (columns[..., ROWS] >= 0).any(axis=-1)


@jax.jit
def _rngs(columns: Bookkeeping) -> Key[Array, "*batch"]:
    """Returns each slot's key."""
    words = jax.lax.bitcast_convert_type(columns[..., KEY], jnp.uint32)
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def _step(columns: Bookkeeping) -> Int32[Array, "..."]:
    """Returns the step, which every slot holds. One process can ask for it without the others."""
    if (
        isinstance(columns, jax.core.Tracer | np.ndarray)
        or columns.is_fully_addressable
        or columns.ndim < 2
        or columns.addressable_data(0).shape[:-2] != columns.shape[:-2]
    ):
        return _step_of_slots(columns)
    own = jax.device_get(columns.addressable_data(0))[..., 0, STEP]
    everywhere = jax.NamedSharding(columns.sharding.mesh, jax.P())
    with jax.transfer_guard_host_to_device("allow"):
        return jax.make_array_from_callback(own.shape, everywhere, lambda _: own)


@jax.jit
def _step_of_slots(columns: Bookkeeping) -> Int32[Array, "..."]:
    steps = columns[..., STEP]
    return steps.max(axis=-1) if steps.ndim else steps  # under `vmap` there is only one slot


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _mask(lengths: Array, width: int, packed: bool, left: bool) -> Array:
    lengths = lengths.sum(-1) if packed else lengths
    return ~length_mask(width - lengths, width) if left else length_mask(lengths, width)


def _describe(value: Any) -> str:
    return f"{value.dtype}{list(np.shape(value))}" if hasattr(value, "dtype") else repr(value)
