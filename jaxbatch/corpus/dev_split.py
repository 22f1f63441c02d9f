"""Decides which of a corpus's records go to dev, and which to train."""

import dataclasses
import hashlib
from collections.abc import Iterator

import numpy as np

from jaxbatch.permutation import Use, make_key, permute

_BLOCK = 2**14
_MAX_SHUFFLED = 100_000
_WHOLE_CHARACTERS = 100_000  # a longer text may be all of a corpus, which needs both sides


class HashSplit:
    """Sends a record to dev if its hash falls within `share`, whatever the other records are."""

    def __init__(self, seed: int, share: float) -> None:
        self._seeded, self._limit = hashlib.sha256(b"%d\n" % seed), int(share * 2**64)
        self._bits = bytearray()  # one for each record, set for dev
        self._pieces: list[str] = []  # of the open document, which have no side yet
        self._size = self.records = self.dev_records = 0

    def add(self, content: str, ends: bool) -> None:
        """Takes the next record. A document's pieces go to one side, unless it is long."""
        self._pieces.append(content)
        self._size += len(content)
        if (is_long := self._size > _WHOLE_CHARACTERS) or ends:
            whole = "".join(self._pieces)
            for piece in self._pieces:
                self._assign(piece if is_long else whole)
            self._pieces, self._size = [], 0 if ends else self._size

    def _assign(self, content: str) -> None:
        hasher = self._seeded.copy()
        hasher.update(content.strip().encode(errors="surrogatepass"))
        held = int.from_bytes(hasher.digest()[:8], "big") < self._limit
        if not (place := self.records % 8):
            self._bits.append(0)
        self._bits[-1] |= held << place
        self.records, self.dev_records = self.records + 1, self.dev_records + held

    def of(self, numbers: range) -> Iterator[str]:
        """Yields the split of each record."""
        return ("dev" if self._bits[n // 8] >> n % 8 & 1 else "train" for n in numbers)


@dataclasses.dataclass(frozen=True)
class ShuffleSplit:
    """Sends to dev the records that a shuffle puts first, as in folders of versions 1 and 2."""

    seed: int
    share: float
    records: int

    @property
    def dev_records(self) -> int:
        """How many records go to dev."""
        return min(int(round(self.records * self.share, 6)), _MAX_SHUFFLED)

    def of(self, numbers: range) -> Iterator[str]:
        """Yields the split of each record."""
        key, held = make_key(self.seed, Use.SPLIT), self.dev_records
        for start in range(0, len(numbers), _BLOCK):
            places = permute(np.array(numbers[start : start + _BLOCK]), self.records, key)
            yield from ("dev" if place < held else "train" for place in places.tolist())


DevSplit = HashSplit | ShuffleSplit
