"""A variable-length source over a folder of `.npy` files, with a label for each frame."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from jaxbatch import arguments
from jaxbatch.columns.column import ArrayColumn
from jaxbatch.columns.files import FileColumn
from jaxbatch.columns.padding import Unread
from jaxbatch.columns.pinned import RowColumn
from jaxbatch.columns.ragged import Shape, format_shape, frame_layout, without_time
from jaxbatch.errors import DataError, SourceError
from jaxbatch.formats.arrays.npy import NpyHeader
from jaxbatch.formats.sequences import features, frame_labels
from jaxbatch.formats.sequences.features import NamedFiles
from jaxbatch.progress import Progress
from jaxbatch.sources.core.base import BaseSource
from jaxbatch.sources.core.fingerprints import digest
from jaxbatch.sources.core.lengths import as_lengths
from jaxbatch.sources.core.protocol import Fields, Request
from jaxbatch.sources.core.runs import Runs, column_runs
from jaxbatch.sources.file_labels import Class, classes_by_folder
from jaxbatch.storage.cache import Cache, CacheDir
from jaxbatch.storage.listing import StorageOptions, StrPath
from jaxbatch.storage.text import checked_encoding
from jaxbatch.storage.urls import is_url
from jaxbatch.threads import MAX_THREADS, thread_map
from jaxbatch.voting import Vote, vote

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
        cache_bytes: If all rows fit in this many bytes, each is kept once it is read. If not, only
            those that had to be fetched or converted are, until they fill it. By default, all
            sources share a quarter of the process's memory.
        cache_dir, storage_options: Where remote files are kept, and fsspec's options.

    Attributes:
        names: Each row's path below `root`, without the extension.
        lengths: Each row's frames, after the stride. A bad file has what its header says, or 0.
        classes: The name of each `label` or else of each frame's id, with `None` for an unused id.
        faults: What is wrong with each bad file, by row.

    Notes:
        - Files of different numeric types are read as one type that holds them all.
        - Text files may have any line ends, and a spreadsheet's quotes and trailing commas. Case
          counts. Blank lines are skipped, unless the count of frames fits better with them, which
          is an error. So is a first line `0` that may be pandas' header: pass `skip_lines`.
        - A mapping may have the name first, a title, a header row and `#` comments. With commas,
          semicolons or tabs it may have more columns, and if several hold numbers, its header must
          call one `id`.
        - A bad file keeps its place in the batches if its header still gives a length. Otherwise
          the other rows are grouped differently, and a state saved before the damage is refused.

    >>> source = NpyFolder("features/", axis=1, labels="groundTruth/", mapping="mapping.txt")
    >>> source.classes
    ('rest', 'walk', 'wave')
    >>> jb.Loader(source, 4, buckets=[64])[0]
    Batch(features=float32[4, 6, 64], labels=int32[4, 64], length=int32[4])
    """

    SUFFIXES = (".npy",)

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
        cache_bytes: int | None = None,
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
            None if mapping is None else frame_labels.ids_of(mapping, encoding, storage_options)
        )
        class_names: Any = None if self._ids is None else frame_labels.names_by_id(self._ids)
        self._files = NamedFiles(root, ".npy", storage_options)
        self._label_files = None if labels is None else NamedFiles(labels, ".txt", storage_options)
        self._remote = is_url(str(root)) or is_url(str(labels))
        self._names = self._files.choose(names, encoding)
        self._label = None
        if label is not None or classes is not None:
            self._names, self._label, class_names = classes_by_folder(
                root, storage_options, label, classes, self._names, chosen=names is not None
            )
        self._faults: dict[int, str] = {}
        self._ids_digest = digest(sorted((self._ids or {}).items()))
        uneven = self._scan(shape)
        if skip_lines is None:
            frame_labels.check_no_header(uneven, encoding)
        shapes = {"features": (self._shape, self._dtype, self._read_features)}
        if labels is not None:
            shapes["labels"] = (None,), np.dtype(np.int32), self._read_labels
        # The labels are small, so they are the first to ask for memory.
        columns = {name: self._column(*shapes[name]) for name in reversed(shapes)}
        self._in_files = None if columns["features"].fits else self._frames_in_files()
        super().__init__(
            {
                **dict(reversed(columns.items())),
                **({} if self._label is None else {"label": ArrayColumn(self._label)}),
            },
            names=self._names,
            classes=class_names,
            faults=self._faults,
            fill={} if labels is None else {"labels": _NO_LABEL},
            bottleneck="latency" if self._remote else "memory",
        )

    def __len__(self) -> int:
        return len(self._names)

    def fetch(self, request: Request) -> Fields:
        """Leaves the features in their files for now, if they do not fit in memory."""
        rows, stored = request.rows, self._in_files
        is_sound = not self._faults or self._faults.keys().isdisjoint(rows.tolist())
        if stored is None or not (request.may_defer and request.wants("features") and is_sound):
            return super().fetch(request)
        lengths = self._lengths[rows].astype(np.int64)
        others = [name for name in self._columns if name != "features" and request.wants(name)]
        unread = Unread(stored, stored.extents.edges[rows], lengths, self._shape)
        return {"features": unread} | self._take_columns(others, rows)

    def runs(self, key: str) -> Runs | None:
        """Gives each row's `"label"`, if the folders are classes."""
        return column_runs(key, self._label) if key == "label" and self._label is not None else None

    def fingerprint(self) -> str:
        """Depends on the names, the shape, the stride, the mapping and any class folders."""
        parts: list[object] = [
            self._names,
            self._shape,
            self._stride,
            sorted((self._ids or {}).items()),
        ]
        parts += [self._skip] if self._skip else []
        return digest(parts if self._label is None else [*parts, self.classes])

    def _each(self, call: Callable[[int], T], rows: Iterable[int]) -> Sequence[T]:
        return thread_map(call, rows, MAX_THREADS if self._remote else 1)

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
                self._faults[row] = str(error)
            bar.update()

        with Progress(total=len(rows), desc=title) as bar:
            self._each(attempt, rows)
        self._faults = dict(sorted(self._faults.items()))
        return dict(sorted(results.items()))

    def _scan(self, shape: Sequence[int | None] | None) -> list[frame_labels.Surplus]:
        """Finds every length and fault that a header or label file shows. Returns uneven files."""
        names, files, axis = self._names, self._files, self._axis
        headers = self._unless_bad(
            lambda row: features.header_of(files.file(names[row])),
            range(len(self)),
            "Reading headers",
        )
        if not headers:
            raise DataError(f"None of the {len(self):,} files can be used. {self._faults[0]}")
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
        for row in self._faults:
            claimed = features.claimed_shape(files, names[row])
            if len(claimed) == len(self._shape):
                length = -(-claimed[axis] // self._stride)
                lengths[row] = length if 0 <= length <= longest else 0
        self._lengths = as_lengths(lengths, len(self))
        self._headers = headers
        dtypes = {headers[row].dtype for row in frames}
        self._dtype = np.result_type(*dtypes or [np.float32]).newbyteorder("=")
        return [uneven[row] for row in sorted(uneven)]

    def _frames(self, row: int, shape: tuple[int, ...]) -> tuple[int, np.ndarray | None]:
        """Returns how many of a file's frames count, and all its labels."""
        name = self._names[row]
        if without_time(shape, self._axis) != self._shape:
            raise DataError(
                f"{self._files.path(name)!r} has shape {shape}, but the files should have "
                f"{format_shape(self._shape)}. Fix or remove it."
            )
        frames = shape[self._axis]
        if self._label_files is None:
            return frames, None
        file, labels = self._label_files.file(name), self._labels_of(row, frames)
        if abs(len(labels) - frames) > self._tolerance or (frames and not len(labels)):
            raise DataError(
                f"{file.path!r} has {len(labels):,} labels, but {self._files.path(name)!r} has "
                f"{frames:,} frames along axis {self._axis}. Fix the files, or raise "
                f"tolerance={self._tolerance}."
            )
        return min(frames, len(labels)), labels

    def _labels_of(self, row: int, frames: int) -> np.ndarray:
        """Returns all the labels in the file of a row whose features have that many frames."""
        file = cast(NamedFiles, self._label_files).file(self._names[row])
        settings = self._encoding, frames + self._tolerance, self._skip

        def read() -> np.ndarray:
            return frame_labels.read_labels(file, self._ids, frames, *settings)

        key = ("frame labels", file.key, self._ids_digest, frames, str(settings))
        return self._cache.get(key, read, persist=True, no_evict=True) if file.is_remote else read()

    def _column(
        self, shape: Shape, dtype: np.dtype, read: Callable[[int], np.ndarray]
    ) -> RowColumn:
        threads = MAX_THREADS if self._remote else 1
        return RowColumn((len(self), *shape), dtype, self._lengths, read, self._cache, threads)

    def _frames_in_files(self) -> FileColumn | None:
        """Returns each row's frames as an extent, if all lie in local files just as they are."""
        (lines, frame), rows = frame_layout(self._shape), len(self)
        good = {row: header for row, header in self._headers.items() if row not in self._faults}

        def is_plain(row: int, header: NpyHeader) -> bool:
            is_whole = lines == 1 or header.shape[self._axis] == self._lengths[row]
            return is_whole and header.dtype == self._dtype and not header.fortran

        if (
            self._remote
            or self._stride > 1
            or not (good and all(map(is_plain, good, good.values())))
        ):
            return None
        offsets, counts, numbers = np.zeros((3, rows), np.int64)
        offsets[[*good]], numbers[[*good]] = [h.offset for h in good.values()], range(len(good))
        counts[[*good]] = self._lengths[[*good]]
        files = [self._files.file(self._names[row]) for row in good]
        layout = offsets, counts * lines, frame, self._dtype
        return FileColumn(files, *layout, self._cache, file_numbers=numbers)

    def _read_features(self, row: int) -> np.ndarray:
        stop = self._kept_frames(row)
        whole = features.load(self._files.file(self._names[row]), self._headers[row], self._cache)
        kept = (slice(None),) * (self._axis % whole.ndim) + (slice(0, stop, self._stride),)
        return np.ascontiguousarray(whole[kept], self._dtype)

    def _read_labels(self, row: int) -> np.ndarray:
        stop = self._kept_frames(row)
        return self._labels_of(row, self._headers[row].shape[self._axis])[: stop : self._stride]

    def _kept_frames(self, row: int) -> int:
        """Returns where a good row's frames stop, before the stride."""
        if row in self._faults:
            raise DataError(self._faults[row])
        return int(self._lengths[row]) * self._stride


def usual_shape(shapes: Mapping[str, tuple[int, ...]], axis: int) -> Shape:
    """Returns the commonest shape but for `axis`, unless that leaves doubt."""

    def votes(axis: int) -> Vote[Shape]:
        return vote(without_time(shape, axis) for shape in shapes.values())

    usual, count, rival, rival_count, has_majority = votes(axis)
    others = [] if has_majority else [a for a in range(len(usual)) if votes(a).votes > count]
    if None in usual and (has_majority or (count > rival_count and not others)):
        return usual
    examples = {
        without_time(shape, axis): f"{p!r} has shape {shape}" for p, shape in shapes.items()
    }
    found = " and ".join(examples[shape] for shape in (usual, rival) if shape is not None)
    remedy = f"axis={others[0]}" if others else "another axis, or the right shape="
    raise DataError(
        f"With time on axis {axis}, the files have no usual shape: {found}. Try {remedy}."
    )


def given_shape(shape: Sequence[int | None], axis: int) -> Shape:
    """Checks a user's `shape`."""
    sizes = tuple(s if s is None else arguments.integer("A size in shape", s, 0) for s in shape)
    if sizes.count(None) != 1 or sizes.index(None) not in (axis, axis + len(sizes)):
        raise ValueError(f"shape must have None at axis {axis} and only there, but it is {sizes}.")
    return sizes
