"""The one pass over a file of examples, which verifies its records and parses them.

It leaves a block in the cache for each feature and run of records, so that no later read parses
anything. Large bytes, such as pictures, stay in the file.
"""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int32

from jaxbatch.errors import DataError
from jaxbatch.formats.records.examples.features import Feature, block_of
from jaxbatch.formats.records.examples.parsing import Examples, Kind, parse
from jaxbatch.formats.records.examples.record_files import RecordFile, Run
from jaxbatch.storage.sharing import Piece

# The features themselves if they are known, or else the argument `fields`.
Wanted = Mapping[str, Feature] | Sequence[str] | None
Keep = Callable[[Feature, int, int, np.ndarray], None]  # takes a first record, a count and a block

MOST_FAULTS = 1000  # in a file
_NO_EXAMPLE = "is not a tf.train.Example"


class Seen(NamedTuple):
    """A feature in one file.

    Attributes:
        lengths: As in a `Block`. A single one stands for all, if they are equal.
        is_wide: Whether it has an integer that needs more than 32 bits.
    """

    lengths: Int32[np.ndarray, " records"]
    is_wide: bool


class ShardIndex(NamedTuple):
    """What the pass over a file found: its runs, its bad records and its features."""

    counts: list[int]
    positions: list[int]
    faults: dict[int, str]
    seen: dict[tuple[str, Kind], Seen]

    def packed(self) -> Piece:
        """Returns it as the cache keeps it."""
        seen = [[*key, own.is_wide] for key, own in self.seen.items()]
        facts = json.dumps([self.counts, self.positions, [*self.faults.items()], seen]).encode()
        arrays = {str(at): own.lengths for at, own in enumerate(self.seen.values())}
        return {"": np.frombuffer(facts, np.uint8), **arrays}

    @classmethod
    def unpacked(cls, piece: Piece) -> "ShardIndex":
        """Undoes `packed`."""
        counts, positions, faults, seen = json.loads(piece[""].tobytes())
        features = {
            (name, Kind(kind)): Seen(piece[str(at)], is_wide)
            for at, (name, kind, is_wide) in enumerate(seen)
        }
        return cls(counts, positions, dict(faults), features)


def scan(file: RecordFile, run_records: int | None, wanted: Wanted, keep: Keep) -> ShardIndex:
    """Reads a whole file, and hands each block to `keep`."""
    index, first, wide = ShardIndex([], [], {}, {}), 0, set()
    lengths: dict[tuple[str, Kind], dict[int, np.ndarray]] = {}  # by first record
    for run in file.runs(0, run_records):
        examples, count, faults = parsed(file, run, wanted), len(run.sizes), dict[int, str]()
        found = (Feature.as_stored(*key, own.values) for key, own in examples.features.items())
        for feature in wanted.values() if isinstance(wanted, Mapping) else found:
            block = block_of(feature, run, examples, file.reads_values())
            keep(feature, first, count, block.values)
            lengths.setdefault(feature[:2], {})[first] = block.lengths
            faults |= block.faults if isinstance(wanted, Mapping) else {}
            if _is_wide(block.values):
                wide.add(feature[:2])
        faults |= dict.fromkeys(examples.malformed, _NO_EXAMPLE) | run.faults
        index.faults.update({first + record: faults[record] for record in sorted(faults)})
        index.counts.append(count)
        index.positions.append(run.position)
        first += count
        if len(index.faults) > MOST_FAULTS:
            break
    if (bad := len(index.faults)) > MOST_FAULTS or bad == first > 1:
        record, fault = next(iter(index.faults.items()))
        raise DataError(
            f"Record {record:,} of {file.file.path!r} {fault}, and {bad:,} of its first {first:,} "
            "are bad. Write the file again, or leave it out."
        )
    return index._replace(seen={k: Seen(_compact(a, first), k in wide) for k, a in lengths.items()})


def parsed(file: RecordFile, run: Run, wanted: Wanted) -> Examples:
    """Parses the features of a run that are wanted."""
    try:
        examples = parse(run.data, run.starts, run.sizes, functools.partial(is_among, wanted))
        if examples.has_sequences and wanted is None:
            raise DataError(
                "it holds SequenceExamples, whose feature lists cannot be read. To read their "
                "context alone, name its features in fields"
            )
    except DataError as error:
        raise DataError(f"{file.file.path!r} cannot be read: {error}.") from None
    return examples


def is_among(fields: Wanted, name: str) -> bool:
    """Whether a feature is one of `fields`, or lies inside one, as `objects/bbox` does."""
    return fields is None or name in fields or name.startswith(tuple(f"{own}/" for own in fields))


def _is_wide(values: np.ndarray) -> bool:
    if values.dtype.kind not in "iu" or values.itemsize < 8 or not values.size:
        return False
    narrow = np.iinfo(f"{values.dtype.kind}4")
    return bool(values.min() < narrow.min or values.max() > narrow.max)


def _compact(lengths: Mapping[int, np.ndarray], count: int) -> np.ndarray:
    """Joins the lengths of the runs that have a feature, given by their first records."""
    every = np.full(count, -1, np.int32)
    for first, own in lengths.items():
        every[first : first + len(own)] = own
    return every[:1].copy() if every.min() == every.max() else every
