"""What a source is asked for, and what it must answer."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

import numpy as np
from jaxtyping import Int64, Integer, UInt32

from jaxbatch.permutation import Use, fold, make_key

Rows = Int64[np.ndarray, " n"]
Fields = dict[str, Any]  # an array `[n, ...]`, or a `Ragged` for a variable-length field


@runtime_checkable
class Source(Protocol):
    """Numbered rows that can be read many at a time. Any object with these two methods is one.

    A source may also have any of these:

    - `fingerprint()` returns a `str` that identifies its data, the same on every machine.
      Without it, only a sample of rows stands for the data in a saved state.
    - `runs(key)` returns `(values, counts)`: the first `counts[0]` rows have `values[0]` as their
      `key`, and so on. It returns `None` for a key that it doesn't know. With it, `Balanced` and
      `split` need not read every row. `runs("name")` may give each row's file, for a stable split.
    - `split_by` names a key whose equal values `split` keeps together by default.
    - `classes` holds the name of each number in the field `label`.
    - `thread_safe = True` promises that `read` can run in several threads at once and never
      touches an array that it has returned. Without it, reads take turns and are copied.
    - `faults` maps each row that is known to be bad to the reason, so that a loader fails early.
    - `names` holds a name for each row, for messages and for a stable split.
    - `counted_by` maps a field of fixed size whose rows end in padding to the field that counts
      the real values, for `batch.mask_for` and `mean_std`.
    - `block_rows` says how many rows are stored together, for `BlockShuffle`: one count, or a
      count for each block.

    A variable-length source has `time_axes`, a dict with the axis along which each such field's
    rows differ, and `read` gives a list of arrays for those fields. It has `lengths`, with each
    row's length, or failing that a `width` to pad to. Either may be a dict by field, if the fields
    differ in length. `fill` may give a field's padding value.

    >>> class Squares:
    ...     def __len__(self):
    ...         return 100
    ...     def read(self, rows):
    ...         return {"square": rows**2}
    >>> next(iter(jb.Loader(Squares(), 4, order="sequential")))["square"].tolist()
    [0, 1, 4, 9]
    """

    def __len__(self) -> int:
        """Returns the number of rows."""

    def read(self, rows: Rows) -> Mapping[str, Any]:
        """Returns each field with one entry for each of `rows`, which may repeat, in order."""


class Request(NamedTuple):
    """Some rows, in any order and perhaps with repeats.

    Attributes:
        keys: Each row's 64 random bits, which depend on the seed, the epoch and the example alone.
        fields: The fields that are needed, or `None` for all. A source may return others too, and
            passes over a name that it does not have.
        is_retry: Whether these rows failed before, so that an outage should be looked for.
        may_defer: Whether a variable-length field may be read later, as it is padded.
        in_part: Whether only a stretch of a long row is needed, so that deferring saves the rest.
        once: Whether this is a pass over all rows, so that caching them would be a waste.
    """

    rows: Rows
    keys: UInt32[np.ndarray, "n 2"]
    fields: frozenset[str] | None = None
    is_retry: bool = False
    may_defer: bool = False
    in_part: bool = False
    once: bool = False

    @classmethod
    def of(cls, rows: Rows, fields: Iterable[str] | None = None, epoch: int = 0) -> Self:
        """Asks for rows outside a loader, with the keys that seed 0 gives them."""
        keys = np.stack(fold(make_key(0, Use.ROW_KEYS, epoch), rows), axis=-1)
        return cls(rows, keys, None if fields is None else frozenset(fields))

    def wants(self, field: str) -> bool:
        """Whether the field is needed."""
        return self.fields is None or field in self.fields

    def take(self, places: Integer[np.ndarray, " m"] | slice) -> Self:
        """Returns the request for some of these rows."""
        return self._replace(rows=self.rows[places], keys=self.keys[places])

    def generator(self, place: int, stage: int) -> np.random.Generator:
        """Returns a row's generator. Each stage of random work has its own number."""
        return np.random.default_rng([*self.keys[place].tolist(), stage])
