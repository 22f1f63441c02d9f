"""Opens and checks token shards of any format version, and reads their instances."""

import functools
from collections.abc import Callable, Iterable, Sequence

import h5py
import numpy as np
from jaxtyping import Bool, Int32, Int64, Integer

from jaxbatch.columns.column import ArrayColumn, Column, ComputedColumn
from jaxbatch.columns.files import concatenate
from jaxbatch.columns.ragged import Packed
from jaxbatch.errors import DataError
from jaxbatch.formats.arrays import hdf5
from jaxbatch.formats.arrays.hdf5 import member_of
from jaxbatch.formats.arrays.hdf5_dataset import Hdf5Array
from jaxbatch.formats.tokens import shard_format
from jaxbatch.formats.tokens.shard_format import MAX_ID
from jaxbatch.offsets import Numbers, Offsets
from jaxbatch.permutation import MAX_SIZE
from jaxbatch.storage.cache import Cache
from jaxbatch.storage.stored_file import StoredFile, unchanged

_BLOCK = 2**20


class Shard:
    """A shard's index, in memory, and the columns that it points into.

    Attributes:
        files: The shard, and all the files that its links lead to.
        ids, positions, labels: The token ids, the masked positions, and the original ids there.
        starts, lengths: Each instance's range in `ids`.
        target_starts, target_counts: Its range in the other two.
        segment_a_lengths: Where its token type 1 begins.
        largest_target: The largest original id at a masked position, or -1.
    """

    def __init__(self, stored: StoredFile, cache: Cache) -> None:
        try:
            with unchanged([stored]), hdf5.opened(stored, cache) as file:
                found = {name: _dataset(stored, file, name) for name in _names(file)}
                arrays = {name: Hdf5Array(stored, name, found[name], cache) for name in found}
                self.files = tuple({f.path: f for a in arrays.values() for f in a.files}.values())
                with unchanged(self.files):
                    self._read_index(*found.values())
        except _Malformed as problem:
            raise DataError(f"{stored.path!r} is not a usable token shard: {problem}.") from None
        self.ids = arrays[shard_format.SEQUENCES]
        self.positions = arrays[shard_format.MASKED_LM_POSITIONS]
        self.labels = arrays[shard_format.MASKED_LM_LABEL_IDS]

    def block_rows(self) -> Numbers:
        """Returns how many instances begin in each block of tokens."""
        blocks = self.starts // (self.ids.block_rows or _BLOCK)
        return np.diff(np.flatnonzero(np.diff(blocks, prepend=-1)), append=len(blocks))

    def _read_index(self, *datasets: h5py.Dataset) -> None:
        ids, offsets, firsts, positions, labels, target_offsets = datasets
        for one, other in ((offsets, firsts), (offsets, target_offsets), (positions, labels)):
            if len(one) != len(other):
                raise _Malformed(
                    f"{one.name} has {len(one):,} entries, but {other.name} has {len(other):,}. "
                    "Write it again"
                )
        self.starts, self.lengths = _ranges(offsets, ids)
        self.target_starts, self.target_counts = _ranges(target_offsets, labels)
        self.segment_a_lengths = np.clip(firsts[()].astype(np.float64), 0, self.lengths).astype(
            np.int32
        )
        blocks = (labels[at : at + _BLOCK] for at in range(0, len(labels), _BLOCK))
        self.largest_target = max((int(block.max()) for block in blocks), default=-1)


class Instances:
    """The instances of several shards, one shard after another.

    Attributes:
        shards: Numbers the instances.
        linked: The shards, and all the files that their links lead to.
        lengths, segment_a_lengths, target_counts: As in `Shard`.
        block_rows: The instances in each block, if any shard is compressed.
        columns: `input_ids` and, if any instance has masked positions, `mlm_targets`.
    """

    def __init__(self, shards: Sequence[Shard]) -> None:
        def joined(name: str) -> np.ndarray:
            return np.concatenate([getattr(shard, name) for shard in shards])

        self.shards = Offsets([len(shard.lengths) for shard in shards])
        self._paths = [shard.files[0].path for shard in shards]
        self.linked = [file for shard in shards for file in shard.files]
        self.lengths, self.target_counts = joined("lengths"), joined("target_counts")
        self.segment_a_lengths = joined("segment_a_lengths")
        self._ids, firsts = _joined([shard.ids for shard in shards])
        self._starts = joined("starts") + firsts.repeat(self.shards.counts)
        self._labels, firsts = _joined([shard.labels for shard in shards])
        self._target_starts = joined("target_starts") + firsts.repeat(self.shards.counts)
        self._positions = _joined([shard.positions for shard in shards])[0]
        self.block_rows = None
        if any(shard.ids.block_rows for shard in shards):
            self.block_rows = np.concatenate([shard.block_rows() for shard in shards])
        self._is_wide = not np.can_cast(self._ids.dtype, np.uint16)
        self.columns = {"input_ids": self._column("i4" if self._is_wide else "u2", self._read_ids)}
        if (largest := max(shard.largest_target for shard in shards)) >= 0:
            dtype = "u2" if largest < 2**16 - 1 else "u4"
            self.columns["mlm_targets"] = self._column(dtype, self._read_targets)
            self.columns["mlm_targets"].starts = self.columns["input_ids"].starts  # to save memory

    def locate(self, row: int) -> tuple[str, int]:
        """Returns the path of an instance's shard, and its number there."""
        (shard,), (instance,) = self.shards.locate(np.array([row]))
        return self._paths[shard], int(instance)

    def _column(self, dtype: str, read: Callable[[np.dtype, Numbers], Packed]) -> Column:
        read_rows = functools.partial(read, np.dtype(dtype))
        column = ComputedColumn((len(self.lengths), None), np.dtype(dtype), read_rows, self.lengths)
        column.bottleneck = self._ids.bottleneck
        return column

    def _read_ids(self, dtype: np.dtype, rows: Numbers) -> Packed:
        lengths = self.lengths[rows].astype(np.int64)
        ids = self._ids.read(self._starts[rows], lengths)
        if self._is_wide:
            self._check(rows, lengths, _outside(ids))
        return Packed.end_to_end(ids.astype(dtype, copy=False), lengths)

    def _read_targets(self, dtype: np.dtype, rows: Numbers) -> Packed:
        """Lays the original ids out beside the tokens: 1 more at masked positions, and else 0."""
        lengths, counts = (a[rows].astype(np.int64) for a in (self.lengths, self.target_counts))
        positions = self._positions.read(self._target_starts[rows], counts).astype(np.int64)
        labels = self._labels.read(self._target_starts[rows], counts).astype(np.int64)
        is_outside = (positions < 0) | (positions >= lengths.repeat(counts))
        self._check(rows, counts, is_outside | _outside(labels))
        targets = np.zeros(lengths.sum(), dtype)
        targets[(lengths.cumsum() - lengths).repeat(counts) + positions] = labels + 1
        return Packed.end_to_end(targets, lengths)

    def _check(self, rows: Numbers, counts: Numbers, bad: Bool[np.ndarray, " total"]) -> None:
        """Takes a flag for each value of these instances, which have `counts` values each."""
        if bad.any():
            path, instance = self.locate(int(rows.repeat(counts)[bad.argmax()]))
            raise DataError(
                f"Instance {instance} of {path!r} has a masked position outside its tokens, or an "
                "id below 0 or above 2**31 - 1. Write the shard again."
            )


def _joined(parts: Sequence[Column]) -> tuple[Column, Numbers]:
    """Returns one dataset of all shards, and where each shard's values begin in it."""
    firsts = Offsets([len(part) for part in parts]).edges[:-1]
    if not (filled := [part for part in parts if len(part)]):  # An empty one may have any type.
        return ArrayColumn(np.zeros(0, np.uint16)), firsts
    dtype = np.result_type(*{part.dtype for part in filled})
    return concatenate(filled, dtype if dtype.kind in "iu" else np.dtype(np.int64)), firsts


class _Malformed(Exception):
    """Not a `ValueError`, which would be taken for one of h5py's."""


def _names(file: h5py.File) -> Iterable[str]:
    """Returns the datasets that a shard of the file's version has."""
    version = np.asarray(file.attrs.get(shard_format.VERSION_ATTRIBUTE, 0)).tolist()
    if version not in range(shard_format.VERSION + 1):
        raise _Malformed(
            f"it has format version {version!r}, and this jaxbatch reads up to version "
            f"{shard_format.VERSION}. Upgrade jaxbatch"
        )
    return shard_format.DATASETS


def _dataset(stored: StoredFile, file: h5py.File, name: str) -> h5py.Dataset:
    dataset = member_of(stored, file, name)
    if not isinstance(dataset, h5py.Dataset):
        raise _Malformed(f"it has no dataset {name!r}. Write it with jb.ShardWriter")
    tail = (2,) if name.endswith("offsets") else ()
    # The old writer gave an empty shard flat offsets.
    shaped = dataset.shape and (dataset.shape[1:] == tail or dataset.shape == (0,))
    if not shaped or (dataset.size and dataset.dtype.kind not in "iu"):
        raise _Malformed(
            f"{name!r} is {dataset.dtype} of shape {dataset.shape}, but should be integers of "
            f"shape {'(N, 2)' if tail else '(N,)'}. Write it with jb.ShardWriter"
        )
    if dataset.size and not hdf5.written(dataset):
        raise _Malformed(f"{name!r} has parts that were never written. Write it again")
    if tail and len(dataset) > MAX_SIZE:
        raise _Malformed(f"it has {len(dataset):,} instances, and the limit is {MAX_SIZE:,}")
    return dataset


def _ranges(
    offsets: h5py.Dataset, values: h5py.Dataset
) -> tuple[Int64[np.ndarray, " n"], Int32[np.ndarray, " n"]]:
    """Returns the start and the size of each range."""
    starts, sizes = np.empty(len(offsets), np.int64), np.empty(len(offsets), np.int32)
    for at in range(0, len(offsets), _BLOCK):
        first, stop = offsets[at : at + _BLOCK].T
        wrong = (first < 0) | (stop < first) | (stop > len(values)) | (stop - first > MAX_SIZE)
        if wrong.any():
            row = wrong.argmax()
            raise _Malformed(
                f"{offsets.name} gives instance {at + row} the range {first[row]:,} to "
                f"{stop[row]:,}, but {values.name} has {len(values):,} values. Write it again"
            )
        starts[at : at + _BLOCK], sizes[at : at + _BLOCK] = first, stop - first
    return starts, sizes


def _outside(ids: Integer[np.ndarray, " n"]) -> Bool[np.ndarray, " n"]:
    return (ids < 0) | (ids > MAX_ID)
