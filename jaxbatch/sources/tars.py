"""A source over WebDataset shards, with random access."""

import collections
import dataclasses
import io
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxbatch import arguments
from jaxbatch.casting import is_numeric
from jaxbatch.errors import DataError, warn
from jaxbatch.formats import tar
from jaxbatch.offsets import Offsets
from jaxbatch.progress import Progress
from jaxbatch.sources.base import BaseSource
from jaxbatch.sources.description import Description
from jaxbatch.sources.fingerprints import digest
from jaxbatch.sources.protocol import Fields
from jaxbatch.sources.ragged import Listed, Shape, format_shape, without_time
from jaxbatch.sources.request import Request
from jaxbatch.sources.runs import Runs, column_runs
from jaxbatch.storage.buffers import aligned_empty
from jaxbatch.storage.cache import DEFAULT_CACHE_BYTES, Cache, CacheDir
from jaxbatch.storage.finding import find_files
from jaxbatch.storage.listing import Paths, StorageOptions
from jaxbatch.storage.stored_file import StoredFile
from jaxbatch.threads import thread_map
from jaxbatch.voting import Vote, vote

_SHARDS_AT_ONCE = 8
_LARGE_BYTES = 2**14
_MOST_FIELDS = 1000
_BLOCK_BYTES = 2**22  # how much of a shard `BlockShuffle` keeps together


class Tars(BaseSource):
    """The samples of WebDataset shards: neighbouring members that share a name up to the dot.

    There is a field for each extension, and `name`. `cls` becomes `label`, `npy` an array and
    `txt` text. The others are bytes, or `None` in a sample that lacks them. Arrays that differ in
    size along one axis are a variable-length field.

    Args:
        paths: A `.tar` or `.tar.gz` file, a folder of them, a pattern such as `"train-*.tar"` or
            `"train-{000..099}.tar"`, or a list of these. Each may be a URL.
        cache_bytes: How many bytes of remote or gzipped shards are kept in memory.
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

    def __init__(
        self,
        paths: Paths,
        *,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
        cache_dir: CacheDir = None,
        storage_options: StorageOptions = None,
    ) -> None:
        self._cache = Cache(cache_bytes, cache_dir)
        suffixes = (".tar", ".tar.gz", ".tgz")
        self._shards = find_files(paths, storage_options, suffixes=suffixes).files
        self.files = tuple(shard.path for shard in self._shards)
        tables = self._read_indexes()
        self._gzipped = [table.gzipped for table in tables]
        self._offsets = Offsets([len(table.names) for table in tables])
        self.names = tuple(name for table in tables for name in table.names)
        if not self.names:
            raise DataError(
                f"There are no samples in {arguments.listed(self.files)}. A shard holds files "
                "such as 0001.jpg and 0001.cls."
            )
        self.faults: dict[int, str] = {}
        self.time_axes: dict[str, int] = {}
        self.lengths: dict[str, np.ndarray] = {}
        self._labels: np.ndarray | None = None
        self._arrays: dict[str, tuple[Shape, np.dtype]] = {}
        self._places = {}  # each member's offset and size, by extension
        for extension in _checked_extensions(
            self.files, (e for table in tables for e in table.places)
        ):
            self._places[extension] = np.concatenate([t.places[extension] for t in tables])
            if extension == "cls":
                self._settle_labels([about for t in tables for about in t.about[extension]])
            elif tar.kind_of(extension) == "npy":
                self._settle_arrays(extension, [a for t in tables for a in t.about[extension]])
        self._row_bytes = sum(int(p[:, 1].sum()) for p in self._places.values()) // len(self)
        self._warn_of_dots()

    def __len__(self) -> int:
        return len(self.names)

    def fetch(self, request: Request) -> Fields:
        rows = request.rows.tolist()
        if bad := [row for row in rows if row in self.faults]:
            raise DataError(self.faults[bad[0]])
        shards = self._offsets.locate(request.rows)[0].tolist()
        extensions = [e for e in self._places if e != "cls" and request.wants(_field(e))]
        wanted = {
            (extension, at): (self._shards[shard], self._gzipped[shard], offset, size)
            for extension in extensions
            for at, (shard, (offset, size)) in enumerate(
                zip(shards, self._places[extension][request.rows].tolist(), strict=True)
            )
            if offset >= 0
        }
        data = tar.read_members([*wanted.values()], self._cache, self._row_bytes >= _LARGE_BYTES)
        found = dict(zip(wanted, data, strict=True))
        fields: Fields = {}
        for extension in extensions:
            members = [found.get((extension, at)) for at in range(len(rows))]
            fields[_field(extension)] = self._column(extension, members, rows)
        if self._labels is not None:
            fields["label"] = self._labels[request.rows]
        return fields | {"name": np.array([self.names[row] for row in rows], object)}

    def describe(self) -> Description:
        blocks: int | np.ndarray = max(_BLOCK_BYTES // (self._row_bytes + 1024), 1)
        if any(self._gzipped):
            counts = np.diff(self._offsets.edges)
            blocks = counts[counts > 0]
        # Indexing has downloaded the shards, so reads wait for the store only if they don't fit.
        waits = sum(shard.size for shard in self._shards if shard.is_remote) > self._cache.budget
        return dataclasses.replace(
            super().describe(), block_rows=blocks, bottleneck="latency" if waits else "memory"
        )

    def locate(self, row: int) -> tuple[str, str]:
        """Returns the path of a row's shard, and the sample's name there."""
        row = arguments.integer("row", row, 0, len(self) - 1)
        return self.files[self._offsets.locate(np.array([row]))[0][0]], self.names[row]

    def runs(self, key: str) -> Runs | None:
        """Returns every row's `"label"` or `"name"`, or its shard's number for `"file"`."""
        if key == "file":
            return Runs(np.arange(len(self.files)), np.diff(self._offsets.edges))
        column = np.array(self.names, object) if key == "name" else None
        column = self._labels if key == "label" else column
        return None if column is None else column_runs(key, column)

    def fingerprint(self) -> str:
        """Depends on the samples' names and labels, and their members' extensions and sizes."""
        sizes = [places[:, 1] for places in self._places.values()]
        return digest([self.names, self._labels, list(self._places), *sizes])

    def _read_indexes(self) -> list["_Table"]:
        with Progress(total=len(self._shards), desc="Indexing shards") as progress:

            def table_of(shard: StoredFile) -> _Table:
                table = _Table(shard.path, tar.index_of(shard, self._cache))
                progress.update()
                return table

            return thread_map(table_of, self._shards, _SHARDS_AT_ONCE)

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

    def _settle_labels(self, labels: list[int | None]) -> None:
        self._labels = np.zeros(len(self), np.int32)
        for row, label in enumerate(labels):
            if label is None or not -(2**31) <= label < 2**31:
                self._blame(row, "cls", "does not hold one whole number of 32 bits")
            else:
                self._labels[row] = label

    def _settle_arrays(self, extension: str, headers: list[tuple[str, list[int]] | None]) -> None:
        """Finds the usual shape. Arrays that have none stay a host field, for `map_rows`."""
        shapes, dtypes = {}, set()
        for row, header in enumerate(headers):
            if header is None or not is_numeric(np.dtype(header[0])):
                self._blame(row, extension, "is not a whole .npy file of numbers")
            else:
                shapes[row] = tuple(header[1])
                dtypes.add(header[0])
        if not shapes:
            return
        usual = vote(shapes.values())
        axes = range(len(usual.winner) if usual.rival is not None else 0)
        votes: list[Vote[Any]] = [usual]
        votes += [vote(without_time(own, axis) for own in shapes.values()) for axis in axes]
        best = max(votes, key=lambda candidate: candidate.votes)
        if not best.has_majority:
            return
        shape: Shape = best.winner
        self._arrays[extension] = shape, np.result_type(*dtypes).newbyteorder("=")
        if None in shape:
            self.time_axes[extension] = shape.index(None)
            self.lengths[extension] = np.zeros(len(self), np.int64)
        axis = self.time_axes.get(extension)
        for row, own in shapes.items():
            if (own if axis is None else without_time(own, axis)) != shape:
                self._blame(row, extension, f"has shape {own}, not {format_shape(shape)}")
            elif axis is not None:
                self.lengths[extension][row] = own[axis]

    def _blame(self, row: int, extension: str, fault: str) -> None:
        path, name = self.locate(row)
        fault = fault if self._places[extension][row, 0] >= 0 else "is missing"
        self.faults[row] = f"{f'{name}.{extension}'!r} in {path!r} {fault}. Fix the sample."

    def _column(self, extension: str, members: list[bytes | None], rows: list[int]) -> Any:
        kind, values = tar.kind_of(extension), np.empty(len(members), object)
        for at, data in enumerate(members):
            if data is not None and kind == "npy":
                values[at] = np.load(io.BytesIO(data))
            else:
                is_text = data is not None and kind == "txt"
                values[at] = self._text(data, extension, rows[at]) if is_text else data
        if extension not in self._arrays:
            return values
        shape, dtype = self._arrays[extension]
        arrays = [array.astype(dtype, copy=False) for array in values]
        if None in shape:
            return Listed.checked(arrays, self.lengths[extension][rows], shape, dtype)
        return np.stack(arrays, out=aligned_empty((len(arrays), *arrays[0].shape), dtype))

    def _text(self, data: Any, extension: str, row: int) -> str:
        try:
            return data.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            path, name = self.locate(row)
            raise DataError(
                f"{f'{name}.{extension}'!r} in {path!r} is not UTF-8 text at byte {error.start:,}. "
                "Save it as UTF-8."
            ) from None


class _Table:
    """A shard's index in columns. An extension that a sample lacks has the offset -1."""

    def __init__(self, path: str, index: tar.Index) -> None:
        _checked_extensions(
            [path], (extension for _, members in index.samples for extension in members)
        )
        self.gzipped, self.names = index.gzipped, [name for name, _ in index.samples]
        count = len(self.names)
        self.places: dict[str, np.ndarray] = collections.defaultdict(
            lambda: np.full((count, 2), -1, np.int64)
        )
        self.about: dict[str, list[Any]] = collections.defaultdict(lambda: [None] * count)
        for row, (_, members) in enumerate(index.samples):
            for extension, (offset, size, about) in members.items():
                self.places[extension][row] = offset, size
                self.about[extension][row] = about


def _checked_extensions(paths: Iterable[str], extensions: Iterable[str]) -> list[str]:
    """Returns the distinct extensions in order, unless too many: each takes memory in every row."""
    if len(found := sorted(set(extensions))) > _MOST_FIELDS:
        raise DataError(
            f"The members of {arguments.listed(paths, 3)} have {len(found):,} extensions, such as "
            f"{arguments.listed(found, 3)}, and the limit is {_MOST_FIELDS:,}. A sample's name "
            "ends at the first dot, so rename the files that have dots in their names."
        )
    return found


def _field(extension: str) -> str:
    return f".{extension}" if extension in ("name", "label") else extension
