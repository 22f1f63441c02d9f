"""Finds where the tokens lie in a flat file: llm.c's, Megatron's, `.npy`, or one with no header."""

import io
import struct
from typing import NamedTuple

import numpy as np

from jaxbatch.errors import DataError
from jaxbatch.formats.arrays import npy
from jaxbatch.formats.tokens.prepared_folder import file_beside
from jaxbatch.storage.stored_file import StoredFile

_START_BYTES = 1_024  # llm.c's header, and more than that of any one-axis `.npy` file
_LLMC_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # by magic number and version
_INDEX_MAGIC = b"MMIDIDX\0\0"
_INDEX_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type, sequences, document bounds
_INDEX_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}
_OTHER_FORMATS = {
    b"version https://git-lfs": "a Git LFS pointer. Run git lfs pull",
    b"\x1f\x8b\x08\x00": "gzipped. Unpack it",
    b"\x1f\x8b\x08\x08": "gzipped. Unpack it",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard. Unpack it",
    b"PK\x03\x04\x14\x00": "a zip archive. Save its tokens with np.save",
    b"PK\x03\x04\x2d\x00": "a zip archive. Save its tokens with np.save",
    b"PK\x03\x04\x00\x00": "a zip archive, as torch.save writes. Save its tokens with np.save",
}
_TEXT_SUFFIXES = (".txt", ".json", ".jsonl", ".parquet", ".arrow", ".csv")
_NAMES = {2: "uint16", 4: "uint32", 8: "int64"}  # by width
_MOST_IDS = 2**22  # no vocabulary has 4 million tokens
_FEW_IDS = 4  # fewer show nothing of their width


class Tokens(NamedTuple):
    """The stretch of a file that holds its tokens."""

    file: StoredFile
    dtype: np.dtype
    offset: int
    size: int  # in tokens


def find_tokens(file: StoredFile, dtype: np.dtype | None, index: StoredFile | None) -> Tokens:
    """Reads the file's header or else its Megatron `index`, which by default lies beside it."""
    start = file.read(0, _START_BYTES)
    if start.startswith(npy.MAGIC):
        tokens, described_by = _from_npy(file, start), "its header"
    elif int.from_bytes(start[:4], "little") in dict(_LLMC_TYPES.keys()):
        tokens, described_by = _from_llmc(file, start), "its header"
    elif index := index or file_beside(file, r"\.bin$", ".idx"):
        tokens, described_by = _from_index(file, index), repr(index.path)
    else:
        return _headerless(file, start, dtype)
    if tokens.dtype.kind not in "iu":
        raise DataError(
            f"{file.path!r} holds {tokens.dtype}, by {described_by}. Save token ids as integers."
        )
    if dtype is not None and dtype.name != tokens.dtype.name:
        raise DataError(
            f"dtype is {dtype.name}, but {file.path!r} holds {tokens.dtype.name}, by "
            f"{described_by}. Leave dtype out."
        )
    if (needed := tokens.offset + tokens.size * tokens.dtype.itemsize) != file.size:
        raise DataError(
            f"{file.path!r} has {file.size:,} bytes, but {described_by} describes {needed:,} "
            f"({tokens.size:,} tokens of {tokens.dtype.name}). Download or save it again."
        )
    return tokens


def _from_npy(file: StoredFile, start: bytes) -> Tokens:
    with npy.intact(file.path):
        header = npy.read_header(io.BytesIO(start), file.size)
    if len(header.shape) != 1:
        raise DataError(
            f"{file.path!r} has shape {header.shape}, but a token file has one axis. For rows "
            "that are already cut to length, use jb.Arrays."
        )
    return Tokens(file, header.dtype, header.offset, header.shape[0])


def _from_llmc(file: StoredFile, start: bytes) -> Tokens:
    magic, version, count = struct.unpack("<iiI", start[:12].ljust(12, b"\0"))
    if (magic, version) not in _LLMC_TYPES:
        raise DataError(
            f"{file.path!r} has llm.c's header with the unknown version {version}. Write it again."
        )
    return Tokens(file, np.dtype(_LLMC_TYPES[magic, version]), _START_BYTES, count)


def _from_index(file: StoredFile, index: StoredFile) -> Tokens:
    header = index.read(0, _INDEX_HEADER.size).ljust(_INDEX_HEADER.size, b"\0")
    magic, version, code, sequences, bounds = _INDEX_HEADER.unpack(header)
    sizes_end = _INDEX_HEADER.size + 4 * sequences
    offsets_end = sizes_end + 8 * sequences
    known = (magic, version) == (_INDEX_MAGIC, 1) and code in _INDEX_TYPES
    if not known or index.size < offsets_end + 8 * bounds:
        raise DataError(
            f"{index.path!r} is not a whole Megatron index of version 1. Copy it again, or move "
            f"it away and give the dtype of {file.path!r}."
        )
    dtype = np.dtype(_INDEX_TYPES[code])
    if not sequences:
        return Tokens(file, dtype, 0, 0)
    # The sequences lie end to end, so the last one says where they stop.
    (last_size,) = struct.unpack("<i", index.read(sizes_end - 4, sizes_end))
    (last_offset,) = struct.unpack("<q", index.read(offsets_end - 8, offsets_end))
    return Tokens(file, dtype, 0, last_offset // dtype.itemsize + last_size)


def _headerless(file: StoredFile, start: bytes, dtype: np.dtype | None) -> Tokens:
    for magic, what in _OTHER_FORMATS.items():
        if start.startswith(magic):
            raise DataError(f"{file.path!r} is {what}.")
    if file.path.lower().endswith(_TEXT_SUFFIXES):
        raise DataError(
            f"{file.path!r} is not a token file. Make one with jaxbatch prepare --flat."
        )
    if dtype is None:
        raise DataError(
            f"{file.path!r} has no header and no Megatron .idx beside it, so nothing gives its "
            'type. Pass dtype="uint16", "uint32" or "int64", whichever it was saved as.'
        )
    if file.size % dtype.itemsize:
        raise DataError(
            f"{file.path!r} has {file.size:,} bytes, which is no whole number of {dtype.name} "
            "tokens. Check dtype, or download the file again."
        )
    ids = np.frombuffer(start, dtype)
    if width := _other_width(ids):
        raise DataError(
            f"As {dtype.name}, {file.path!r} begins {ids[:6].tolist()}, which are not token ids. "
            f'Pass dtype="{_NAMES[width]}".'
        )
    return Tokens(file, dtype, 0, file.size // dtype.itemsize)


def _other_width(ids: np.ndarray) -> int | None:
    """Returns the bytes in an id, if `ids` has the wrong size, which a file's size seldom shows.

    Read too narrow, ids alternate with their empty high halves. Read too wide, most are huge or,
    if the vocabulary is small, their high halves are nearly as large as their low ones.
    """

    def read_as(width: int) -> np.ndarray:
        count = ids.nbytes // width
        return np.frombuffer(ids, f"{ids.dtype.byteorder}i{width}".strip("|"), count)

    def fit(width: int, limit: int) -> np.ndarray:
        return (-limit < read_as(width)) & (read_as(width) < limit)

    if ids.itemsize in (2, 4) and fit(8, _MOST_IDS).all():
        return 8 if np.count_nonzero(read_as(8)) >= _FEW_IDS else None
    if ids.itemsize == 2 and np.count_nonzero(read_as(4)) >= _FEW_IDS:
        # High halves of 1 to 3 could be ids too, but not beside many different low ones.
        varied = len(np.unique(read_as(4) & 0xFFFF)) > 16
        return 4 if fit(4, 2**18 if varied else 2**16).all() else None
    if ids.itemsize > 2 and len(ids) >= _FEW_IDS and fit(ids.itemsize, _MOST_IDS).mean() < 0.5:
        return 4 if ids.itemsize == 8 and not _other_width(read_as(4)) else 2
    if ids.itemsize == 4 and len(distinct := np.unique(ids).astype(np.uint32)) >= _FEW_IDS:
        high, low = np.divmod(distinct, 2**16)
        return 2 if np.ptp(high) and np.median(low) < 8 * np.median(high) else None
    return None
