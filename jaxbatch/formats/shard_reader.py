"""Opens and checks one token shard, of any format version."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import h5py
import numpy as np
from jaxtyping import Bool, Int32, Int64, Integer

from jaxbatch.errors import DataError
from jaxbatch.formats import hdf5, shard_format
from jaxbatch.formats.hdf5_dataset import Hdf5Array
from jaxbatch.formats.hdf5_links import member_of
from jaxbatch.formats.shard_format import MAX_ID
from jaxbatch.formats.stored import Reading, unchanged
from jaxbatch.offsets import part_of
from jaxbatch.permutation import MAX_SIZE
from jaxbatch.storage.cache import Cache
from jaxbatch.storage.listing import find_file
from jaxbatch.storage.stored_file import StoredFile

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
        files: The shard, and all the files that its links lead to.
        lengths: Each instance's tokens.
        segment_a_lengths: Where its token type 1 begins.
        target_counts: Its masked positions.
        wide_ids: Whether an id may be too large for `uint16`.
        largest_target: The largest original id at a masked position, or -1.
    """

    def __init__(self, path: str | StoredFile, cache: Cache | None = None) -> None:
        stored = find_file(path)
        self.path = stored.path
        try:
            with unchanged([stored]), hdf5.opened(stored, cache) as file:
                found = {name: _dataset(stored, file, name) for name in _names(file)}
                arrays = {name: Hdf5Array(stored, name, found[name]) for name in found}
                self.files = tuple({f.path: f for a in arrays.values() for f in a.files}.values())
                with unchanged(self.files):
                    self._read_index(*found.values())
                self._ids = arrays[shard_format.SEQUENCES]
                self._positions = arrays[shard_format.MASKED_LM_POSITIONS]
                self._labels = arrays[shard_format.MASKED_LM_LABEL_IDS]
        except _Malformed as problem:
            raise DataError(f"{self.path!r} is not a usable token shard: {problem}.") from None

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def is_compressed(self) -> bool:
        """Whether reading one instance inflates others too."""
        return self._ids.block_rows is not None

    def block_rows(self) -> Int64[np.ndarray, " blocks"]:
        """Returns how many instances begin in each block of tokens."""
        blocks = self._starts // (self._ids.block_rows or _BLOCK)
        firsts = np.flatnonzero(np.diff(blocks, prepend=-1))
        return np.diff(firsts, append=len(self))

    def start_read(
        self, rows: Integer[np.ndarray, " n"], reading: Reading
    ) -> Callable[[], Instances]:
        """Adds these instances to `reading`. Returns what gives them, once that has ended."""
        lengths, counts = (a[rows].astype(np.int64) for a in (self.lengths, self.target_counts))
        ids = self._ids.stretches(self._starts[rows], lengths, reading)
        positions = self._positions.stretches(self._target_starts[rows], counts, reading)
        labels = self._labels.stretches(self._target_starts[rows], counts, reading)
        return lambda: self._checked(ids, lengths, positions.astype(np.int64), labels, counts)

    def _checked(
        self,
        ids: Integer[np.ndarray, " tokens"],
        lengths: Int64[np.ndarray, " n"],
        positions: Int64[np.ndarray, " targets"],
        labels: Integer[np.ndarray, " targets"],
        counts: Int64[np.ndarray, " n"],
    ) -> Instances:
        """Finds the bad instances, and leaves out their targets."""
        ends, owners = np.cumsum(lengths), np.arange(len(lengths)).repeat(counts)
        bad = np.zeros(len(lengths), bool)
        bad[owners[(positions < 0) | (positions >= lengths[owners]) | _outside(labels)]] = True
        if self.wide_ids:
            bad[part_of(ends - lengths, np.flatnonzero(_outside(ids)))] = True
        kept = ~bad[owners] if bad.any() else slice(None)
        return Instances(ids, ((ends - lengths)[owners] + positions)[kept], labels[kept], bad)

    def _read_index(self, *datasets: h5py.Dataset) -> None:
        ids, offsets, firsts, positions, labels, target_offsets = datasets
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
