"""A fixed-size source over stretches of flat token files, for causal language models."""

import dataclasses
import os
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.formats.prepared_folder import check_finished, tokenizers_of
from jaxbatch.formats.token_files import Tokens, find_tokens
from jaxbatch.offsets import Numbers, Offsets
from jaxbatch.sources.base import BaseSource
from jaxbatch.sources.description import Description
from jaxbatch.sources.fingerprints import digest
from jaxbatch.sources.protocol import Fields
from jaxbatch.sources.request import Request
from jaxbatch.storage.buffers import aligned_empty
from jaxbatch.storage.cache import DEFAULT_CACHE_BYTES, Cache, CacheDir
from jaxbatch.storage.finding import find_files
from jaxbatch.storage.listing import Paths, StorageOptions, portable_name
from jaxbatch.storage.spans import spans_of
from jaxbatch.storage.stored_file import Read, StoredFile, read_all
from jaxbatch.threads import thread_map

_MAX_LENGTH = 2**28
_BLOCK_BYTES = 2**21  # long beside the blocks that are fetched, so that few are fetched in part
_FILL_BYTES = 2**18  # what is read into memory at a time, so that the first batch need not wait


class _Memory(NamedTuple):
    """All the files end to end, each padded to whole rows. It is filled as rows are asked for."""

    tokens: np.ndarray
    windows: np.ndarray  # a view of the row that would begin at each token
    block_rows: int
    blocks: Offsets  # of each file
    filled: np.ndarray  # by block


class TokenFile(BaseSource):
    """Cuts files of token ids into rows for `lm_inputs`, and reads them where they lie.

    A row has `tokens`, which are `length + 1` ids in the stored type, and `token_count`, which
    says how many are real. A row's last token is the next row's first, so every token but a
    file's first is a label once. No row spans two files, and each file's last ends in zeros.

    Args:
        paths: nanoGPT's or llm.c's `.bin` files, Megatron's `.bin` with its `.idx`, or one-axis
            `.npy` files: a path, a folder, a pattern or a URL, or a list of these.
        length: The tokens in a model's input.
        dtype: The type in files that have no header.
        cache_bytes: Local files that fit in this are kept in memory as they are read.
        cache_dir, storage_options: Where remote bytes are kept, and fsspec's options.

    Attributes:
        files: The paths, in the order of the rows.
        token_counts: The tokens in each.

    >>> np.arange(1, 7, dtype=np.uint16).tofile("six.bin")
    >>> rows = TokenFile("six.bin", 3, dtype="uint16").read([0, 1])
    >>> rows["tokens"].tolist(), rows["token_count"].tolist()
    ([[1, 2, 3, 4], [4, 5, 6, 0]], [4, 3])
    """

    def __init__(
        self,
        paths: Paths,
        length: int,
        *,
        dtype: DTypeLike | None = None,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
        cache_dir: CacheDir = None,
        storage_options: StorageOptions = None,
    ) -> None:
        self.length = arguments.integer("length", length, 1, _MAX_LENGTH)
        self.counted_by = {"tokens": "token_count"}
        self._cache = Cache(cache_bytes, cache_dir)
        self._parts, self._mark = _open(paths, _integer_type(dtype), storage_options)
        self._tokenizers = tokenizers_of([part.file for part in self._parts])
        self._remote = any(part.file.is_remote for part in self._parts)
        self.files = tuple(part.file.path for part in self._parts)
        self.token_counts = np.array([part.size for part in self._parts], np.int64)
        self._rows = Offsets(-(-np.maximum(self.token_counts - 1, 0) // self.length))
        if not self._rows.total:
            raise DataError(
                f"A row needs two tokens of one file, and {arguments.listed(self.files, 3)} "
                f"has at most {self.token_counts.max()}. Check the path."
            )
        common = np.result_type(*{part.dtype for part in self._parts}).newbyteorder("=")
        self._dtype = common if common.kind in "iu" else np.dtype(np.int64)

    def __len__(self) -> int:
        return self._rows.total

    def fetch(self, request: Request) -> Fields:
        rows, width = request.rows, self.length + 1
        files, within = self._rows.locate(rows)
        counts = np.minimum(self.token_counts[files] - within * self.length, width)
        size = (len(self) * self.length + len(self.files)) * self._dtype.itemsize
        memory = None if self._remote else self._cache.whole("tokens", size, self._make_memory)
        if memory is None:
            tokens = aligned_empty((len(rows), width), self._dtype)
            if counts.min() < width:
                tokens[counts < width] = 0
            self._read(rows, width, tokens.reshape(-1), np.arange(0, tokens.size, width))
        else:
            self._fill(memory, files, within)
            tokens = memory.windows[rows * self.length + files]
        return {"tokens": tokens, "token_count": counts.astype(np.int32)}

    def locate(self, row: int) -> tuple[str, int]:
        """Returns the path of a row's file, and the place of the row's first token in it."""
        row = arguments.integer("row", row, 0, len(self) - 1)
        (file,), (within,) = self._rows.locate(np.array([row]))
        return self.files[file], int(within) * self.length

    def runs(self, key: str) -> tuple[np.ndarray, np.ndarray] | None:
        """Gives each row's `"token_count"`, its `"file"` as a number, and that file's `"name"`."""
        counts = np.diff(self._rows.edges)
        if key == "token_count":  # each file has whole rows, and then its last
            lasts = np.minimum(counts, 1)
            tails = self.token_counts - (counts - 1) * self.length
            values = np.column_stack([np.full_like(tails, self.length + 1), tails])
            return values.ravel(), np.column_stack([counts - lasts, lasts]).ravel()
        if key == "name":
            names = [portable_name(os.path.basename(path)) for path in self.files]
            return np.array(names, object), counts
        return (np.arange(len(counts)), counts) if key == "file" else None

    def fingerprint(self) -> str:
        """Depends on `length` and on each file's count of tokens, so the files may move."""
        return digest([self.length, self.token_counts, *self._mark])

    def describe(self) -> Description:
        return dataclasses.replace(
            super().describe(),
            tokenizers=self._tokenizers,
            block_rows=max(_BLOCK_BYTES // (self.length * self._dtype.itemsize), 1),
            bottleneck="latency" if self._remote else "memory",
        )

    def _make_memory(self) -> _Memory:
        rows = max(_FILL_BYTES // (self.length * self._dtype.itemsize), 1)
        blocks = Offsets(-(-np.diff(self._rows.edges) // rows))
        # Pages that are never written take no memory.
        tokens = np.zeros(len(self) * self.length + len(self.files), self._dtype)
        windows = np.lib.stride_tricks.sliding_window_view(tokens, self.length + 1)
        return _Memory(tokens, windows, rows, blocks, np.zeros(blocks.total, bool))

    def _fill(self, memory: _Memory, files: Numbers, within: Numbers) -> None:
        """Reads the blocks of these rows. Two threads that read one write the same bytes."""
        blocks = memory.blocks.edges[files] + within // memory.block_rows
        if len(missing := blocks[~memory.filled[blocks]]):
            files, own = memory.blocks.locate(np.unique(missing))
            firsts = self._rows.edges[files] + own * memory.block_rows
            width = memory.block_rows * self.length + 1
            self._read(firsts, width, memory.tokens, firsts * self.length + files)
            memory.filled[missing] = True

    def _read(self, rows: Numbers, most: int, out: np.ndarray, places: Numbers) -> None:
        """Copies up to `most` tokens, from where each row begins to its place in `out`."""
        reads, buffer = [], out.view(np.uint8).data
        for number, at, own in self._rows.group(rows):
            file, dtype, offset, size = self._parts[number]
            counts = np.minimum(size - own * self.length, most)
            offsets, sizes = offset + own * self.length * dtype.itemsize, counts * dtype.itemsize
            if dtype == out.dtype:
                spans = spans_of(offsets, places[at] * dtype.itemsize, sizes)
                reads.append(Read(file, buffer, spans))
                continue
            stored = file.read_ranges(offsets, sizes, self._cache).view(dtype)
            for place, part in zip(places[at], np.split(stored, np.cumsum(counts)), strict=False):
                out[place : place + len(part)] = part
        read_all(reads, self._cache)


def _open(
    paths: Paths, dtype: np.dtype | None, options: StorageOptions
) -> tuple[list[Tokens], list[str]]:
    """Also returns the `mark` of the files' order."""
    one = str(paths) if isinstance(paths, str | os.PathLike) else None
    if one and not os.path.exists(one) and os.path.isfile(one + ".idx"):
        paths = one + ".bin"  # Megatron's settings name the pair without an extension
    found, given, mark = find_files(paths, options, suffixes=(".bin", ".npy"), by_number=True)
    indexes = {f.path.removesuffix(".idx") + ".bin": f for f in found if f.path.endswith(".idx")}
    files = [file for file in found if not file.path.endswith(".idx")]
    if alone := indexes.keys() - {file.path for file in files}:
        raise DataError(f"An .idx file holds no tokens. Name {min(alone)!r} too, or in its place.")
    check_finished(given, files)

    def tokens_of(file: StoredFile) -> Tokens:
        return find_tokens(file, dtype, indexes.get(file.path))

    remote = any(file.is_remote for file in files)
    return thread_map(tokens_of, files) if remote else [*map(tokens_of, files)], mark


def _integer_type(dtype: DTypeLike | None) -> np.dtype | None:
    try:
        if dtype is None or np.dtype(dtype).kind in "iu":
            return None if dtype is None else np.dtype(dtype)
    except TypeError:
        pass
    raise ValueError(f'dtype must be an integer type, such as "uint16", but it is {dtype!r}.')
