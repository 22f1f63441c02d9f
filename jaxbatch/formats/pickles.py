"""Reads an untrusted pickle, which may hold only plain data and arrays.

NumPy's own constructors and `__setstate__` believe what a file says of sizes and flags, so a file
could have them allocate terabytes, or take its bytes for pointers to objects. None is ever called.
Each type is built again from its description, and each array by `np.frombuffer`, which refuses
objects and allocates nothing.
"""

import collections
import math
import os
import pickle
import pickletools
import re
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO

import numpy as np

SCALAR_TYPES = (
    *("bool", "bool_", "float16", "float32", "float64", "complex64", "complex128"),
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
)

_BUILTINS = (bytearray, bytes, complex, frozenset, set)
# An honest file passes its data through at most three constructors: text to bytes, bytes to an
# array, and that to a device. One that hands the same data over again and again runs out.
_WORK_PER_BYTE, _FREE_WORK = 8, 2**20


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


class Refused(Exception):
    """The file names a global that is not on the list."""


def _filling(code: bytes, kind: type, target: Callable[[Any], Any]) -> Callable[[Any], None]:
    """Returns the standard instruction, held to targets of one kind."""

    def load(unpickler: Any) -> None:
        expect(target(unpickler), kind)
        pickle._Unpickler.dispatch[code[0]](unpickler)

    return load


class PlainUnpickler(pickle._Unpickler):
    """An unpickler that imports nothing, and calls only what it is given.

    It extends the standard library's Python unpickler. The C one lets a subclass choose the
    globals, but not what is then done to them.

    Args:
        names: What each global that the file may name stands for.
        calls: The function to run when the file calls one of those.
    """

    stack: list[Any]
    read: Callable[[int], bytes]
    readline: Callable[[], bytes]

    def __init__(
        self,
        file: BinaryIO,
        names: Mapping[str, Any],
        calls: Mapping[Any, Callable[..., Any]],
        encoding: str,
    ) -> None:
        bounded = _Bounded(file)
        super().__init__(bounded, encoding=encoding)
        self.memo = _Memo()
        self._names, self._calls = names, calls
        self._work_left = _WORK_PER_BYTE * bounded.size + _FREE_WORK
        self._unfinished: set[Unfinished] = set()

    def load(self) -> Any:
        result = super().load()
        if self._unfinished:
            raise ValueError("an array has no contents")
        return result

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in self._names:
            raise Refused(f"{module}.{name}")
        return self._names[f"{module}.{name}"]

    def _call(self) -> None:
        args, target = expect(self.stack.pop(), tuple), self.stack.pop()
        if not callable(target) or target not in self._calls:
            raise TypeError(f"it calls {getattr(target, '__name__', 'a value')} directly")
        self._charge(args)
        self.stack.append(result := self._calls[target](*args))
        if isinstance(result, Unfinished):
            self._unfinished.add(result)

    def _set_state(self) -> None:
        state, target = self.stack.pop(), self.stack.pop()
        if not isinstance(target, Unfinished):
            raise TypeError(f"it sets the attributes of a {type(target).__name__}")
        self._charge(state)
        target.result = target.finish(state)
        self._unfinished.remove(target)
        self.stack.append(target.result)

    def _charge(self, args: tuple[Any, ...]) -> None:
        for arg in expect(args, tuple):
            if isinstance(arg, tuple):  # such as an array's state, inside a JAX array's arguments
                self._work_left -= sum(map(_size, arg))
            self._work_left -= _size(arg)
        if self._work_left < 0:
            raise ValueError("it would build far more data than it holds")

    def _bytearray(self) -> None:
        """Reads first, where the standard one allocates whatever length the file claims."""
        self.stack.append(bytearray(self.read(int.from_bytes(self.read(8), "little"))))

    def _old_instance(self) -> None:
        self.find_class(*(self.readline()[:-1].decode("ascii") for _ in range(2)))
        self._forbid()

    def _forbid(self) -> None:
        raise TypeError("it builds an object in a way that plain data never needs")

    dispatch = pickle._Unpickler.dispatch | {
        pickle.REDUCE[0]: _call,
        pickle.BUILD[0]: _set_state,
        # Only real containers are filled. An array, say, would expand whatever was assigned to it.
        pickle.SETITEM[0]: _filling(pickle.SETITEM, dict, lambda self: self.stack[-3]),
        pickle.SETITEMS[0]: _filling(pickle.SETITEMS, dict, lambda self: self.metastack[-1][-1]),
        pickle.APPEND[0]: _filling(pickle.APPEND, list, lambda self: self.stack[-2]),
        pickle.APPENDS[0]: _filling(pickle.APPENDS, list, lambda self: self.metastack[-1][-1]),
        pickle.ADDITEMS[0]: _filling(pickle.ADDITEMS, set, lambda self: self.metastack[-1][-1]),
        pickle.BYTEARRAY8[0]: _bytearray,
        pickle.INST[0]: _old_instance,
        **dict.fromkeys(pickle.OBJ + pickle.NEWOBJ + pickle.NEWOBJ_EX, _forbid),
        **dict.fromkeys(pickle.EXT1 + pickle.EXT2 + pickle.EXT4 + pickle.READONLY_BUFFER, _forbid),
    }


def is_whole_pickle(file: BinaryIO) -> bool:
    """Tells whether the file's instructions parse up to their end, without running any."""
    bounded: Any = _Bounded(file)
    readers = {op.code.encode("latin1"): op.arg and op.arg.reader for op in pickletools.opcodes}
    # pickletools would insist on ASCII in Python 2's strings, and warn of odd escapes in any line.
    readers[pickle.STRING] = readers[pickle.PERSID] = lambda file: file.readline()
    readers[pickle.GLOBAL] = readers[pickle.INST] = lambda file: file.readline() + file.readline()
    try:
        while (code := bounded.read(1)) != pickle.STOP:
            if reader := readers[code]:
                reader(bounded)
    except (KeyError, ValueError, EOFError):
        return False
    # A full stop also occurs in text, but seldom as the last byte or after a protocol's header.
    ends_here = not bounded.read(3).strip()
    return ends_here or _Bounded(file).read(1) == pickle.PROTO


class _Bounded:
    """Reads a file from its start, and never allocates more than the file holds."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.readline = file, file.readline
        self.size = file.seek(0, os.SEEK_END)
        file.seek(0)

    def read(self, count: int) -> bytes:
        return self._file.read(min(count, self.size))


class _Memo(dict[int, Any]):
    """A file remembers an array before it is finished, and must get the finished one back."""

    def __getitem__(self, key: int) -> Any:
        value = super().__getitem__(key)
        if not isinstance(value, Unfinished):
            return value
        if value.result is None:
            raise ValueError("an array holds itself")
        return value.result


def _size(value: Any) -> int:
    if isinstance(value, np.ndarray):
        return value.nbytes
    return len(value) if isinstance(value, str | bytes | bytearray | list | tuple) else 0
