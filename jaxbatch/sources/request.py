"""What a source is asked for."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Integer, UInt32

from jaxbatch.permutation import Use, fold, make_key
from jaxbatch.sources.protocol import Rows


class Request(NamedTuple):
    """Some rows, in any order and perhaps with repeats.

    Attributes:
        keys: Each row's 64 random bits, which depend on the seed, the epoch and the example alone.
        fields: The fields that are needed, or `None` for all. A source may return others too, and
            passes over a name that it does not have.
        is_retry: Whether these rows failed before, so that an outage should be looked for.
    """

    rows: Rows
    keys: UInt32[np.ndarray, "n 2"]
    fields: frozenset[str] | None = None
    is_retry: bool = False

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
