"""A variable-length source over a folder of `.npy` files, with a label for each frame."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar, cast

import numpy as np

from jaxbatch import arguments
from jaxbatch.errors import DataError, SourceError
from jaxbatch.formats import frame_labels, label_mapping, npy_sequences
from jaxbatch.formats.named_files import NamedFiles
from jaxbatch.progress import Progress
from jaxbatch.sources.base import BaseSource
from jaxbatch.sources.description import Description
from jaxbatch.sources.file_labels import Class, classes_by_folder
from jaxbatch.sources.fingerprints import digest
from jaxbatch.sources.lengths import as_lengths
from jaxbatch.sources.protocol import Fields
from jaxbatch.sources.ragged import Listed, format_shape, without_time
from jaxbatch.sources.request import Request
from jaxbatch.sources.row_cache import FieldLayout, RowCache
from jaxbatch.sources.runs import Runs, column_runs
from jaxbatch.sources.usual_shape import given_shape, usual_shape
from jaxbatch.storage.cache import DEFAULT_CACHE_BYTES, Cache, CacheDir
from jaxbatch.storage.listing import StorageOptions, StrPath
from jaxbatch.storage.text import checked_encoding
from jaxbatch.storage.urls import is_url
from jaxbatch.threads import thread_map

T = TypeVar("T")

_NO_LABEL = -100


class NpyFolder(BaseSource):
    """One sequence from each `.npy` file under a folder, in order of name.

    The fields are `features`, in the file's axis order, and, if asked for, `labels` (`int32`, with
    -100 on padding). A bad file is still a row, so that the loader can raise or mask it.

    Args:
        root: The folder, or its URL. Files of other kinds in it are ignored.
        axis: The files' time axis.
        stride: Keeps every `stride`-th frame, from frame 0.
        labels: A folder with a `NAME.txt` for each `NAME.npy`, holding a line for each frame.
        mapping: A file of `id name` lines, or a dict from name to id. Without it, the labels
            must be whole numbers.
        label: `"folder"` gives each file the class of its top folder, as the field `label`.
        classes: Those folders, in the order to number them. By default, sorted.
        names: The files to use, in this order: a list, or a text file with a name on each line.
        shape: What every file must have, with `None` for time. It defaults to what most have.
        tolerance: By how many frames labels and features may differ. Both are cut to the shorter.
        skip_lines: The lines above the labels in each file, such as a header.
        encoding: That of the text files without a byte-order mark, by default UTF-8.
        cache_bytes: Rows are kept from their first read on, until they fill this many bytes.
        cache_dir, storage_options: Where remote files are kept, and fsspec's options.

    Attributes:
        names: Each row's path below `root`, without the extension.
        lengths: Each row's frames, after the stride. A bad file has what its header says, or 0.
        classes: The name of each `label` or else of each frame's id, with `None` for an unused id.
        faults: What is wrong with each bad file, by row.

    >>> source = NpyFolder("features/", axis=1, labels="groundTruth/", mapping="mapping.txt")
    >>> source.classes
    ('rest', 'walk', 'wave')
    >>> jb.Loader(source, 4, buckets=[64])[0]
    Batch(features=float32[4, 6, 64], labels=int32[4, 64], length=int32[4])
    """

    def __init__(
        self,
        root: StrPath,
        *,
        axis: int = 0,
        stride: int = 1,
        labels: StrPath | None = None,
        mapping: StrPath | Mapping[str, int] | None = None,
        label: str | None = None,
        classes: Sequence[Class] | None = None,
        names: StrPath | Iterable[str] | None = None,
        shape: Sequence[int | None] | None = None,
        tolerance: int = 8,
        skip_lines: int | None = None,
        encoding: str | None = None,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
        cache_dir: CacheDir = None,
        storage_options: StorageOptions = None,
    ) -> None:
        self._axis = arguments.integer("axis", axis, -64, 63)
        self._stride = arguments.integer("stride", stride, 1)
        self._tolerance = arguments.integer("tolerance", tolerance, 0)
        self._skip = 0 if skip_lines is None else arguments.integer("skip_lines", skip_lines, 0)
        self._encoding = checked_encoding(encoding)
        self._cache = Cache(cache_bytes, cache_dir)
        if mapping is not None and labels is None:
            raise ValueError("mapping has no use without labels=, the folder of label files.")
        self._ids = (
            None if mapping is None else label_mapping.ids_of(mapping, encoding, storage_options)
        )
        self.classes: tuple[Class | None, ...] | None
        self.classes = None if self._ids is None else label_mapping.names_by_id(self._ids)
        self._files = NamedFiles(root, ".npy", storage_options)
        self._label_files = None if labels is None else NamedFiles(labels, ".txt", storage_options)
        self._remote = is_url(str(root)) or is_url(str(labels))
        self.names = self._files.choose(names, encoding)
        self._label = None
        if label is not None or classes is not None:
            self.names, self._label, self.classes = classes_by_folder(
                root, storage_options, label, classes, self.names, chosen=names is not None
            )
        self.time_axes = {"features": self._axis} | ({} if labels is None else {"labels": 0})
        self.fill = {} if labels is None else {"labels": _NO_LABEL}
        self.faults: dict[int, str] = {}
        self._ids_digest = digest(sorted((self._ids or {}).items()))
        uneven = self._scan(shape)
        if skip_lines is None:
            frame_labels.check_no_header(uneven, encoding)
        self._steps = int(self.lengths.sum(dtype=np.int64))
        self._layouts = [FieldLayout(self._shape, self._dtype, 0)]
        if labels is not None:
            self._layouts.append(FieldLayout((None,), np.dtype(np.int32), _NO_LABEL))

    def __len__(self) -> int:
        return len(self.names)

    def fetch(self, request: Request) -> Fields:
        rows, layouts = request.rows, self._layouts
        fixed = {} if self._label is None else {"label": self._label[rows]}
        if not any(map(request.wants, self.time_axes)):
            return fixed
        cache = RowCache.within(self._cache, self.lengths, layouts, self._steps)
        kept = cache.has(rows)
        cached = cache.get(rows[kept])
        if kept.all():
            return dict(zip(self.time_axes, cached, strict=True)) | fixed
        found = zip(*cached, strict=True)
        fresh = iter(self._each(lambda row: self._load(row, cache), rows[~kept].tolist()))
        loaded = [next(found if is_kept else fresh) for is_kept in kept.tolist()]
        lengths = self.lengths[rows].astype(np.int64)
        fields = [
            Listed.checked([arrays[at] for arrays in loaded], lengths, layout.shape, layout.dtype)
            for at, layout in enumerate(layouts)
        ]
        return dict(zip(self.time_axes, fields, strict=True)) | fixed

    def runs(self, key: str) -> Runs | None:
        """Gives each row's `"label"`, if the folders are classes."""
        return column_runs(key, self._label) if key == "label" and self._label is not None else None

    def fingerprint(self) -> str:
        """Depends on the names, the shape, the stride, the mapping and any class folders."""
        parts: list[object] = [
            self.names,
            self._shape,
            self._stride,
            sorted((self._ids or {}).items()),
        ]
        parts += [self._skip] if self._skip else []
        return digest(parts if self._label is None else [*parts, self.classes])

    def describe(self) -> Description:
        own = super().describe()
        return dataclasses.replace(own, bottleneck="latency") if self._remote else own

    def _each(self, call: Callable[[int], T], rows: Iterable[int]) -> Sequence[T]:
        return thread_map(call, rows) if self._remote else [call(row) for row in rows]

    def _unless_bad(
        self, call: Callable[[int], T], rows: Sequence[int], title: str
    ) -> dict[int, T]:
        """Returns the result for each row that has one, and notes the others' faults."""
        results = {}

        def attempt(row: int) -> None:
            try:
                results[row] = call(row)
            except SourceError:
                raise
            except DataError as error:
                self.faults[row] = str(error)
            bar.update()

        with Progress(total=len(rows), desc=title) as bar:
            self._each(attempt, rows)
        self.faults = dict(sorted(self.faults.items()))
        return dict(sorted(results.items()))

    def _scan(self, shape: Sequence[int | None] | None) -> list[frame_labels.Surplus]:
        """Finds every length and fault that a header or label file shows. Returns uneven files."""
        names, files, axis = self.names, self._files, self._axis
        headers = self._unless_bad(
            lambda row: npy_sequences.header_of(files.file(names[row])),
            range(len(self)),
            "Reading headers",
        )
        if not headers:
            raise DataError(f"None of the {len(self):,} files can be used. {self.faults[0]}")
        shapes = {files.path(names[row]): header.shape for row, header in headers.items()}
        self._shape = usual_shape(shapes, axis) if shape is None else given_shape(shape, axis)
        uneven = {}

        def check(row: int) -> int:
            count, labels = self._frames(row, headers[row].shape)
            if labels is not None and (extra := len(labels) - headers[row].shape[axis]):
                file = cast(NamedFiles, self._label_files).file(names[row])
                uneven[row] = frame_labels.Surplus(file, extra, len(set(labels[:2])) > 1)
            return count

        frames = self._unless_bad(check, list(headers), "Checking files")
        lengths = np.zeros(len(self), np.int64)
        lengths[list(frames)] = [-(-count // self._stride) for count in frames.values()]
        # A bad file keeps the place that it would have had, unless that would widen the batches.
        longest = lengths.max()
        for row in self.faults:
            claimed = npy_sequences.claimed_shape(files, names[row])
            if len(claimed) == len(self._shape):
                length = -(-claimed[axis] // self._stride)
                lengths[row] = length if 0 <= length <= longest else 0
        self.lengths = as_lengths(lengths, len(self))
        dtypes = {headers[row].dtype for row in frames}
        self._dtype = np.result_type(*dtypes or [np.float32]).newbyteorder("=")
        return [uneven[row] for row in sorted(uneven)]

    def _frames(self, row: int, shape: tuple[int, ...]) -> tuple[int, np.ndarray | None]:
        """Returns how many of a file's frames count, and all its labels."""
        name = self.names[row]
        if without_time(shape, self._axis) != self._shape:
            raise DataError(
                f"{self._files.path(name)!r} has shape {shape}, but the files should have "
                f"{format_shape(self._shape)}. Fix or remove it."
            )
        frames = shape[self._axis]
        if self._label_files is None:
            return frames, None
        file, most = self._label_files.file(name), frames + self._tolerance

        def read() -> np.ndarray:
            return frame_labels.read_labels(
                file, self._ids, frames, self._encoding, most, self._skip
            )

        if file.is_remote:
            key = (
                "frame labels 1",
                file.key,
                self._ids_digest,
                str(self._encoding),
                frames,
                self._skip,
            )
            labels = self._cache.get(key, read, costly=True, single=True)
        else:
            labels = read()
        if abs(len(labels) - frames) > self._tolerance or (frames and not len(labels)):
            raise DataError(
                f"{file.path!r} has {len(labels):,} labels, but {self._files.path(name)!r} has "
                f"{frames:,} frames along axis {self._axis}. Fix the files, or raise "
                f"tolerance={self._tolerance}."
            )
        return min(frames, len(labels)), labels

    def _load(self, row: int, cache: RowCache) -> Sequence[np.ndarray]:
        if row in self.faults:
            raise DataError(self.faults[row])
        whole = npy_sequences.load(self._files.file(self.names[row]), self._cache)
        frames, labels = self._frames(row, whole.shape)
        kept = (slice(None),) * (self._axis % whole.ndim) + (slice(0, frames, self._stride),)
        arrays = [np.ascontiguousarray(whole[kept], self._dtype)]
        arrays += [] if labels is None else [labels[: frames : self._stride]]
        cache.add(row, arrays)
        return arrays
