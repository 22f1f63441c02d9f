"""Reads a pickle that may hold only plain data and arrays."""

import os
import pickle
import pickletools
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO

import numpy as np

from jaxbatch.formats.plain_constructors import Unfinished, expect

# An honest file passes its data through at most three constructors: text to bytes, bytes to an
# array, and that to a device. One that hands the same data over again and again runs out.
_WORK_PER_BYTE, _FREE_WORK = 8, 2**20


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
