"""Short names for data, by which a saved state is matched to its source.

Saved states hold these, so what goes into each one may never change.
"""

import contextlib
import hashlib
import json
from collections.abc import Iterable, Iterator

import numpy as np

from jaxbatch.sources.access import read_rows, spread
from jaxbatch.sources.protocol import Fields, Source

_SAMPLE_ROWS = 32


def fingerprint_of(source: Source) -> str:
    """Returns the source's own fingerprint, or else one made from a sample of its rows."""
    own = getattr(source, "fingerprint", None)
    return digest([str(own())] if callable(own) else sample_of(source))


def digest(parts: Iterable[object]) -> str:
    """Hashes arrays and JSON values, to the same result on every machine."""
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            array = np.ascontiguousarray(part, part.dtype.newbyteorder("<"))
            hasher.update(json.dumps([array.dtype.name, array.shape]).encode())
            hasher.update(array.reshape(-1).view(np.uint8).data)
        else:
            hasher.update(json.dumps(part).encode())
        hasher.update(b"\n")
    return hasher.hexdigest()[:32]


def sample_of(source: Source, rows: int = _SAMPLE_ROWS) -> Iterator[object]:
    """Yields evenly spaced rows, less unreadable rows and fields that differ from read to read.

    Those are typically a data set's own random augmentations, which say nothing of its identity.
    """
    first, second = _read_sample(source, rows), _read_sample(source, rows)
    for name in sorted({name for fields in first for name in fields}):
        one, other = (digest(fields.get(name) for fields in sample) for sample in (first, second))
        yield [name, one if one == other else None]


def _read_sample(source: Source, rows: int) -> list[Fields]:
    sample = []
    for row in spread(len(source), rows):
        with contextlib.suppress(Exception):
            sample.append(read_rows(source, np.array([row])))
    return sample
