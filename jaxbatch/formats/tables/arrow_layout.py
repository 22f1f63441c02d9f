"""Finds where a record batch's values lie in an Arrow file, which pyarrow does not tell.

A message is 4 bytes of 0xFF, the size of its metadata, the metadata and a body. The metadata, and
the footer of the file format, are FlatBuffers, as Arrow's Message.fbs and File.fbs describe.
"""

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
from pyarrow import types

from jaxbatch.storage.stored_file import StoredFile

_FOOTER_BATCHES, _MESSAGE_HEADER = 3, 2  # the numbers of fields in a Footer and in a Message
_BUFFERS, _COMPRESSION, _VIEW_BUFFER_COUNTS = 2, 3, 4  # and in a RecordBatch
_ENDING_BYTES = 10  # the footer's size, and the magic
_WITHOUT_BITMAP = (types.is_null, types.is_union, types.is_run_end_encoded)


def batch_offsets(file: StoredFile) -> np.ndarray:
    """Returns where each record batch begins in a file that has a footer."""
    size = int.from_bytes(file.read(-_ENDING_BYTES)[:4], "little")
    footer = file.read(-_ENDING_BYTES - size, -_ENDING_BYTES)
    return _vector(footer, _follow(footer, 0), _FOOTER_BATCHES, width=3)[:, 0]


def value_offsets(file: StoredFile, start: int, schema: Any) -> dict[tuple[str, ...], int]:
    """Returns where each leaf's last buffer begins, for the record batch at `start`.

    That buffer has the values of numbers, text and bytes. A compressed batch gives none.
    """
    (size,) = struct.unpack("<4xi", file.read(start, start + 8))
    metadata = file.read(start + 8, start + 8 + size)
    batch = _follow(metadata, _field(metadata, _follow(metadata, 0), _MESSAGE_HEADER))
    if _field(metadata, batch, _COMPRESSION):
        return {}
    buffers = iter((_vector(metadata, batch, _BUFFERS, width=2)[:, 0] + start + 8 + size).tolist())
    view_counts = iter(_vector(metadata, batch, _VIEW_BUFFER_COUNTS, width=1)[:, 0].tolist())

    def leaves(kind: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], int]]:
        kind = getattr(kind, "storage_type", kind)
        # A type that has no validity bitmap is stored without that buffer.
        count = kind.num_buffers - any(test(kind) for test in _WITHOUT_BITMAP)
        count += (
            next(view_counts, 0) if types.is_string_view(kind) or types.is_binary_view(kind) else 0
        )
        own = [next(buffers, -1) for _ in range(count)]
        if own and not kind.num_fields:
            yield path, own[-1]
        for member in map(kind.field, range(kind.num_fields)):
            yield from leaves(member.type, (*path, member.name) if types.is_struct(kind) else path)

    return dict(leaf for field in schema for leaf in leaves(field.type, (field.name,)))


def _follow(data: bytes, place: int) -> int:
    """Returns where the offset at `place` leads."""
    return place + struct.unpack_from("<I", data, place)[0]


def _field(data: bytes, table: int, number: int) -> int:
    """Returns where a field of a table is, or 0 if it is absent."""
    slots = table - struct.unpack_from("<i", data, table)[0]
    if 4 + 2 * number >= struct.unpack_from("<H", data, slots)[0]:
        return 0
    (offset,) = struct.unpack_from("<H", data, slots + 4 + 2 * number)
    return offset and table + offset


def _vector(data: bytes, table: int, number: int, width: int) -> np.ndarray:
    """Returns a field that is a list of structs, each as `width` 64-bit integers."""
    if not (place := _field(data, table, number)):
        return np.zeros((0, width), np.int64)
    (count,) = struct.unpack_from("<I", data, start := _follow(data, place))
    return np.frombuffer(data, "<i8", count * width, start + 4).reshape(count, width)
