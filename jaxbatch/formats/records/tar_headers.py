"""Walks the headers of a tar file in the ustar, PAX or GNU format.

`tarfile` takes ten times as long, which is minutes for a million samples, and it takes a damaged
header for the end of the archive.
"""

import os
import re
import zlib
from collections.abc import Iterator
from typing import IO, Literal, NamedTuple

_BLOCK = 512
_END = bytes(_BLOCK)
_MOST_END_BYTES = 21 * _BLOCK  # the end mark's two blocks, padded to tar's usual record of 20
_MOST_EXTENDED_BYTES = 2**20
_FARTHEST = 2**62  # that a stream can seek to
_ADLER_MODULUS = 65521
_PAX_RECORD = re.compile(rb"(\d{1,20}) ([^=]*)=")
_PAX_SIZE = re.compile(rb"\d{1,20}")

Kind = Literal["file", "hard link", "symbolic link", "folder", "other"]
_KINDS: dict[bytes, Kind] = {
    **{b"0": "file", b"\0": "file", b"7": "file"},
    **{b"1": "hard link", b"2": "symbolic link", b"5": "folder"},
}


class DamagedTar(Exception):
    """Says what is wrong, without naming the file."""

    def __init__(self, fault: str, remedy: str = "Copy it again, or leave it out.") -> None:
        super().__init__(f"{fault}. {remedy}")


class Entry(NamedTuple):
    """A member, whose data has `size` bytes from `offset` on. `link` is a link's target."""

    kind: Kind
    path: str
    link: str
    offset: int
    size: int


def entries(stream: IO[bytes]) -> Iterator[Entry]:
    """Yields each member. The caller may move about in the stream meanwhile."""
    position = 0
    latest = 0, 0  # the position and the size of the member before
    extended: dict[bytes, bytes] = {}  # what earlier headers said of the next member
    while True:
        stream.seek(min(position, _FARTHEST))
        header = stream.read(_BLOCK)
        if header == _END:
            _check_end(stream, position)
            return
        if len(header) < _BLOCK or not _is_sound(header):
            _check_whole(stream, *latest)
            raise DamagedTar(f"there is no header or end mark at byte {position:,}")
        flag, offset, size = header[156:157], position + _BLOCK, _number(header[124:136])
        if flag not in b"xXgLK":
            size = int(extended.get(b"size", size)) if flag not in b"12345" else 0
        latest = position, size
        if flag in b"xXgLK":
            if len(data := stream.read(min(size, _MOST_EXTENDED_BYTES))) < size:
                _check_whole(stream, *latest)
            if flag in b"LK":  # GNU's long names
                extended[b"path" if flag == b"L" else b"linkpath"] = _text(data)
            elif flag != b"g":
                extended |= _pax_records(data, position)
        else:
            # Only POSIX's format keeps a long name's folders at byte 345.
            folders = _text(header[345:500]) if header[257:263] == b"ustar\0" else b""
            path = extended.get(b"path") or folders + b"/" * bool(folders) + _text(header[:100])
            link = extended.get(b"linkpath") or _text(header[157:257])
            kind = "folder" if path.endswith(b"/") else _KINDS.get(flag, "other")
            if b"GNU.sparse.name" in extended or b"GNU.sparse.size" in extended:
                kind = "other"
            yield Entry(kind, _decoded(path), _decoded(link), offset, size)
            extended = {}
        position = offset + -(-size // _BLOCK) * _BLOCK


def _check_whole(stream: IO[bytes], position: int, size: int) -> None:
    """Raises if the member at `position` passes the end, which a gzipped stream is slow to tell."""
    if size > (left := max(stream.seek(0, os.SEEK_END) - position - _BLOCK, 0)):
        raise DamagedTar(f"the member at byte {position:,} claims {size:,} bytes of {left:,} left")


def _check_end(stream: IO[bytes], position: int) -> None:
    """Raises unless the zeros at `position` are the end mark. More padding could hide lost rows."""
    rest = stream.read(_MOST_END_BYTES)
    if _BLOCK + len(rest) > _MOST_END_BYTES or rest.strip(b"\0"):
        end = stream.seek(0, os.SEEK_END)
        raise DamagedTar(
            f"zeros take the place of a header at byte {position:,} of {end:,}",
            "If its download was unfinished, copy it again. If `cat` joined several archives or "
            "`tar -b` padded it, unpack it with `tar --ignore-zeros -xf`, and pack it again with "
            "`tar --sort=name` and no `-b`.",
        )


def _is_sound(header: bytes) -> bool:
    """The checksum is the sum of the bytes, with spaces in place of its own eight."""
    total = zlib.adler32(header[156:], zlib.adler32(header[:148], 8 * ord(" "))) & 0xFFFF
    try:
        return _number(header[148:156]) % _ADLER_MODULUS == total and _number(header[124:136]) >= 0
    except ValueError:
        return False


def _number(field: bytes) -> int:
    if field[0] == 0x80:  # as GNU writes sizes from 8 GiB up
        return int.from_bytes(field[1:])
    return int(_text(field).strip() or b"0", 8)


def _pax_records(data: bytes, position: int) -> dict[bytes, bytes]:
    records, start = {}, 0
    while found := _PAX_RECORD.match(data, start):
        start = max(start + int(found[1]), found.end())
        records[found[2]] = data[found.end() : start - 1]
    if start != len(data) or not _PAX_SIZE.fullmatch(records.get(b"size", b"0")):
        raise DamagedTar(f"the extended header at byte {position:,} is damaged")
    return records


def _text(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _decoded(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")
