"""Opens and checks one token shard, of any format version."""

import os
from typing import NamedTuple

import h5py
import numpy as np
from jaxtyping import Bool, Int32, Int64, Integer

from jaxbatch.errors import DataError
from jaxbatch.formats import hdf5, shard_format
from jaxbatch.formats.hdf5_column import Column
from jaxbatch.formats.shard_format import MAX_ID
from jaxbatch.permutation import MAX_SIZE
from jaxbatch.storage import stamps

_BLOCK = 2**20


class Instances(NamedTuple):
    """Some instances, end to end."""

    ids: Integer[np.ndarray, " tokens"]
    target_places: Int64[np.ndarray, " targets"]  # in `ids`
    target_ids: Integer[np.ndarray, " targets"]
    bad: Bool[np.ndarray, " instances"]  # those with an id or a position out of range


class ShardReader:
    """The index of a shard's instances, in memory, and a way to read their tokens.

    Attributes:
        lengths: Each instance's tokens.
        segment_a_lengths: Where its token type 1 begins.
        target_counts: Its masked positions.
        wide_ids: Whether an id may be too large for `uint16`.
        largest_target: The largest original id at a masked position, or -1.
    """

    def __init__(self, path: str) -> None:
        self.path, self._stamp = path, stamps.stamp(path)
        try:
            with hdf5.opened(path) as file:
                self._open(file)
        except _Malformed as problem:
            raise DataError(f"{path!r} is not a usable token shard: {problem}.") from None

    def __len__(self) -> int:
        return len(self.lengths)

    def read(self, rows: Integer[np.ndarray, " n"]) -> Instances:
        """Reads these instances. The targets of a bad one are left out."""
        stamps.check_unchanged(self.path, self._stamp)
        lengths, counts = (a[rows].astype(np.int64) for a in (self.lengths, self.target_counts))
        ids = self._ids.read(self._starts[rows], lengths)
        positions = self._positions.read(self._target_starts[rows], counts).astype(np.int64)
        labels = self._labels.read(self._target_starts[rows], counts)
        ends, owners = np.cumsum(lengths), np.arange(len(rows)).repeat(counts)
        bad = np.zeros(len(rows), bool)
        bad[owners[(positions < 0) | (positions >= lengths[owners]) | _outside(labels)]] = True
        if self.wide_ids:
            bad[np.searchsorted(ends, np.flatnonzero(_outside(ids)), "right")] = True
        kept = ~bad[owners] if bad.any() else slice(None)
        return Instances(ids, ((ends - lengths)[owners] + positions)[kept], labels[kept], bad)

    def _open(self, file: h5py.File) -> None:
        version = np.asarray(file.attrs.get(shard_format.VERSION_ATTRIBUTE, 0)).tolist()
        if version not in range(shard_format.VERSION + 1):
            raise _Malformed(
                f"it has format version {version!r}, and this jaxbatch reads up to version "
                f"{shard_format.VERSION}. Upgrade jaxbatch"
            )
        found = {name: _dataset(file, name) for name in shard_format.DATASETS}
        ids, offsets, firsts, positions, labels, target_offsets = found.values()
        for one, other in ((offsets, firsts), (offsets, target_offsets), (positions, labels)):
            if len(one) != len(other):
                raise _Malformed(
                    f"{one.name} has {len(one):,} entries, but {other.name} has {len(other):,}. "
                    "Write it again"
                )
        self._starts, self.lengths = _ranges(offsets, ids)
        self._target_starts, self.target_counts = _ranges(target_offsets, labels)
        self.segment_a_lengths = np.clip(firsts[()].astype(np.float64), 0, self.lengths).astype(
            np.int32
        )
        blocks = (labels[at : at + _BLOCK] for at in range(0, len(labels), _BLOCK))
        self.largest_target = max((int(block.max()) for block in blocks), default=-1)
        self.wide_ids = bool(len(ids)) and not np.can_cast(ids.dtype, np.uint16)
        self._ids, self._positions, self._labels = (
            Column(self.path, name, found[name])
            for name in (
                shard_format.SEQUENCES,
                shard_format.MASKED_LM_POSITIONS,
                shard_format.MASKED_LM_LABEL_IDS,
            )
        )


class _Malformed(Exception):
    """Not a `ValueError`, which would be taken for one of h5py's."""


def _dataset(file: h5py.File, name: str) -> h5py.Dataset:
    dataset = file.get(name)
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
    for source in dataset.virtual_sources() if dataset.is_virtual else ():
        beside = os.path.join(os.path.dirname(dataset.file.filename), source.file_name)
        if not (os.path.exists(beside) or os.path.exists(source.file_name)):
            raise _Malformed(f"{name!r} lies in {source.file_name!r}, which is missing. Restore it")
    if dataset.size and not hdf5.written(dataset):
        raise _Malformed(f"{name!r} has parts that were never written. Write it again")
    hdf5.check_chunks(dataset)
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
