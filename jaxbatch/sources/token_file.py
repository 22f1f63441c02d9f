"""A fixed-size source over stretches of flat token files, for causal language models."""

import os

import numpy as np
from numpy.typing import DTypeLike

from jaxbatch import arguments
from jaxbatch.columns.files import FileColumn, WindowColumn, concatenate
from jaxbatch.columns.pinned import pinned_if_local
from jaxbatch.errors import DataError
from jaxbatch.formats.tokens.flat_files import Tokens, find_tokens
from jaxbatch.formats.tokens.prepared_folder import check_finished, tokenizers_of
from jaxbatch.sources.core.base import BaseSource
from jaxbatch.sources.core.fingerprints import digest
from jaxbatch.sources.core.protocol import Fields, Request
from jaxbatch.storage.cache import Cache, CacheDir
from jaxbatch.storage.finding import find_files
from jaxbatch.storage.listing import Paths, StorageOptions, portable_name
from jaxbatch.storage.stored_file import StoredFile
from jaxbatch.threads import MAX_THREADS, thread_map

_MAX_LENGTH = 2**28
_BLOCK_BYTES = 2**21  # long beside the blocks that are fetched, so that few are fetched in part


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
        cache_bytes: Local files that fit in this are kept in memory as they are read. By default,
            all sources share a quarter of the process's memory.
        cache_dir, storage_options: Where remote bytes are kept, and fsspec's options.

    Attributes:
        files: The paths, in the order of the rows.
        token_counts: The tokens in each.

    Notes:
        - A size that does not fit the type or the header is an error, as is a `dtype` that
          contradicts the header or plainly misreads the ids.
        - `split(source, 0.01, by="file")` keeps each file whole.
        - Joined with sources of `input_ids`, a row becomes its first `length` tokens, so a file
          whose last row is full loses its final token.

    >>> np.arange(1, 7, dtype=np.uint16).tofile("six.bin")
    >>> rows = TokenFile("six.bin", 3, dtype="uint16").read([0, 1])
    >>> rows["tokens"].tolist(), rows["token_count"].tolist()
    ([[1, 2, 3, 4], [4, 5, 6, 0]], [4, 3])
    """

    SUFFIXES = (".bin", ".npy")

    def __init__(
        self,
        paths: Paths,
        length: int,
        *,
        dtype: DTypeLike | None = None,
        cache_bytes: int | None = None,
        cache_dir: CacheDir = None,
        storage_options: StorageOptions = None,
    ) -> None:
        self.length = arguments.integer("length", length, 1, _MAX_LENGTH)
        cache = Cache(cache_bytes, cache_dir)
        parts, self._mark = _open(paths, _integer_type(dtype), storage_options)
        self.files = tuple(part.file.path for part in parts)
        self.token_counts = np.array([part.size for part in parts], np.int64)
        counts = -(-np.maximum(self.token_counts - 1, 0) // self.length)
        if not counts.any():
            raise DataError(
                f"A row needs two tokens of one file, and {arguments.listed(self.files, 3)} "
                f"has at most {self.token_counts.max()}. Check the path."
            )
        common = np.result_type(*{part.dtype for part in parts}).newbyteorder("=")
        stored = [FileColumn([p.file], [p.offset], [p.size], (), p.dtype, cache) for p in parts]
        tokens = concatenate(stored, common if common.kind in "iu" else np.dtype(np.int64))
        self._rows = WindowColumn(tokens, self.token_counts, counts, self.length + 1, self.length)
        super().__init__(
            {"tokens": pinned_if_local(self._rows, cache, counts)},
            counted_by={"tokens": "token_count"},
            tokenizers=tokenizers_of([part.file for part in parts]),
            block_rows=max(_BLOCK_BYTES // (self.length * tokens.dtype.itemsize), 1),
        )

    def fetch(self, request: Request) -> Fields:
        counts = self._rows.filled(request.rows, self._rows.windows.locate(request.rows)[0])
        return super().fetch(request) | {"token_count": counts.astype(np.int32)}

    def locate(self, row: int) -> tuple[str, int]:
        """Returns the path of a row's file, and the place of the row's first token in it."""
        row = arguments.integer("row", row, 0, len(self) - 1)
        (file,), (within,) = self._rows.windows.locate(np.array([row]))
        return self.files[file], int(within) * self.length

    def runs(self, key: str) -> tuple[np.ndarray, np.ndarray] | None:
        """Gives each row's `"token_count"`, its `"file"` as a number, and that file's `"name"`."""
        counts = self._rows.windows.counts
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


def _open(
    paths: Paths, dtype: np.dtype | None, options: StorageOptions
) -> tuple[list[Tokens], list[str]]:
    """Also returns the `mark` of the files' order."""
    one = str(paths) if isinstance(paths, str | os.PathLike) else None
    if one and not os.path.exists(one) and os.path.isfile(one + ".idx"):
        paths = one + ".bin"  # Megatron's settings name the pair without an extension
    found, given, mark = find_files(paths, options, suffixes=TokenFile.SUFFIXES, by_number=True)
    indexes = {f.path.removesuffix(".idx") + ".bin": f for f in found if f.path.endswith(".idx")}
    files = [file for file in found if not file.path.endswith(".idx")]
    if alone := indexes.keys() - {file.path for file in files}:
        raise DataError(f"An .idx file holds no tokens. Name {min(alone)!r} too, or in its place.")
    check_finished(given, files)

    def tokens_of(file: StoredFile) -> Tokens:
        return find_tokens(file, dtype, indexes.get(file.path))

    remote = any(file.is_remote for file in files)
    return thread_map(tokens_of, files, MAX_THREADS if remote else 1), mark


def _integer_type(dtype: DTypeLike | None) -> np.dtype | None:
    try:
        if dtype is None or np.dtype(dtype).kind in "iu":
            return None if dtype is None else np.dtype(dtype)
    except TypeError:
        pass
    raise ValueError(f'dtype must be an integer type, such as "uint16", but it is {dtype!r}.')
