"""Short names for data, by which a saved state is matched to its source.

Saved states hold these, so what goes into each one may never change.
"""

import collections
import hashlib
import json
from collections.abc import Iterable

import numpy as np

from jaxbatch.casting import is_numeric
from jaxbatch.columns.ragged import Ragged
from jaxbatch.sources.core.base import BaseSource, fetch_rows
from jaxbatch.sources.core.checks import spread
from jaxbatch.sources.core.description import Description
from jaxbatch.sources.core.protocol import Request, Rows

_SAMPLE_ROWS, _LAZY_SAMPLE_ROWS, _SAMPLE_READS = 32, 5, 3

Sample = dict[str, str | None] | None  # a hash for each field, where None stands for unknown


def fingerprint_of(source: Description) -> str | None:
    """Returns the source's own fingerprint, if it has one."""
    own = source.fingerprint()
    return None if own is None else digest([own])


def sample_of(source: BaseSource, chosen: Rows | None = None) -> Sample:
    """Hashes each numeric field of some rows, by default evenly spaced ones.

    Chance must not get a good state refused. So a field that differs from read to read, as with
    a data set's own random augmentations, is unknown, and all are if a row cannot be read.
    """
    if not source.description.exact:
        return None
    hashes = collections.defaultdict(set)
    chosen = spread(len(source), _SAMPLE_ROWS) if chosen is None else chosen
    if source.description.lazy:
        chosen = chosen[0] + np.arange(min(len(chosen), _LAZY_SAMPLE_ROWS))
    for _ in range(_SAMPLE_READS):
        try:
            rows = [fetch_rows(source, Request.of(row)) for row in chosen[:, None]]
        except Exception:
            return None
        for name in {n for fields in rows for n, a in fields.items() if is_numeric(a.dtype)}:
            hashes[name].add(digest(fields.get(name) for fields in rows)[:16])
    return {name: seen.pop() if len(seen) == 1 else None for name, seen in sorted(hashes.items())}


def differing_fields(one: Sample, other: Sample) -> list[str]:
    """Returns the fields in which two samples are known to differ."""
    if one is None or other is None:
        return []
    pairs = {name: {one.get(name, ""), other.get(name, "")} for name in one | other}
    return [name for name, pair in pairs.items() if len(pair - {None}) > 1]


def digest(parts: Iterable[object]) -> str:
    """Hashes arrays and JSON values, to the same result on every machine."""
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, Ragged):
            hasher.update(digest(part).encode())
        elif isinstance(part, np.ndarray) and part.dtype.kind in "OT":
            hasher.update(ascii(part.tolist()).encode())
        elif isinstance(part, np.ndarray):
            array = np.ascontiguousarray(part, part.dtype.newbyteorder("<"))
            hasher.update(json.dumps([array.dtype.name, array.shape]).encode())
            hasher.update(array.reshape(-1).view(np.uint8).data)
        else:
            hasher.update(json.dumps(part).encode())
        hasher.update(b"\n")
    return hasher.hexdigest()[:32]
