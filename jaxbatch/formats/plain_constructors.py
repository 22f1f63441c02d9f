"""What an untrusted pickle may name, and checked stand-ins for the things that it may call.

NumPy's own constructors and `__setstate__` believe what a file says of sizes and flags, so a file
could have them allocate terabytes, or take its bytes for pointers to objects. None is ever called.
Each type is built again from its description, and each array by `np.frombuffer`, which refuses
objects and allocates nothing.
"""

import collections
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

SCALAR_TYPES = (
    *("bool", "bool_", "float16", "float32", "float64", "complex64", "complex128"),
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
)


class Unfinished:
    """Holds the place of an array or a type until its state, which comes later, has been read."""

    def __init__(self, finish: Callable[[Any], Any]) -> None:
        self.finish = finish
        self.result: Any = None


def array_from_state(state: Any) -> np.ndarray:
    """Builds an array from what `ndarray.__reduce__` gives for `__setstate__`."""
    _, shape, dtype, fortran, data = expect(state, tuple)
    if expect(dtype, np.dtype).kind == "O":
        return np.fromiter(expect(data, list), object, len(data)).reshape(_integers(shape))
    return _from_buffer(bytearray(_raw(data)), dtype, shape, "F" if fortran is True else "C")


def expect(value: Any, kind: Any) -> Any:
    """Returns `value` if it is of that type. The error leaves out the value, which may be huge."""
    if not isinstance(value, kind):
        raise TypeError(
            f"found {type(value).__name__} in place of {getattr(kind, '__name__', kind)}"
        )
    return value


def _from_buffer(data: Any, dtype: Any, shape: Any, order: Any, axes: Any = None) -> np.ndarray:
    if expect(dtype, np.dtype).hasobject:
        raise ValueError("it would make Python objects from raw bytes")
    shape = _integers(shape)
    if math.prod(shape) * dtype.itemsize != len(expect(data, bytes | bytearray)):
        raise ValueError(f"an array of shape {shape} has {len(data):,} bytes of data")
    flat = np.frombuffer(data, dtype)
    if axes is not None:
        return flat.reshape(shape).transpose(_integers(axes))
    return flat.reshape(shape, order=expect(order, str))


def _scalar(dtype: Any, data: Any) -> Any:
    if expect(dtype, np.dtype).kind in "SU" and not dtype.itemsize:
        return dtype.type()
    return _from_buffer(bytearray(_raw(data)), dtype, (), "C")[()]


def _dtype(code: Any, *flags: Any) -> Unfinished:
    def finish(state: Any) -> np.dtype:
        _, order, subarray, names, fields, itemsize, _, _, *extra = expect(state, tuple)
        if subarray is not None:
            base, shape = expect(subarray, tuple)
            return np.dtype((_member(base), _integers(shape)))
        if names is not None:
            return _structure(names, fields, itemsize)
        if isinstance(code, type) and issubclass(code, np.generic):  # bfloat16 and its kin
            return np.dtype(code)
        name = _text(order) + _text(code)
        if not re.fullmatch(r"[<>|=][biufcmMOSUV]\d+", name):
            raise ValueError(f"it has an array of the unknown type {name[:20]!r}")
        if name[1] in "mM":
            _, (unit, count, *_) = extra[0]
            name += f"[{expect(count, int)}{_text(unit)}]"
        return np.dtype(object if name[1] == "O" else name)

    return Unfinished(finish)


def _structure(names: Any, fields: Any, itemsize: Any) -> np.dtype:
    texts = [_text(name) for name in expect(names, tuple)]
    parts = [expect(expect(fields, dict)[name], tuple) for name in names]
    return np.dtype(
        {
            "names": texts,
            "formats": [_member(dtype) for dtype, _ in parts],
            "offsets": [expect(offset, int) for _, offset in parts],
            "itemsize": expect(itemsize, int),
        }
    )


def _member(dtype: Any) -> np.dtype:
    """Nesting is refused since a few bytes could describe more fields than memory can list."""
    if expect(dtype, np.dtype).hasobject or dtype.names is not None:
        raise ValueError("it has a structured array that holds objects or other structures")
    return dtype


def _empty_array(kind: Any, shape: Any, code: Any) -> Unfinished:
    return Unfinished(array_from_state)


def _encode(text: Any, encoding: Any = "latin1") -> bytes:
    """How protocols up to 2 spell bytes. Looking up any other codec would import a module."""
    if _text(encoding) not in ("latin1", "latin-1"):
        raise ValueError("it encodes text with a codec other than Latin-1")
    return _raw(text)


def _raw(data: Any) -> bytes:
    """Python 2's bytes arrive as text, unless they were asked for as bytes."""
    return data.encode("latin1") if isinstance(data, str) else expect(data, bytes)


def _text(value: Any) -> str:
    return value.decode("latin1") if isinstance(value, bytes) else expect(value, str)


def _integers(values: Any) -> tuple[int, ...]:
    if len(expect(values, tuple)) > 64 or not all(0 <= expect(v, int) < 2**63 for v in values):
        raise ValueError("it has an array of an impossible shape")
    return values


def _ordered_dict(items: Any = ()) -> collections.OrderedDict[Any, Any]:
    return collections.OrderedDict(expect(item, list | tuple) for item in _items(items))


def _items(items: Any) -> Any:
    return expect(items, list | tuple)


_BUILTINS = (bytearray, bytes, complex, frozenset, set)
_NUMPY_FUNCTIONS: dict[str, Any] = {
    "multiarray._reconstruct": _empty_array,
    "multiarray.scalar": _scalar,
    "numeric._frombuffer": _from_buffer,
}

# What each name that a file may mention stands for. Python 2 had `__builtin__`, and NumPy 1 `core`.
GLOBALS: dict[str, Any] = {
    **{f"{home}.{t.__name__}": t for home in ("builtins", "__builtin__") for t in _BUILTINS},
    **{f"numpy.{core}.{n}": f for core in ("core", "_core") for n, f in _NUMPY_FUNCTIONS.items()},
    **{f"numpy.{name}": getattr(np, name) for name in (*SCALAR_TYPES, "dtype", "ndarray")},
    "_codecs.encode": _encode,
    "collections.OrderedDict": collections.OrderedDict,
}

# What runs when a file calls one of those. The rest, such as `np.ndarray`, cannot be called.
CALLS: dict[Any, Callable[..., Any]] = {
    **{function: function for function in (*_NUMPY_FUNCTIONS.values(), _encode)},
    bytearray: lambda data=b"", encoding="latin1": bytearray(_encode(data, encoding)),
    bytes: lambda: b"",
    collections.OrderedDict: _ordered_dict,
    complex: complex,
    frozenset: lambda items=(): frozenset(_items(items)),
    np.dtype: _dtype,
    set: lambda items=(): set(_items(items)),
}
