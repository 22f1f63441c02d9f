"""A variable-length source over a folder of `.npy` files, with a label for each frame."""

import os
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.formats import frame_labels, label_mapping, npy
from jaxbatch.formats.label_lines import clean
from jaxbatch.formats.named_files import NamedFiles
from jaxbatch.progress import Progress
from jaxbatch.sources.access import check_numeric
from jaxbatch.sources.fingerprints import digest
from jaxbatch.sources.lengths import as_lengths
from jaxbatch.sources.protocol import DEFAULT_CACHE_BYTES, Fields, Rows
from jaxbatch.sources.ragged import Listed, Shape, format_shape, without_time
from jaxbatch.sources.row_cache import Kind, RowCache
from jaxbatch.storage.listing import StrPath
from jaxbatch.storage.stamps import check_unchanged, stamp
from jaxbatch.storage.text import checked_encoding
from jaxbatch.voting import Vote, vote

_NO_LABEL = -100


class NpyFolder:
    """One sequence from each `.npy` file under a folder, in order of name.

    The fields are `features`, in the file's axis order, and, if asked for, `labels` (`int32`, with
    -100 on padding). A bad file is still a row, so that the loader can raise or mask it.

    Args:
        root: The folder. Files of other kinds in it are ignored.
        axis: The files' time axis.
        stride: Keeps every `stride`-th frame, from frame 0.
        labels: A folder with a `NAME.txt` for each `NAME.npy`, holding a line for each frame.
        mapping: A file of `id name` lines, or a dict from name to id. Without it, the labels
            must be whole numbers.
        names: The files to use, in this order: a list, or a text file with a name on each line.
        shape: What every file must have, with `None` for time. It defaults to what most have.
        tolerance: By how many frames labels and features may differ. Both are cut to the shorter.
        encoding: That of the text files without a byte-order mark, by default UTF-8.
        cache_bytes: Rows are kept from their first read on, until they fill this many bytes.

    Attributes:
        names: Each row's path below `root`, without the extension.
        lengths: Each row's frames, after the stride. A bad file has what its header says, or 0.
        classes: The name of each id, with `None` for an id that has none.
        faults: What is wrong with each bad file, by row.

    >>> source = NpyFolder("features/", axis=1, labels="groundTruth/", mapping="mapping.txt")
    >>> source.classes
    ('rest', 'walk', 'wave')
    >>> jb.Loader(source, 4, buckets=[64])[0]
    Batch(features=float32[4, 6, 64], labels=int32[4, 64], length=int32[4])
    """

    thread_safe = True

    def __init__(
        self,
        root: StrPath,
        *,
        axis: int = 0,
        stride: int = 1,
        labels: StrPath | None = None,
        mapping: StrPath | Mapping[str, int] | None = None,
        names: StrPath | Iterable[str] | None = None,
        shape: Sequence[int | None] | None = None,
        tolerance: int = 8,
        encoding: str | None = None,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
    ) -> None:
        self._axis = arguments.integer("axis", axis, -64, 63)
        self._stride = arguments.integer("stride", stride, 1)
        self._tolerance = arguments.integer("tolerance", tolerance, 0)
        self._encoding = checked_encoding(encoding)
        budget = arguments.integer("cache_bytes", cache_bytes, 0)
        if mapping is not None and labels is None:
            raise ValueError("mapping has no use without labels=, the folder of label files.")
        self._ids = None if mapping is None else _ids(mapping, encoding)
        self.classes = None if self._ids is None else _classes(self._ids)
        self._files = NamedFiles(root, ".npy")
        self._label_files = None if labels is None else NamedFiles(labels, ".txt")
        self.names = self._files.choose(names, encoding)
        self._stamps = [[stamp(path) for path in self._paths(row)] for row in range(len(self))]
        self.time_axes = {"features": self._axis} | ({} if labels is None else {"labels": 0})
        self.fill = {} if labels is None else {"labels": _NO_LABEL}
        self.faults: dict[int, str] = {}
        self._scan(shape)
        self._kinds = [Kind(self._shape, self._dtype, 0)]
        self._kinds += [] if labels is None else [Kind((None,), np.dtype(np.int32), _NO_LABEL)]
        self._cache = RowCache(self.lengths, self._kinds, budget)

    def __len__(self) -> int:
        return len(self.names)

    def read(self, rows: Rows) -> Fields:
        """Returns the given rows, unpadded."""
        kept = self._cache.has(rows)
        cached = self._cache.get(rows[kept])
        if kept.all():
            return dict(zip(self.time_axes, cached, strict=True))
        found = zip(*cached, strict=True)
        pairs = zip(rows.tolist(), kept.tolist(), strict=True)
        loaded = [next(found) if is_kept else self._load(row) for row, is_kept in pairs]
        lengths = self.lengths[rows].astype(np.int64)
        return {
            name: Listed.checked([arrays[at] for arrays in loaded], lengths, kind.shape, kind.dtype)
            for at, (name, kind) in enumerate(zip(self.time_axes, self._kinds, strict=True))
        }

    def fingerprint(self) -> str:
        """Depends on the names, the shape, the stride and the mapping."""
        return digest([self.names, self._shape, self._stride, sorted((self._ids or {}).items())])

    def _scan(self, shape: Sequence[int | None] | None) -> None:
        """Finds every length and every fault that shows in a header or in a label file."""
        headers = {}
        for row in Progress(range(len(self)), desc="Reading headers"):
            try:
                headers[row] = _header(self._files.path(self.names[row]))
            except DataError as error:
                self.faults[row] = str(error)
        if not headers:
            raise DataError(f"None of the {len(self):,} files can be used. {self.faults[0]}")
        shapes = {self._files.path(self.names[row]): h.shape for row, h in headers.items()}
        self._shape = _usual(shapes, self._axis) if shape is None else _given(shape, self._axis)
        lengths, dtypes = np.zeros(len(self), np.int64), set()
        for row, header in Progress(headers.items(), desc="Checking files"):
            try:
                frames, _ = self._frames(row, header.shape)
            except DataError as error:
                self.faults[row] = str(error)
            else:
                lengths[row] = -(-frames // self._stride)
                dtypes.add(header.dtype)
        # A bad file keeps the place that it would have had, unless that would widen the batches.
        longest = lengths.max()
        for row in self.faults:
            claimed = npy.claimed_shape(self._files.path(self.names[row]))
            if len(claimed) == len(self._shape):
                length = -(-claimed[self._axis] // self._stride)
                lengths[row] = length if 0 <= length <= longest else 0
        self.lengths = as_lengths(lengths, len(self))
        self._dtype = np.result_type(*dtypes or [np.float32]).newbyteorder("=")

    def _frames(self, row: int, shape: tuple[int, ...]) -> tuple[int, np.ndarray | None]:
        """Returns how many of a file's frames count, and their labels."""
        name = self.names[row]
        if without_time(shape, self._axis) != self._shape:
            raise DataError(
                f"{self._files.path(name)!r} has shape {shape}, but the files should have "
                f"{format_shape(self._shape)}. Fix or remove it."
            )
        frames = shape[self._axis]
        if self._label_files is None:
            return frames, None
        path, label_path = self._files.path(name), self._label_files.path(name)
        labels = frame_labels.read_labels(
            label_path, self._ids, frames, self._encoding, frames + self._tolerance
        )
        if abs(len(labels) - frames) > self._tolerance or (frames and not len(labels)):
            raise DataError(
                f"{label_path!r} has {len(labels):,} labels, but {path!r} has {frames:,} frames "
                f"along axis {self._axis}. Fix the files, or raise tolerance={self._tolerance}."
            )
        return min(frames, len(labels)), labels[:frames]

    def _paths(self, row: int) -> list[str]:
        return [files.path(self.names[row]) for files in (self._files, self._label_files) if files]

    def _load(self, row: int) -> list[np.ndarray]:
        if row in self.faults:
            raise DataError(self.faults[row])
        paths = self._paths(row)
        try:
            whole = npy.load(paths[0])
            frames, labels = self._frames(row, whole.shape)
        finally:  # a file that no longer reads is a changed one too, and must not be masked
            for path, earlier in zip(paths, self._stamps[row], strict=True):
                check_unchanged(path, earlier)
        kept = (slice(None),) * (self._axis % whole.ndim) + (slice(0, frames, self._stride),)
        arrays = [np.ascontiguousarray(whole[kept], self._dtype)]
        arrays += [] if labels is None else [labels[:: self._stride]]
        self._cache.add(row, arrays)
        return arrays


def _header(path: str) -> npy.Header:
    header = npy.header_of(path)
    try:
        check_numeric("features", header.dtype)
    except TypeError:
        raise DataError(
            f"{path!r} holds {header.dtype}, which a device cannot hold. Save it as numbers."
        ) from None
    return header


def _usual(shapes: Mapping[str, tuple[int, ...]], axis: int) -> Shape:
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


def _given(shape: Sequence[int | None], axis: int) -> Shape:
    sizes = tuple(s if s is None else arguments.integer("A size in shape", s, 0) for s in shape)
    if sizes.count(None) != 1 or sizes.index(None) not in (axis, axis + len(sizes)):
        raise ValueError(f"shape must have None at axis {axis} and only there, but it is {sizes}.")
    return sizes


def _ids(mapping: StrPath | Mapping[str, int], encoding: str | None) -> dict[str, int]:
    if isinstance(mapping, str | os.PathLike):
        return label_mapping.read_mapping(mapping, encoding)
    if not (isinstance(mapping, Mapping) and mapping and all(isinstance(n, str) for n in mapping)):
        raise TypeError(f"mapping must be a path or a dict from name to id, not {mapping!r:.80}.")
    most = label_mapping.MAX_ID - 1
    return {
        clean(name): arguments.integer(f"The id of {name!r}", number, 0, most)
        for name, number in mapping.items()
    }


def _classes(ids: Mapping[str, int]) -> tuple[str | None, ...]:
    names = {number: name for name, number in reversed(list(ids.items()))}  # the first one wins
    return tuple(names.get(number) for number in range(max(names) + 1))
