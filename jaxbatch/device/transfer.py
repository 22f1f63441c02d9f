"""The one jitted call that moves a batch to the device, expands it and transforms it."""

import contextlib
import copy
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from jaxbatch.device.batch import Batch, Padding, Remark
from jaxbatch.device.compiling import cached
from jaxbatch.device.layout import Layout
from jaxbatch.device.placement import Placement, device_dtype, is_tracing
from jaxbatch.ops.segments import ids_and_positions
from jaxbatch.plan.shapes import BatchShape, Shapes, Widths
from jaxbatch.read.collation import Collator
from jaxbatch.read.reader import HostBatch
from jaxbatch.read.schema import Schema
from jaxbatch.sources.core.description import Description

Transform = Callable[[Batch], Any] | None
Pending = Callable[[], Any]  # returns what the loader yields for a batch that has been started

_BATCHES_AHEAD = 2
_LARGE_BYTES = 2**20
_EARLY_COPY_BYTES = _LARGE_BYTES  # Less takes no longer to copy than `device_put` spends in Python.
_RESULTS_IN_A_BLOCK = 32
_MIN_MMAP_THRESHOLD = 2**17  # where glibc's begins
_MAX_MMAP_THRESHOLD = 2**25 - 2**17  # glibc's limit, less room for a header and a page

# JAX's options that change what a transform traces to, and those with which a user debugs it.
_SETTINGS = operator.attrgetter(
    *("jax_enable_x64", "jax_default_matmul_precision"),
    *("jax_threefry_partitionable", "jax_default_prng_impl"),
)
_DEBUGGING = operator.attrgetter("jax_disable_jit", "jax_debug_nans", "jax_debug_infs")


class _Context(NamedTuple):
    """All that a compiled call depends on, besides the loader's arguments."""

    shape: BatchShape
    bookkeeping_shape: tuple[int, ...]
    mesh: jax.sharding.AbstractMesh
    debugging: bool
    settings: Hashable


class _Call(NamedTuple):
    """A function from a batch's arrays to what the loader yields, and when it should run."""

    run: Callable[..., Any]
    is_early: bool = False


class Transfer:
    """Turns a `HostBatch` into what the loader yields.

    `start` begins to copy a batch to the devices, and the jitted call runs when the batch is due.
    A small batch for one device is copied by that call. A single CPU device needs no copy, so there
    `start` dispatches the call itself.

    Attributes:
        counted: The value of `Batch.counted`.
        finish: The work on the device: it completes a batch's padding and runs the transform.
    """

    def __init__(
        self,
        source: Description,
        schema: Schema,
        shapes: Shapes,
        collator: Collator,
        placement: Placement,
        transform: Transform,
    ) -> None:
        self._placement, self._layout = placement, placement.layout
        self._is_plain = transform is None and not self._layout.split_over
        self._names = sorted({*schema.shapes, *collator.added})
        self._wide = {
            n: d for n, d in schema.dtypes.items() if d.itemsize >= 8 and d != np.complex64
        }
        self._calls: dict[_Context, _Call] = {}
        self._axes, self._by_field = shapes.axes, shapes.by_field
        self._padding = Padding(
            widths=(),
            axes=tuple((name, schema.time_axes.get(name)) for name in self._names),
            packed=shapes.packed,
            left=shapes.options.padding_side == "left",
            unaligned=Remark(_mismatch(source, schema, shapes)) if shapes.by_field else None,
            groups=shapes.axes if shapes.by_field and shapes.lengths else (),
            unzeroed=collator.unzeroed,
        )
        self.counted = tuple(c for c in source.counted_by.items() if set(c) <= schema.shapes.keys())
        self.finish = functools.partial(self._layout.apply, functools.partial(_finish, transform))

    @property
    def batches_ahead(self) -> int:
        """The most batches to start before they are due."""
        # Which reads are ready differs by process. If that changes the order of transfers and
        # collectives, JAX's CPU backend can hang. The collectives themselves keep their order on
        # any backend, since `start` only copies to this process's devices.
        return 0 if self._placement.spans_cpus else _BATCHES_AHEAD

    def start(self, host: HostBatch) -> Pending:
        """Does what can be done before a batch is due. An error is raised only once it is due."""
        try:
            return functools.partial(self._eagerly, self._eagerly(self._start, host))
        except Exception as error:
            return functools.partial(_raise, error)

    def spec(self, filler: HostBatch) -> Any:
        """Describes the result for a batch of this shape, and leaves the call compiled for it."""

        def describe(leaf: jax.Array) -> jax.ShapeDtypeStruct:
            sharding = leaf.sharding if leaf.committed else None
            weak = jax.typeof(leaf).weak_type
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding, weak_type=weak)

        return jax.tree.map(describe, self.start(filler)())

    def padding(self, widths: Widths) -> Padding | None:
        """Returns the layout of a batch of these widths, or `None` for a fixed-size source."""
        by_name = [(n, w) for names, w in zip(self._axes, widths, strict=True) for n in names]
        return self._padding._replace(widths=tuple(sorted(by_name))) if widths else None

    def resident_finish(self) -> Callable[[Batch], Any]:
        """Returns `finish` for a new `Resident`.

        JAX reuses a trace if it gets the same function object. So this returns a new one whenever
        an earlier trace could be stale: a transform may read values that have changed since, and
        the remark on which fields differ in length belongs to one source.
        """
        is_shared = self._is_plain and not self._by_field and self._layout == Layout()
        return _expand if is_shared else copy.copy(self.finish)

    def check_types(self) -> None:
        """Raises if JAX would now narrow a field, which it does without checking the values."""
        for name, dtype in self._wide.items():
            if device_dtype(dtype) != dtype:
                raise ValueError(
                    f"Field {name!r} is {dtype}, but jax_enable_x64 has been turned off since this "
                    "loader was made. Turn it on, or make the loader again."
                )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_calls": {}}

    def _start(self, host: HostBatch) -> Pending:
        mesh, debugging = jax.sharding.get_abstract_mesh(), any(_DEBUGGING(jax.config))
        context = _Context(
            host.shape, host.bookkeeping.shape, mesh, debugging, _SETTINGS(jax.config)
        )
        arrays = [host.bookkeeping, *map(host.fields.__getitem__, self._names)]
        if self._layout.microbatches is not None:
            arrays = [*map(self._layout.stacked, arrays)]
        if self._placement.on_one_cpu and (call := self._call_for(context, arrays)).is_early:
            result = call.run(*arrays)
            return lambda: result
        self.check_types()
        # Only the copy begins now. An early call would hold up the user's step until that is done.
        is_small = sum(array.nbytes for array in arrays) < _EARLY_COPY_BYTES
        if debugging or not (is_small and self._placement.takes_host_arrays):
            arrays = self._placement.put(arrays)
        return functools.partial(self._call_when_due, context, arrays)

    def _call_when_due(self, context: _Context, arrays: Sequence[Any]) -> Any:
        arrays = self._placement.reconcile(arrays)
        return self._call_for(context, arrays).run(*arrays)

    def _call_for(self, context: _Context, arrays: Sequence[Any]) -> _Call:
        if (call := self._calls.get(context)) is None:
            call = self._calls[context] = self._compile(context, arrays)
        return call

    def _compile(self, context: _Context, arrays: Sequence[Any]) -> _Call:
        self.check_types()
        sharding = self._placement.sharding
        structures: list[Any] = []  # that of the result, once it has been traced

        def transform(bookkeeping: jax.Array, *values: jax.Array) -> Any:
            fields = dict(zip(self._names, values, strict=True))
            padding = self.padding(context.shape.widths)
            result = self.finish(Batch(fields, bookkeeping, None, padding, self.counted))
            structures[:] = [jax.tree.structure(result)]
            return result

        if context.debugging:  # JAX then runs the user's own code op by op, to find a NaN say
            return _Call(_jit(transform, sharding, self._is_plain))
        program = jax.make_jaxpr(transform)(*arrays)
        # An effect, such as printing or reading a `jax.Ref`, must wait until its batch is due.
        is_early = self._placement.on_one_cpu and context.mesh.empty and not program.effects
        # Under a mesh, a result of the call lies on that mesh, and an argument may not.
        forwards = context.mesh.empty or isinstance(sharding, jax.NamedSharding)
        call = _call_of(program, sharding, self._is_plain, forwards)
        return _Call(lambda *arrays: structures[0].unflatten(call(*arrays)), is_early)

    def _eagerly(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls it outside any trace or transfer guard, since a batch must have actual values."""
        guard = getattr(jax.config, "jax_transfer_guard_host_to_device", "unknown")
        if guard is None and not is_tracing():
            return function(*arguments)
        trace = contextlib.nullcontext() if self._placement.traced else jax.core.eval_context()
        with jax.transfer_guard_host_to_device("allow"), trace:
            return function(*arguments)


def _raise(error: Exception) -> None:
    raise error


def _finish(transform: Transform, batch: Batch) -> Any:
    return _expand(batch) if transform is None else transform(_expand(batch))


def _expand(batch: Batch) -> Batch:
    """Zeroes the padding that the host left, or adds a packed batch's segments and positions."""
    if (padding := batch.padding) is None:
        return batch
    fields = {
        name: jnp.where(batch.mask_of(name), batch[name], batch[name].dtype.type(0))
        for name in padding.unzeroed
    }
    if padding.packed:
        ids, positions = ids_and_positions(batch["length"], padding.widths[0][1])
        fields = {"position_ids": positions, "segment_ids": ids}
        padding = padding._replace(
            axes=(*padding.axes, *((name, 0) for name in fields)),
            widths=(*padding.widths, *((name, ids.shape[1]) for name in fields)),
        )
    padding = padding._replace(unzeroed=())
    return dataclasses.replace(batch, fields=batch.fields | fields, padding=padding)


def _jit_program(
    program: ClosedJaxpr, sharding: Any, is_plain: bool, left_out: tuple[int, ...]
) -> Any:
    """Jits a program, without the results at the places `left_out`."""

    def transform(*arrays: jax.Array) -> list[jax.Array]:
        results = jaxpr_as_fun(program)(*arrays)
        return [result for at, result in enumerate(results) if at not in left_out]

    return _jit(transform, sharding, is_plain)


def _jit(function: Callable[..., Any], sharding: Any, is_plain: bool) -> Any:
    """Jits it for the loader's sharding, which a batch with no transform also comes out with."""
    if sharding is None:
        return jax.jit(function)
    options: dict[str, Any] = {"out_shardings": sharding} if is_plain else {}
    return jax.jit(function, in_shardings=sharding, **options)


def _call_of(
    program: ClosedJaxpr, sharding: Any, is_plain: bool, forwards: bool
) -> Callable[..., list[jax.Array]]:
    """Jits a program. If it `forwards`, a large field that comes out unchanged goes around it.

    The call would copy it. A small one is quicker to copy and, on a CPU, a batch that is kept then
    does not keep its whole read alive.
    """
    arguments = {id(variable): at for at, variable in enumerate(program.jaxpr.invars)}
    unchanged: dict[int, int] = {}  # from a result's place to its argument's
    for at, (result, like) in enumerate(zip(program.jaxpr.outvars, program.out_avals, strict=True)):
        size = math.prod(like.shape) * like.dtype.itemsize
        if forwards and size >= _LARGE_BYTES and id(result) in arguments:
            unchanged[at] = arguments.pop(
                id(result)
            )  # A second use is a copy, to be donated apart.
        elif size >= _MIN_MMAP_THRESHOLD and jax.default_backend() == "cpu":
            _let_malloc_reuse_results(size)
    jitted = cached(_jit_program, program, sharding, is_plain, tuple(unchanged))

    def call(*arrays: Any) -> list[jax.Array]:
        results = jitted(*arrays)
        for at, argument in unchanged.items():
            array = arrays[argument]
            results.insert(at, jax.device_put(array) if isinstance(array, np.ndarray) else array)
        return results

    return call


def _let_malloc_reuse_results(size: int) -> None:
    """Allocates and frees one large block, so that later results reuse the memory of earlier ones.

    glibc gives free memory back to the system once it has twice the largest block freed so far
    (`M_MMAP_THRESHOLD` in mallopt(3)). A loop that frees a few equal results passes that limit
    again and again, and each new result then faults at every page. The block is no larger than
    results of `size` bytes need, since each of glibc's arenas may then keep twice as much.
    """
    np.empty(min(_RESULTS_IN_A_BLOCK * size, _MAX_MMAP_THRESHOLD), np.uint8)


def _mismatch(source: Description, schema: Schema, shapes: Shapes) -> str:
    """Says where the fields first differ in length, and what to do."""
    remedy = f"Use batch.mask_of({shapes.axes[0][0]!r}) and the like"
    found = [
        (int(differs.argmax()), axis)
        for axis, own in enumerate(shapes.lengths or ())
        if shapes.lengths and (differs := own != shapes.lengths[0]).any()
    ]
    if not found or not shapes.lengths:
        return f"They were given widths by field. {remedy}."
    (row, axis), lengths = min(found), shapes.lengths
    varying = {
        name: schema.time_axes[name]
        for names, own in zip(shapes.axes, lengths, strict=True)
        for name in names
        if own.min() < own.max()
    }
    fixed = varying and len(varying) < len(schema.time_axes)
    return (
        f"{source.name_of(row)} has length {lengths[0][row]:,} in {shapes.axes[0][0]!r}, but "
        f"{lengths[axis][row]:,} in {shapes.axes[axis][0]!r}. {remedy}, or mend the row if they "
        f"should agree.{f' If only some fields vary, pass axis={varying}.' if fixed else ''}"
    )
