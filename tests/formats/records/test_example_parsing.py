"""The parser against `protobuf`, on seeded random records and on damaged ones."""

import numpy as np
import pytest
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from jaxbatch.formats.records.examples.parsing import Kind, parse
from tests.tf_files import KINDS, example_type, serialized

NAMES = ["a", "b", "image/encoded", "größe", "x" * 200]
# A varint, 8 bytes, some bytes and 4 bytes, in fields that no example has.
UNKNOWN = b"\x28\xac\x02" + b"\x31" + bytes(8) + b"\x3a\x02hi" + b"\xc5\x01" + bytes(4)


def random_record(rng):
    def values():
        count = rng.choice([0, 1, 1, 3, 70])
        if (kind := rng.integers(3)) == 0:
            return [rng.bytes(rng.choice([0, 2, 130])) for _ in range(count % 7)]
        if kind == 1:
            return rng.standard_normal(count).astype(np.float32)
        return rng.integers(-(2**63), 2**63, count) >> rng.integers(64, size=count)

    names = rng.choice(NAMES, rng.integers(4), replace=False).tolist()
    return serialized({name: values() for name in names}, packed=bool(rng.integers(4)))


def delimited(number, *parts):
    size, length = len(data := b"".join(parts)), b""
    while size > 127:
        length, size = length + bytes([size & 127 | 128]), size >> 7
    return bytes([number << 3 | 2]) + length + bytes([size]) + data


def ours(records):
    """Returns each record's features, or `None` if it is malformed."""
    sizes, data = np.array([*map(len, records)]), b"".join(records)
    examples = parse(data, sizes.cumsum() - sizes, sizes, lambda name: True)
    rows = [{} for _ in records]
    for (name, kind), (counts, values) in examples.features.items():
        for row, own in enumerate(np.split(values, np.maximum(counts, 0).cumsum()[:-1])):
            if counts[row] >= 0:
                found = [data[a : a + n] for a, n in own] if kind == Kind.BYTES else own.tolist()
                rows[row][name] = int(kind), repr(found)
    return [None if at in examples.malformed else row for at, row in enumerate(rows)]


def theirs(record):
    try:
        example = example_type().FromString(record)
    except DecodeError:
        return None
    row = {}
    for name, feature in example.features.feature.items():
        kind = feature.WhichOneof("kind")
        values = list(getattr(feature, kind).value) if kind else []
        row[name] = KINDS.index(kind) + 1 if kind else 0, repr(values)
    return row


@pytest.mark.parametrize("seed", range(3))
def test_random_records_and_merged_ones(seed):
    rng = np.random.default_rng(seed)
    parts = [[random_record(rng) for _ in range(rng.integers(1, 3))] for _ in range(200)]
    records = [(UNKNOWN * rng.integers(2)).join(own) for own in parts]
    assert ours(records) == [*map(theirs, records)]


def test_records_that_protobuf_reads_but_does_not_write():
    key, ints, floats = delimited(1, b"k"), delimited(3, b"\x08\x07"), delimited(2, b"\r\0\0\x80?")
    entries = [
        [delimited(2, ints), key],  # the name last
        [delimited(1, b"old"), key, delimited(2, ints), delimited(2, ints)],
        [key, delimited(2, ints, floats, UNKNOWN, ints, ints)],  # a kind replaces the one before
        [key, delimited(2, delimited(3, b"\x08\x01", UNKNOWN, delimited(1, b"\x02\x83\x00")))],
        [key, delimited(2, delimited(3, b"\r\0\0\0\0"), b"\x18\x01")],  # wrong wire types
        [key],
        [],
    ]
    records = [delimited(1, UNKNOWN, delimited(1, *entry)) for entry in entries]
    assert ours(records) == [*map(theirs, records)]
    assert [row["k"][1] for row in ours(records[:4])] == ["[7]", "[7, 7]", "[7, 7]", "[1, 2, 3]"]


def has_unknown_fields(record):
    """`protobuf` passes over groups, and over all of an entry that has an unknown field."""
    example = example_type().FromString(record)
    features = list(example.features.feature.values())
    lists = [getattr(feature, kind) for feature in features for kind in KINDS]
    return any(len(UnknownFieldSet(own)) for own in [example, example.features, *features, *lists])


@pytest.mark.parametrize("seed", range(3))
def test_damaged_records_are_refused_or_read_as_protobuf_reads_them(seed):
    rng, records = np.random.default_rng(seed), []
    while len(records) < 700:
        if record := bytearray(random_record(rng)):
            at = int(rng.integers(min(len(record), rng.choice([24, 10**6]))))
            record[at : at + rng.choice([1, 1, 1, 0, 10**6])] = rng.bytes(rng.choice([1, 1, 0]))
            records.append(bytes(record))
    pairs = [
        (found, expected)
        for record, found in zip(records, ours(records), strict=True)
        if (expected := theirs(record)) is None or not has_unknown_fields(record)
    ]
    assert 100 < sum(expected is None for _, expected in pairs) < len(pairs) - 100
    assert [found for found, _ in pairs] == [expected for _, expected in pairs]


@pytest.mark.parametrize(
    "values",
    [
        delimited(1, b"\x80" * 10 + b"\x01"),
        delimited(1, b"\x01\x80"),
        b"\x0a" + b"\xff" * 9 + b"\x01",
    ],
)
def test_a_bad_integer_spoils_only_its_own_record(values):
    bad = delimited(1, delimited(1, delimited(1, b"a"), delimited(2, delimited(3, values))))
    good = serialized({"a": [5, 300]})
    assert ours([good, bad, good]) == [theirs(good), None, theirs(good)]
    assert theirs(bad) is None
