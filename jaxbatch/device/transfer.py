"""The one jitted call that moves a batch to the device, expands it and transforms it."""

import contextlib
import copy
import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from jaxbatch.device.batch import Batch, Padding
from jaxbatch.device.compiling import cached
from jaxbatch.device.cpu_call import CpuCall
from jaxbatch.device.dtypes import device_dtype
from jaxbatch.device.expanding import common_padding, expand
from jaxbatch.device.gathering import Stored, gather
from jaxbatch.device.placement import Placement
from jaxbatch.device.sharing import is_tracing
from jaxbatch.plan.shapes import BatchShape, Shapes, Widths
from jaxbatch.read.collation import Collator
from jaxbatch.read.reader import HostBatch
from jaxbatch.read.schema import Schema
from jaxbatch.sources.description import Description

Transform = Callable[[Batch], Any] | None
Pending = Callable[[], Any]  # gives what the loader yields

_MAX_RECYCLED_BYTES = 2**29  # for all shapes together
_BATCHES_AHEAD, _QUICK_STEP_SECONDS = 2, 0.001

# JAX's options that change what a transform traces to, and those with which a user debugs it.
_SETTINGS = operator.attrgetter(
    *("jax_enable_x64", "jax_default_matmul_precision"),
    *("jax_threefry_partitionable", "jax_default_prng_impl"),
)
_DEBUGGING = operator.attrgetter("jax_disable_jit", "jax_debug_nans", "jax_debug_infs")


class Transfer:
    """Turns a `HostBatch` into what the loader yields.

    Each shape has one of two kinds of call. A `CpuCall` is dispatched as soon as the batch starts.
    For a late call only the copy to the device starts early, and the call runs when it is due.

    Attributes:
        counted: As a `Batch` has it.
        finish: What the call does on the device, once the rows are gathered.
    """

    def __init__(
        self,
        source: Description,
        schema: Schema,
        shapes: Shapes,
        collator: Collator,
        placement: Placement,
        stored: Stored,
        transform: Transform,
    ) -> None:
        self._placement, self._stored, self._is_plain = placement, stored, transform is None
        self._names = sorted({*schema.shapes, *collator.added})
        self._wide = {
            n: d for n, d in schema.dtypes.items() if d.itemsize >= 8 and d != np.complex64
        }
        self._room, self._latest_is_light = _MAX_RECYCLED_BYTES // len(shapes.shapes), True
        self._cpu_calls: dict[Hashable, CpuCall] = {}
        self._late_calls: dict[Hashable, Callable[..., Any]] = {}
        self.counted = tuple(c for c in source.counted_by.items() if set(c) <= schema.shapes.keys())
        self._axes, self._padding = shapes.axes, common_padding(source, schema, shapes, collator)
        self.finish = functools.partial(_finish, transform)
        self._by_field = shapes.by_field

    def padding(self, widths: Widths) -> Padding | None:
        """Returns the layout of a batch of these widths, if it has any."""
        by_name = [(n, w) for names, w in zip(self._axes, widths, strict=True) for n in names]
        return self._padding._replace(widths=tuple(sorted(by_name))) if widths else None

    def resident_finish(self) -> Callable[[Batch], Any]:
        """Returns `finish` for a new `Resident`, whose compiled code JAX finds by that function.

        It is a new object if an earlier trace could hold what has changed since: the values that
        a transform reads, or the remark on which fields differ in length.
        """
        return expand if self._is_plain and not self._by_field else copy.copy(self.finish)

    def start(self, host: HostBatch) -> Pending:
        """Does what can be done before a batch is due. An error waits until then."""
        try:
            return functools.partial(self._as_asked, self._as_asked(self._start, host))
        except Exception as error:
            return functools.partial(_raise, error)

    def batches_ahead(self, step_seconds: float) -> int:
        """Returns how many batches to start early, in a loop whose latest step took this long."""
        if self._placement.mesh is not None:
            # Which reads are ready differs by process. If that changes the order of transfers and
            # collectives, JAX's CPU backend can hang.
            return 0
        if not self._placement.on_one_cpu or self._latest_is_light:
            return _BATCHES_AHEAD
        # A quick loop loses less by waiting for a large result than by keeping more in the cache.
        return int(step_seconds > _QUICK_STEP_SECONDS)

    def check_types(self) -> None:
        """Raises if JAX would now narrow a field, which it does without checking the values."""
        for name, dtype in self._wide.items():
            if device_dtype(dtype) != dtype:
                raise ValueError(
                    f"Field {name!r} is {dtype}, but jax_enable_x64 has been turned off since this "
                    "loader was made. Turn it on, or make the loader again."
                )

    def spec(self, filler: HostBatch) -> Any:
        """Describes the result for a batch of this shape, and leaves the call compiled for it."""

        def describe(leaf: jax.Array) -> jax.ShapeDtypeStruct:
            sharding = leaf.sharding if leaf.committed else None
            weak = jax.typeof(leaf).weak_type
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding, weak_type=weak)

        return jax.tree.map(describe, self.start(filler)())

    def release(self) -> None:
        """Frees the buffers that wait for later results."""
        for call in list(self._cpu_calls.values()):
            call.release()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cpu_calls": {}, "_late_calls": {}}

    def _start(self, host: HostBatch) -> Pending:
        mesh, debugging = jax.sharding.get_abstract_mesh(), any(_DEBUGGING(jax.config))
        key = host.shape, host.bookkeeping.shape, mesh, debugging, _SETTINGS(jax.config)
        fields = map(host.fields.__getitem__, self._names)
        arrays = [host.bookkeeping, *fields, *self._stored.arrays]
        if (call := self._cpu_calls.get(key)) is None and key not in self._late_calls:
            if debugging:
                self._late_calls[key] = self._debuggable(host.shape)
            elif self._placement.on_one_cpu and mesh.empty:
                call = self._add_cpu_call(key, host.shape, arrays)
        if call is not None:
            self._latest_is_light = call.is_light
            return call.start(arrays)
        self.check_types()
        # Only the copy begins now. An early call would hold up the user's step until that is done.
        arrays = self._placement.put(arrays, host.shape.rows)
        return functools.partial(self._call_late, key, host.shape, arrays)

    def _add_cpu_call(
        self, key: Hashable, shape: BatchShape, arrays: Sequence[Any]
    ) -> CpuCall | None:
        """Adds a late call instead if the transform prints, say, which must not happen early."""
        program, structure = self._trace(shape, arrays)
        if program.effects:  # reading a `jax.Ref` is one too
            self._late_calls[key] = self._compiled(program, structure)
            return None
        self._cpu_calls[key] = CpuCall(program, structure, self._room, bool(self._stored.arrays))
        return self._cpu_calls[key]

    def _call_late(self, key: Hashable, shape: BatchShape, arrays: Sequence[Any]) -> Any:
        arrays = self._placement.reconcile(arrays)
        if key not in self._late_calls:
            self._late_calls[key] = self._compiled(*self._trace(shape, arrays))
        result = self._late_calls[key](*arrays)
        # Or a write to the user's array could change the batch.
        return jax.block_until_ready(result) if self._stored.arrays else result

    def _trace(self, shape: BatchShape, arrays: Sequence[Any]) -> tuple[ClosedJaxpr, Any]:
        """Returns the program for one shape, and the structure of what the loader yields."""
        self.check_types()
        structures = []

        def transform(*arrays: jax.Array) -> Any:
            result = self._whole(shape, *arrays)
            structures.append(jax.tree.structure(result))
            return result

        return jax.make_jaxpr(transform)(*arrays), structures[0]

    def _compiled(self, program: ClosedJaxpr, structure: Any) -> Callable[..., Any]:
        call = cached(_jit_program, program, self._placement.sharding, self._is_plain)
        return lambda *arrays: structure.unflatten(call(*arrays))

    def _debuggable(self, shape: BatchShape) -> Callable[..., Any]:
        """Jits the user's own code, which JAX runs op by op on request, or to find a NaN."""
        sharding = self._placement.sharding
        call = _jit(functools.partial(self._whole, shape), sharding, self._is_plain)
        return lambda *arrays: call(*jax.device_put(arrays, sharding))

    def _as_asked(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls it outside any trace or transfer guard: to ask for a batch is to ask for values."""
        guard = getattr(jax.config, "jax_transfer_guard_host_to_device", "unknown")
        if guard is None and not is_tracing():
            return function(*arguments)
        trace = contextlib.nullcontext() if self._placement.traced else jax.core.eval_context()
        with jax.transfer_guard_host_to_device("allow"), trace:
            return function(*arguments)

    def _whole(self, shape: BatchShape, bookkeeping: Any, *arrays: Any) -> Any:
        """Takes the batch's fields in order of name, and then the stores."""
        fields = dict(zip(self._names, arrays, strict=False))
        batch = Batch(fields, bookkeeping, None, self.padding(shape.widths), self.counted)
        stores = zip(self._stored.layouts.items(), arrays[len(fields) :], strict=True)
        gathered = {name: gather(batch, name, layout, flat) for (name, layout), flat in stores}
        return self.finish(dataclasses.replace(batch, fields=fields | gathered))


def _raise(error: Exception) -> None:
    raise error


def _jit_program(program: ClosedJaxpr, sharding: Any, plain: bool) -> Any:
    def transform(*arrays: jax.Array) -> list[jax.Array]:
        return list(jaxpr_as_fun(program)(*arrays))

    return _jit(transform, sharding, plain)


def _jit(function: Callable[..., Any], sharding: Any, plain: bool) -> Any:
    """A `plain` batch, which has no transform, also comes out with the loader's sharding."""
    if sharding is None:
        return jax.jit(function)
    options: dict[str, Any] = {"out_shardings": sharding} if plain else {}
    return jax.jit(function, in_shardings=sharding, **options)


def _finish(transform: Transform, batch: Batch) -> Any:
    return expand(batch) if transform is None else transform(expand(batch))
