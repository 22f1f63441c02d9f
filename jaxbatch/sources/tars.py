"""A source over WebDataset shards, with random access."""

import functools
import io
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxbatch import arguments
from jaxbatch.casting import is_numeric
from jaxbatch.columns.column import ArrayColumn, BytesColumn, Column, ComputedColumn, DecodedColumn
from jaxbatch.columns.files import concatenate
from jaxbatch.columns.ragged import Ragged, Shape, format_shape, without_time
from jaxbatch.errors import DataError, warn
from jaxbatch.formats.records import tar
from jaxbatch.offsets import Numbers, Offsets
from jaxbatch.progress import Progress
from jaxbatch.sources.core.base import BaseSource
from jaxbatch.sources.core.fingerprints import digest
from jaxbatch.sources.core.protocol import Fields, Request, Rows
from jaxbatch.sources.core.runs import Runs, column_runs
from jaxbatch.storage.buffers import aligned_empty
from jaxbatch.storage.cache import Cache, CacheDir
from jaxbatch.storage.finding import find_files
from jaxbatch.storage.listing import Paths, StorageOptions
from jaxbatch.storage.stored_file import StoredFile
from jaxbatch.threads import thread_map
from jaxbatch.voting import Vote, vote

_SHARDS_AT_ONCE = 8
_LARGE_BYTES = 2**14
_BLOCK_BYTES = 2**22  # how much of a shard `BlockShuffle` keeps together


class Tars(BaseSource):
    """The samples of WebDataset shards: neighbouring members that share a name up to the dot.

    There is a field for each extension, and `name`. `cls` becomes `label`, `npy` an array and
    `txt` text. The others are bytes, or `None` in a sample that lacks them. Arrays that differ in
    size along one axis are a variable-length field.

    Args:
        paths: A `.tar` or `.tar.gz` file, a folder of them, a pattern such as `"train-*.tar"` or
            `"train-{000..099}.tar"`, or a list of these. Each may be a URL.
        cache_bytes: How many bytes of remote or gzipped shards are kept in memory. By default, all
            sources share a quarter of the process's memory.
        cache_dir: The folder that keeps those and each shard's index, `None` for the default, or
            `False` for none.
        storage_options: What fsspec needs to reach a URL, such as credentials.

    Attributes:
        files: The path of each shard.
        names: Each sample's name.
        faults: What is wrong with each sample whose label or array cannot be used, by row.

    >>> import tarfile
    >>> with tarfile.open("shard.tar", "w") as shard:
    ...     shard.add("corpus")
    >>> sample = Tars("shard.tar")[3]
    >>> sample["name"], sample["txt"][:7], len(sample["jpg"])
    ('corpus/3', 'Line 3.', 20003)
    """

    SUFFIXES = (".tar", ".tar.gz", ".tgz")

    def __init__(
        self,
        paths: Paths,
        *,
        cache_bytes: int | None = None,
        cache_dir: CacheDir = None,
        storage_options: StorageOptions = None,
    ) -> None:
        cache = Cache(cache_bytes, cache_dir)
        shards = find_files(paths, storage_options, suffixes=self.SUFFIXES).files
        self.files = tuple(shard.path for shard in shards)
        indexes = _indexes_of(shards, cache)
        self._offsets = Offsets([len(index.names) for index in indexes])
        self._names = tuple(name for index in indexes for name in index.names)
        if not self._names:
            raise DataError(
                f"There are no samples in {arguments.listed(self.files)}. A shard holds files "
                "such as 0001.jpg and 0001.cls."
            )
        extensions = tar.checked_extensions(self.files, (e for i in indexes for e in i.places))
        self._places = {  # each member's offset in its shard and its size, by extension
            extension: np.concatenate(
                [i.places.get(extension, np.full((len(i.names), 2), -1)) for i in indexes]
            )
            for extension in extensions
        }
        row_bytes = sum(int(p[:, 1].sum()) for p in self._places.values()) // len(self._names)
        # A large sample is worth a request. A small one is fetched with its neighbours.
        exact_ranges = row_bytes >= _LARGE_BYTES
        parts = [
            tar.data_column(*pair, cache, exact_ranges)
            for pair in zip(shards, indexes, strict=True)
        ]
        self._faults: dict[int, str] = {}
        self._labels: np.ndarray | None = None
        columns = self._columns_of(parts, indexes)
        blocks: int | Numbers = max(_BLOCK_BYTES // (row_bytes + 1024), 1)
        if any(index.inflated_size is not None for index in indexes):
            blocks = self._offsets.counts[self._offsets.counts > 0]
        # Indexing has downloaded the shards, so reads wait for the store only if they don't fit.
        waits = sum(shard.size for shard in shards if shard.is_remote) > cache.budget.size
        super().__init__(
            columns,
            names=self._names,
            faults=self._faults,
            block_rows=blocks,
            bottleneck="latency" if waits else "memory",
        )
        self._warn_of_dots()

    def __len__(self) -> int:
        return len(self._names)

    def fetch(self, request: Request) -> Fields:
        for row in filter(self._faults.__contains__, request.rows.tolist()):
            raise DataError(self._faults[row])
        return super().fetch(request)

    def locate(self, row: int) -> tuple[str, str]:
        """Returns the path of a row's shard, and the sample's name there."""
        row = arguments.integer("row", row, 0, len(self) - 1)
        return self.files[self._offsets.locate(np.array([row]))[0][0]], self._names[row]

    def runs(self, key: str) -> Runs | None:
        """Returns every row's `"label"` or `"name"`, or its shard's number for `"file"`."""
        if key == "file":
            return Runs(np.arange(len(self.files)), self._offsets.counts)
        column = np.array(self._names, object) if key == "name" else None
        column = self._labels if key == "label" else column
        return None if column is None else column_runs(key, column)

    def fingerprint(self) -> str:
        """Depends on the samples' names and labels, and their members' extensions and sizes."""
        sizes = [places[:, 1] for places in self._places.values()]
        return digest([self._names, self._labels, list(self._places), *sizes])

    def _columns_of(self, shards: list[Column], indexes: list[tar.TarIndex]) -> dict[str, Column]:
        """Makes a column of each extension's members, given the bytes of each shard."""
        data, columns = concatenate(shards), {}
        firsts = Offsets([*map(len, shards)]).edges[:-1].repeat(self._offsets.counts)
        for extension, places in self._places.items():
            column: Column = BytesColumn(data, firsts + places[:, 0], places[:, 1])
            about = (a for i in indexes for a in i.about.get(extension, [None] * len(i.names)))
            if extension == "cls":
                self._labels = self._checked_labels(about)
                continue
            if tar.kind_of(extension) == "npy":
                column = self._arrays(extension, column, about)
            elif tar.kind_of(extension) == "txt":
                decode = functools.partial(self._texts, extension, column)
                column = ComputedColumn(column.shape, column.dtype, decode)
            columns[f".{extension}" if extension in ("name", "label") else extension] = column
        if self._labels is not None:
            columns["label"] = ArrayColumn(self._labels)
        return columns | {"name": ArrayColumn(np.array(self._names, object))}

    def _warn_of_dots(self) -> None:
        """Names a field such as `v2.jpg` if some samples lack it, or such fields outnumber them.

        Then `a.v2` may have been meant as the name.
        """
        dotted = [extension for extension in self._places if "." in extension]
        for extension in dotted:
            rows = np.flatnonzero(self._places[extension][:, 0] >= 0)
            if len(rows) < len(self):
                sign = f"Only {len(rows):,} of the {len(self):,} samples have that field"
            elif len(dotted) > len(self):
                sign = f"There are more such fields ({len(dotted):,}) than samples ({len(self):,})"
            else:
                continue
            path, name = self.locate(int(rows[0]))
            warn(
                f"A sample's name ends at the first dot, so {f'{name}.{extension}'!r} in {path!r} "
                f"is the field {extension!r} of {name!r}. {sign}. If the dot belongs to the name, "
                "rename such files."
            )
            return

    def _checked_labels(self, labels: Iterable[int | None]) -> np.ndarray:
        numbers = np.zeros(len(self), np.int32)
        for row, label in enumerate(labels):
            if label is None or not -(2**31) <= label < 2**31:
                self._blame(row, "cls", "does not hold one whole number of 32 bits")
            else:
                numbers[row] = label
        return numbers

    def _arrays(self, extension: str, members: Column, headers: Iterable[Any]) -> Column:
        """Finds the usual shape. Arrays that have none stay a host field, for `map_rows`."""
        shapes, dtypes = {}, set()
        for row, header in enumerate(headers):
            if header is None or not is_numeric(np.dtype(header[0])):
                self._blame(row, extension, "is not a whole .npy file of numbers")
            else:
                shapes[row] = tuple(header[1])
                dtypes.add(header[0])
        if (shape := _usual_shape(list(shapes.values()))) is None:
            return DecodedColumn(members, _loaded)
        axis = shape.index(None) if None in shape else None
        lengths = None if axis is None else np.zeros(len(self), np.int64)
        for row, own in shapes.items():
            if (own if axis is None else without_time(own, axis)) != shape:
                self._blame(row, extension, f"has shape {own}, not {format_shape(shape)}")
            elif lengths is not None and axis is not None:
                lengths[row] = own[axis]
        dtype = np.result_type(*dtypes).newbyteorder("=")
        stack = functools.partial(_stacked, members, shape, dtype, lengths)
        return ComputedColumn((len(self), *shape), dtype, stack, lengths)

    def _blame(self, row: int, extension: str, fault: str) -> None:
        path, name = self.locate(row)
        fault = fault if self._places[extension][row, 0] >= 0 else "is missing"
        self._faults[row] = f"{f'{name}.{extension}'!r} in {path!r} {fault}. Fix the sample."

    def _texts(self, extension: str, members: Column, rows: Rows) -> np.ndarray:
        texts = members.take(rows)
        for at, data in enumerate(texts):
            try:
                texts[at] = None if data is None else data.decode("utf-8-sig")
            except UnicodeDecodeError as error:
                path, name = self.locate(int(rows[at]))
                raise DataError(
                    f"{f'{name}.{extension}'!r} in {path!r} is not UTF-8 text at byte "
                    f"{error.start:,}. Save it as UTF-8."
                ) from None
        return texts


def _indexes_of(shards: list[StoredFile], cache: Cache) -> list[tar.TarIndex]:
    def index_of(shard: StoredFile) -> tar.TarIndex:
        index = tar.index_of(shard, cache)
        progress.update()
        return index

    with Progress(total=len(shards), desc="Indexing shards") as progress:
        return thread_map(index_of, shards, _SHARDS_AT_ONCE)


def _usual_shape(shapes: list[tuple[int, ...]]) -> Shape | None:
    """Returns the shape of most arrays, with `None` for an axis along which they differ."""
    if not shapes:
        return None
    usual = vote(shapes)
    axes = range(len(usual.winner) if usual.rival is not None else 0)
    votes: list[Vote[Any]] = [usual, *(vote(without_time(s, a) for s in shapes) for a in axes)]
    best = max(votes, key=lambda candidate: candidate.votes)
    return best.winner if best.has_majority else None


def _loaded(members: np.ndarray) -> np.ndarray:
    return np.fromiter((np.load(io.BytesIO(data)) for data in members), object, len(members))


def _stacked(members: Column, shape: Shape, dtype: np.dtype, lengths: Any, rows: Rows) -> Any:
    arrays = [array.astype(dtype, copy=False) for array in _loaded(members.take(rows))]
    if lengths is not None:
        return Ragged(arrays, lengths[rows], shape, dtype)
    return np.stack(arrays, out=aligned_empty((len(arrays), *arrays[0].shape), dtype))
