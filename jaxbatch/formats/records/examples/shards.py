"""Numbers the records of many files, has each indexed when needed, and finds their blocks."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool

from jaxbatch.columns.blocks import Blocks
from jaxbatch.errors import DataError, SourceError
from jaxbatch.formats.records.examples.features import Feature, block_of
from jaxbatch.formats.records.examples.indexing import ShardIndex, Wanted, parsed, scan
from jaxbatch.formats.records.examples.parsing import parse
from jaxbatch.formats.records.examples.record_files import RUN_BYTES, RecordFile, Run, TFRecordFile
from jaxbatch.limits import usable_cores
from jaxbatch.offsets import Numbers, Offsets
from jaxbatch.storage.cache import Cache, Key
from jaxbatch.storage.fetching import block_keys
from jaxbatch.storage.sharing import Piece, shared_map
from jaxbatch.threads import MAX_THREADS

_VERSION = 1  # of what the cache keeps. Raise it with any change to an index or a block.
_MOST_AT_ONCE, _NAMING_RECORDS = 8, 8
_LEAST_RUN_RECORDS, _MOST_STRETCH = 256, 8
_FIX_IT = 'Write it again, or pass on_error="mask" to the loader to skip it.'


@dataclasses.dataclass
class _Known:
    """What a process knows of the files that it has had indexed."""

    is_indexed: Bool[np.ndarray, " files"]
    positions: Numbers  # of each block
    faults: dict[int, str]  # by row


class Shards:
    """The records of some files, numbered one file after another and cut into blocks.

    Args:
        fields: The features to read, with all those inside each, or `None` for all.
        stated: The features and each file's records, if they are known. Otherwise call `index_all`.

    Attributes:
        features: Those to read. Unless they were stated, the caller sets them.
        rows, blocks: The records of each file, and of each block.
    """

    def __init__(
        self,
        files: Sequence[RecordFile],
        cache: Cache,
        fields: Sequence[str] | None = None,
        stated: tuple[Mapping[str, Feature], Sequence[int]] | None = None,
    ) -> None:
        self.files, self.cache, self._fields = files, cache, fields
        self.is_remote = any(own.file.is_remote for own in files)
        self.features: Mapping[str, Feature] = {}
        self._file_keys = [own.file.key for own in files]
        self._all_known: _Known | None = None
        self._run_records: list[int | None] = [None] * len(files)
        self._is_stated, self._settings = stated is not None, ascii(fields)
        if stated is not None:
            self.features, counts = stated
            self._settings = ascii([*self.features.values()])
            each = [*map(_records_in_a_run, files, counts)]
            self._run_records = [*each]
            self._set_blocks(
                [Offsets([c]).split(n).counts for c, n in zip(counts, each, strict=True)]
            )

    @property
    def is_indexed(self) -> bool:
        """Whether `index_all` was called."""
        return self._all_known is not None

    @property
    def by_files(self) -> bool:
        """Whether reading one record of a file may cost all of that file."""
        is_plain = (isinstance(own, TFRecordFile) and own.can_seek for own in self.files)
        return self._is_stated or not all(is_plain)

    @property
    def faults(self) -> dict[int, str]:
        """The message for each bad row that has been found so far."""
        return self._known.faults

    def index_all(self) -> list[ShardIndex]:
        """Returns each file's index, and keeps what reading needs of it, for workers too."""
        indexes = self._indexes(range(len(self.files)))
        if not self._is_stated:
            self._set_blocks([index.counts for index in indexes])
        self._all_known = self._nothing_known()
        for number, index in enumerate(indexes):
            self._note(number, index)
        return indexes

    def index(self, numbers: Numbers) -> None:
        """Indexes those of these files that are not yet."""

        def work(keys: Sequence[Any]) -> list[bytes]:
            left = [number for _, number in keys if not is_indexed[number]]
            try:
                for number, index in zip(left, self._indexes(left), strict=True):
                    self._note(number, index)
            except DataError as error:  # With no index, there is no telling which rows to mask.
                raise SourceError(str(error)) from error
            return [b""] * len(keys)

        is_indexed = self._known.is_indexed
        if (lacking := numbers[~is_indexed[numbers]]).size:
            self.cache.get_many([("indexed", n) for n in np.unique(lacking).tolist()], work)

    def bad_among(self, rows: Numbers) -> set[int]:
        """Returns those of the rows that are bad."""
        if not self._known.is_indexed.all():
            self.index(self.rows.locate(rows)[0])
        return {*filter(self.faults.__contains__, rows.tolist())} if self.faults else set()

    def row_name(self, row: int) -> str:
        """Names a row by its file and its number there."""
        (number,), (own,) = self.rows.locate(np.array([row]))
        return f"record {own:,} of {self.files[number].file.path!r}"

    def blame(self, row: int, fault: str, remedy: str = _FIX_IT) -> None:
        """Makes a row a bad one."""
        self.faults.setdefault(row, f"R{self.row_name(row)[1:]} {fault}. {remedy}")

    def key(self, feature: Feature, number: int, first: int, count: int) -> Key:
        """Names the block that has `count` records of a file, from `first` on."""
        return "examples", _VERSION, feature.key, self._file_keys[number], first, count

    def place_of(self, block: int) -> tuple[int, int, int]:
        """Returns a block's file, its first record there, and its count of records."""
        number, (first, stop) = self.file_of_block[block], self.blocks.edges[block : block + 2]
        return int(number), int(first - self.rows.edges[number]), int(stop - first)

    def parse_again(self, block: int) -> Iterator[tuple[int, dict[str, np.ndarray]]]:
        """Yields each feature's values in a block or, if its file cannot seek, in all of those."""
        number, first, count = self.place_of(block)
        self.index(np.array([number]))
        file = self.files[number]
        runs: Iterator[Run]
        if file.can_seek:
            runs = itertools.islice(file.runs(int(self._known.positions[block]), count, first), 1)
        else:
            runs, block = file.runs(0, self._run_records[number]), int(self._firsts.edges[number])
        for at, run in enumerate(runs, block):
            examples, in_place = parsed(file, run, self._wanted), file.reads_values()
            features = self.features.items()
            yield at, {n: block_of(own, run, examples, in_place).values for n, own in features}

    def first_names(self) -> list[str]:
        """Returns the names of all the features in the first records, for a message."""
        runs = (run for file in self.files for run in file.runs(0, _NAMING_RECORDS))
        run = next(runs)
        return sorted({name for name, _ in parse(run.data, run.starts, run.sizes, bool).features})

    def keys(self, blocks: range) -> Iterator[Key]:
        """Yields the cache's entries for some neighbouring blocks of one file."""
        for block, feature in itertools.product(blocks, self.features.values()):
            yield self.key(feature, *self.place_of(block))
        yield from self._fetched(blocks).values()

    def load(self, blocks: range) -> None:
        """Brings those entries into the cache."""
        self.index(self.file_of_block[blocks[:1]])
        for feature in self.features.values():
            own = FeatureBlocks(self, feature)
            for _, group in itertools.groupby(blocks, own.group_of):
                own.load([*group])
        if starts := [*self._fetched(blocks)]:
            file = self.files[self.file_of_block[blocks[0]]].file
            file.read_ranges(np.array(starts), np.ones(len(starts), np.int64), self.cache)

    def _fetched(self, blocks: range) -> dict[int, Key]:
        """Returns the stretches of a remote file that these blocks' bytes may be read from."""
        own, positions = self.files[number := self.file_of_block[blocks[0]]], self._known.positions
        has_bytes = any(feature.dtype.hasobject for feature in self.features.values())
        if not (has_bytes and own.file.is_remote and own.reads_values()):
            return {}
        is_last = blocks.stop == self._firsts.edges[number + 1]
        stop = own.file.size if is_last else int(positions[blocks.stop])
        return block_keys(own.file, int(positions[blocks[0]]), stop)

    def _set_blocks(self, counts: Sequence[Any]) -> None:
        self._firsts = Offsets([*map(len, counts)])
        self.blocks = Offsets(np.concatenate(counts))
        self.rows = Offsets(np.diff(self.blocks.edges[self._firsts.edges]))
        self.file_of_block = np.arange(len(counts)).repeat(self._firsts.counts)

    @property
    def _known(self) -> _Known:
        """Unless it covers all files, it stays in this process and is not pickled."""
        known = self._all_known or self.cache.pin("examples", 0, self._nothing_known)
        assert known is not None  # since it asked for no bytes
        return known

    def _nothing_known(self) -> _Known:
        return _Known(np.zeros(len(self.files), bool), np.zeros_like(self.file_of_block), {})

    def _note(self, number: int, index: ShardIndex) -> None:
        first, stop = self.rows.edges[number : number + 2].tolist()
        if sum(index.counts) != stop - first:
            raise SourceError(
                f"{self.files[number].file.path!r} has {sum(index.counts):,} records, but "
                f"dataset_info.json gives it {stop - first:,}. Copy the data set again."
            )
        self._known.positions[slice(*self._firsts.edges[number : number + 2])] = index.positions
        for record, fault in index.faults.items():
            self.blame(first + record, fault)
        self._known.is_indexed[number] = True

    def _indexes(self, numbers: Sequence[int]) -> list[ShardIndex]:
        def work(at: int) -> Piece:
            def keep(feature: Feature, first: int, count: int, values: np.ndarray) -> None:
                self.cache.put_aside(self.key(feature, number, first, count), values)

            number = numbers[at]
            return scan(self.files[number], self._run_records[number], self._wanted, keep).packed()

        name = "example index", _VERSION, self._settings
        pieces = shared_map(
            work,
            [(*name, self._file_keys[n], self._run_records[n] or 0) for n in numbers],
            self.cache,
            threads=_MOST_AT_ONCE if self.is_remote else min(usable_cores(), _MOST_AT_ONCE),
            title="Indexing records",
        )
        return [*map(ShardIndex.unpacked, pieces)]

    @property
    def _wanted(self) -> Wanted:
        return self.features or self._fields


def _records_in_a_run(file: RecordFile, count: int) -> int:
    """A run costs about a millisecond however few its records, so large ones get longer runs."""
    usual = RUN_BYTES * count / max(file.file.size, 1)
    return int(max(usual, min(_LEAST_RUN_RECORDS, _MOST_STRETCH * usual))) + 1


class FeatureBlocks(Blocks):
    """One feature's blocks. Parsing one again also restores the other features'."""

    def __init__(self, shards: Shards, feature: Feature) -> None:
        super().__init__(shards.cache, (), (feature.key,))
        self._shards, self._feature, self.is_remote = shards, feature, shards.is_remote
        self.threads = MAX_THREADS if shards.is_remote else 1
        self._keys: dict[int, Key] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_keys": {}}

    def key(self, block: int) -> Key:
        if block not in self._keys:
            self._keys[block] = self._shards.key(self._feature, *self._shards.place_of(block))
        return self._keys[block]

    def group_of(self, block: int) -> int:
        shards = self._shards
        if shards.files[number := shards.file_of_block[block]].can_seek:
            return block
        return int(shards.file_of_block.searchsorted(number))

    def load_group(self, group: int) -> Iterator[tuple[int, np.ndarray]]:
        shards = self._shards
        for block, found in shards.parse_again(group):
            own = found.pop(self._feature.name)
            for name, values in found.items():
                key = shards.key(shards.features[name], *shards.place_of(block))
                if not self.cache.has(key):
                    self.cache.put_aside(key, values)
            yield block, own
