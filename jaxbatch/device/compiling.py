"""Shares compiled code between loaders whose transforms trace to the same program.

Each loader traces its own transform. So a new lambda of the same text compiles nothing, while the
same function gives new results once a value that it closes over has changed.
"""

import abc
import copy
import functools
import hashlib
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, primitives

_PROGRAMS_KEPT = 128
_MAX_CONSTANT_BYTES = 2**20  # a program with a larger constant is not kept past its loader

Build = Callable[..., Callable[..., Any]]


def cached(build: Build, program: ClosedJaxpr, *settings: Hashable) -> Callable[..., Any]:
    """Returns `build(program, *settings)`, or what that gave for an equal program."""
    try:
        built = _cache_entry(build, _Describer()(program), *settings)
    except TypeError:  # the program cannot be compared, or must not be kept
        return build(program, *settings)
    if not built:
        with jax.core.eval_context():
            built.append(build(_Copier()(program), *settings))
    return built[0]


@functools.lru_cache(_PROGRAMS_KEPT)
def _cache_entry(*key: Hashable) -> list[Callable[..., Any]]:
    """Returns the list that holds this key's function, which is empty until that is built."""
    return []


class _Walker(abc.ABC):
    """Visits each jaxpr once, since a jitted function is often called many times."""

    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}

    def __call__(self, value: Any) -> Any:
        if not isinstance(value, ClosedJaxpr | Jaxpr):
            return self._parameter(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = self._jaxpr(value)
        return self._seen[id(value)]

    @abc.abstractmethod
    def _parameter(self, value: Any) -> Any: ...

    @abc.abstractmethod
    def _jaxpr(self, given: Any) -> Any: ...


class _Describer(_Walker):
    """Turns a jaxpr into nested tuples, which are equal only for the same computation."""

    def _parameter(self, value: Any) -> Hashable:
        if isinstance(value, tuple | list):
            return tuple(map(self, value))
        if isinstance(value, np.ndarray | jax.Array):
            return _constant(value)
        return repr(value) if isinstance(value, float) else value  # since 0.0 == -0.0

    def _jaxpr(self, given: Any) -> Hashable:
        jaxpr, numbers = getattr(given, "jaxpr", given), dict[int, int]()

        def atoms(variables: Any) -> Hashable:
            return tuple(
                (v.aval, _constant(v.val))
                if isinstance(v, Literal)
                else (v.aval, numbers.setdefault(id(v), len(numbers)))
                for v in variables
            )

        constants = tuple(map(_constant, getattr(given, "consts", ())))
        described: list[Hashable] = [constants, atoms(jaxpr.constvars), atoms(jaxpr.invars)]
        for equation in map(_without_derivative, jaxpr.eqns):
            if "callback" in equation.params:  # the cache would keep all that it refers to alive
                raise TypeError
            operation = (
                equation.primitive,
                self(sorted(equation.params.items())),
                repr(equation.ctx),
            )
            described.append((operation, atoms(equation.invars), atoms(equation.outvars)))
        return (*described, atoms(jaxpr.outvars))


class _Copier(_Walker):
    """Gives a jaxpr its own constants, since the user may later change or delete the originals."""

    def _parameter(self, value: Any) -> Any:
        if isinstance(value, tuple) and any(isinstance(v, ClosedJaxpr | Jaxpr) for v in value):
            return getattr(value, "_make", tuple)(map(self, value))
        return value

    def _jaxpr(self, given: Any) -> Any:
        def atoms(variables: Any) -> list[Any]:
            return [
                Literal(_copy(v.val), v.aval) if isinstance(v, Literal) else v for v in variables
            ]

        jaxpr = getattr(given, "jaxpr", given)
        equations = [
            e.replace(invars=atoms(e.invars), params={n: self(p) for n, p in e.params.items()})
            for e in map(_without_derivative, jaxpr.eqns)
        ]
        jaxpr = jaxpr.replace(eqns=equations, outvars=atoms(jaxpr.outvars))
        closed = isinstance(given, ClosedJaxpr)
        return ClosedJaxpr(jaxpr, [*map(_copy, given.consts)]) if closed else jaxpr


def _without_derivative(equation: JaxprEqn) -> JaxprEqn:
    """Drops a custom derivative, which is never taken and is a new function in each trace."""
    if equation.primitive not in (primitives.custom_jvp_call_p, primitives.custom_vjp_call_p):
        return equation
    params = {"call_jaxpr": equation.params["call_jaxpr"]}
    return equation.replace(primitive=primitives.closed_call_p, params=params)


def _copy(value: Any) -> Any:
    if isinstance(value, jax.Array):
        return jax.device_put(value, may_alias=False)
    return copy.deepcopy(value)


def _constant(value: Any) -> Hashable:
    """Returns a constant's digest. Raises `TypeError` if it is large or could change."""
    place = None
    if isinstance(value, jax.Array):
        if isinstance(value, jax.core.Tracer) or not value.is_fully_addressable:
            raise TypeError
        place = value.dtype, value.sharding, value.committed
        if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
    elif isinstance(value, jax.Ref):
        raise TypeError
    if getattr(value, "nbytes", 0) > _MAX_CONSTANT_BYTES:
        raise TypeError
    with jax.transfer_guard_device_to_host("allow"):
        array = np.asarray(value)
    if array.dtype.hasobject:
        raise TypeError
    return place, array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
