"""Pickles whose large arrays go through a file in memory that two processes share."""

import io
import os
import pickle
from typing import Any

import cloudpickle
import numpy as np

from jaxbatch.storage.buffers import aligned_empty

_LARGE_BYTES, _PIECE_BYTES = 2**14, 2**30


def dumps(value: Any, memory: int) -> bytes:
    """Overwrites the descriptor `memory` with the large arrays, and pickles the rest."""
    rest = io.BytesIO()
    _Pickler(rest, memory).dump(value)
    return rest.getvalue()


def loads(message: bytes, memory: int) -> Any:
    """Undoes `dumps`. The arrays are copied out, so `memory` can be used again."""
    return _Unpickler(io.BytesIO(message), memory).load()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, memory: int) -> None:
        super().__init__(file, protocol=5)
        self._memory, self._used = memory, 0

    def persistent_id(self, value: Any) -> Any:
        if type(value) is not np.ndarray or value.nbytes < _LARGE_BYTES or value.dtype.hasobject:
            return None
        start, data = self._used, np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
        while data:
            count = os.pwrite(self._memory, data[:_PIECE_BYTES], self._used)
            data, self._used = data[count:], self._used + count
        return start, value.shape, value.dtype


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, memory: int) -> None:
        super().__init__(file)
        self._memory = memory

    def persistent_load(self, pid: Any) -> np.ndarray:
        offset, shape, dtype = pid
        array = aligned_empty(shape, dtype)
        room = array.reshape(-1).view(np.uint8).data
        while room:
            if not (count := os.preadv(self._memory, [room[:_PIECE_BYTES]], offset)):
                raise EOFError
            room, offset = room[count:], offset + count
        return array
