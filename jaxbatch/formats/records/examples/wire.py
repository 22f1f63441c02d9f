"""Protocol Buffers' wire format, read from many messages at once with no Python for each."""

from typing import NamedTuple

import numpy as np
from jaxtyping import UInt8

from jaxbatch.offsets import Numbers

Bytes = UInt8[np.ndarray, " size"]

VARINT, FIXED_64, DELIMITED, FIXED_32 = 0, 1, 2, 5  # the wire types, which end a tag
_NOWHERE = 2**40  # stands for the end of a field that has none
_MORE_BITS = np.uint32(0x80808080)


class Pieces(NamedTuple):
    """Stretches of a buffer, such as messages or the contents of their fields.

    Attributes:
        owners: What each belongs to, as a number that its fields inherit.
        tags: For fields, the number times 8 plus the wire type.
    """

    owners: Numbers
    tags: Numbers
    starts: Numbers
    stops: Numbers

    def take(self, some: np.ndarray) -> "Pieces":
        """Returns those that an index or a mask selects."""
        return self if some.dtype == bool and some.all() else Pieces(*(own[some] for own in self))

    def field(self, number: int) -> "Pieces":
        """Returns the fields of this number that hold bytes or a message."""
        return self.take(self.tags == number << 3 | DELIMITED)


def fields_of(data: Bytes, messages: Pieces) -> tuple[Pieces, Numbers]:
    """Returns the messages' fields in their order, and the owners of those that are malformed.

    Each round reads the next field of every message that has one left.

    >>> data = np.frombuffer(b"\\x08\\x96\\x01\\x12\\x02hi", np.uint8)
    >>> found, _ = fields_of(data, Pieces(*np.array([[0], [0], [0], [7]])))
    >>> found.tags.tolist(), found.starts.tolist(), found.stops.tolist()
    ([8, 18], [1, 5], [3, 7])
    """
    left = messages.take(messages.starts < messages.stops)
    rounds, malformed = [], [left.owners[:0]]
    while left.owners.size:
        tags, starts = _varints_at(data, left.starts)
        sizes, after = _varints_at(data, starts)
        stops, types = after + np.minimum(sizes.view(np.uint64), _NOWHERE).view(np.int64), tags & 7
        if (types == DELIMITED).all():
            starts = after
        else:
            kinds = [types == own for own in (DELIMITED, VARINT, FIXED_64, FIXED_32)]
            stops = np.select(kinds, [stops, after, starts + 8, starts + 4], _NOWHERE)
            starts = np.where(kinds[0], after, starts)
        is_sound = (stops <= left.stops) & (tags >= 8) & (tags < 2**32)
        malformed.append(left.owners[~is_sound])
        rounds.append(Pieces(left.owners, tags, starts, stops).take(is_sound))
        left = left._replace(starts=stops).take(is_sound & (stops < left.stops))
    if len(rounds) < 2:
        return rounds[0] if rounds else left, np.concatenate(malformed)
    found = Pieces(*map(np.concatenate, zip(*rounds, strict=True)))
    return found.take(found.stops.argsort(kind="stable")), np.concatenate(malformed)


def varints(data: Bytes) -> tuple[np.ndarray, Numbers, Numbers]:
    """Decodes integers that lie end to end, as `int32` if all take under five bytes.

    Also returns where each ends, and where those begin that are too long to be integers.

    >>> varints(np.frombuffer(b"\\x96\\x01\\x07", np.uint8))[0].tolist()
    [150, 7]
    """
    edges = np.flatnonzero(np.append(True, data < 128))
    starts, padded = edges[:-1], np.append(data, np.zeros(4, np.uint8))
    # Each integer's first four bytes, less those after its last, with the seven-bit groups joined.
    words = np.ndarray(len(data), "<u4", padded, 0, (1,)).take(starts)
    lasts = ~words & _MORE_BITS
    words &= lasts ^ (lasts - 1)
    words &= ~_MORE_BITS
    words -= (words & 0x7F007F00) >> 1
    words -= (words >> 16) * 0xC000
    values = words.view(np.int32)
    if lasts.all():
        return values, edges[1:], edges[:0]
    longer, wide = np.flatnonzero(lasts == 0), values.astype(np.int64)
    wide[longer], stops = _varints_at(padded, starts[longer])
    return wide, edges[1:], starts[longer[stops == _NOWHERE]]


def _varints_at(data: Bytes, starts: Numbers) -> tuple[Numbers, Numbers]:
    """Returns the integer at each of `starts`, and where it ends."""
    byte = data.take(starts, mode="clip")
    values, stops, longer = (byte & 127).astype(np.int64), starts + 1, np.flatnonzero(byte > 127)
    for shift in range(7, 70, 7):
        if not longer.size:
            return values, stops
        byte = data.take(stops[longer], mode="clip")
        values[longer] |= (byte & 127).astype(np.int64) << shift
        stops[longer] += 1
        longer = longer[byte > 127]
    stops[longer] = _NOWHERE
    return values, stops
