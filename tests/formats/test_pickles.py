"""The guards of an untrusted load. Every payload here would be harmless even if it ran."""

import codecs
import os
import pickle
import sys
import tracemalloc

import numpy as np
import pytest

import jaxbatch as jb

RECONSTRUCT, EMPTY, _ = np.zeros(1).__reduce__()
FROM_BUFFER, SCALAR = np.zeros(1).__reduce_ex__(5)[0], np.float32(0).__reduce__()[0]
OBJECT, BYTE, NULL, LARGE = np.dtype(object), np.dtype("u1"), bytes(8), 10**8


class Call:
    """Pickles as a call, and then perhaps a state to set or items to assign."""

    def __init__(self, function, *args, state=None, items=None):
        self.parts = function, args, state, None, items and iter(items)

    def __reduce__(self):
        return self.parts


def array(shape, dtype, data):
    return Call(RECONSTRUCT, *EMPTY, state=(1, shape, dtype, False, data))


def forged(code, subarray=None, names=None, fields=None):
    """A type whose flags deny that it holds objects."""
    return Call(np.dtype, code, False, True, state=(3, "|", subarray, names, fields, 8, 1, 0))


@pytest.fixture
def load(tmp_path):
    def load(content):
        content = content if isinstance(content, bytes) else pickle.dumps(content, 4)
        (tmp_path / "a.pkl").write_bytes(content)
        return jb.load_pickle(tmp_path / "a.pkl")

    return load


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_nothing_is_run(load, tmp_path, protocol):
    with pytest.raises(jb.DataError, match=r"mkdir'.*trusted=True"):
        load(pickle.dumps(np.array([Call(os.mkdir, str(tmp_path / "ran"))]), protocol))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "content",
    [b"cthis\ns\n.", b"(ithis\ns\n.", b"cnumpy\nload\n.", b"\x80\x04cnumpy\ndtype.mro\n."],
)
def test_the_list_is_exact_and_nothing_is_imported(load, content):
    with pytest.raises(jb.DataError, match="which is not plain data"):
        load(content)
    assert "this" not in sys.modules


@pytest.mark.parametrize(
    "dtype",
    [
        OBJECT,
        forged("O8"),
        forged("V8", (OBJECT, (1,))),
        forged("V8", None, ("a",), {"a": (OBJECT, 0)}),
    ],
)
@pytest.mark.parametrize(
    "build",
    [
        lambda dtype: Call(np.ndarray, (1,), dtype, NULL),
        lambda dtype: Call(FROM_BUFFER, NULL, dtype, (1,), "C"),
        lambda dtype: Call(SCALAR, dtype, NULL),
        lambda dtype: array((1,), dtype, NULL),
    ],
)
def test_raw_bytes_never_become_objects(load, dtype, build):
    with pytest.raises(jb.DataError, match=r"objects|directly|in place of list"):
        load(build(dtype))


@pytest.mark.parametrize(
    "content",
    [
        Call(np.ndarray, (LARGE,), BYTE),
        Call(RECONSTRUCT, np.ndarray, (LARGE,), b"b"),
        array((LARGE,), BYTE, b"a"),
        array((LARGE,), OBJECT, [1]),
        array((LARGE,), np.dtype("V0"), b""),
        Call(SCALAR, np.dtype(f"S{LARGE}"), b""),
        Call(bytes, LARGE),
        Call(bytearray, LARGE),
        Call(frozenset, np.zeros((LARGE // 100, 0))),
        [Call(bytearray, shared) for shared in [bytes(10**5)] * 1000],
        b"\x80\x05\x96" + LARGE.to_bytes(8, "little") + b".",
        b"\x80\x04\x8e" + LARGE.to_bytes(8, "little") + b".",
        b"\x80\x04\x95" + LARGE.to_bytes(8, "little") + b".",
    ],
    ids=lambda content: type(content).__name__,
)
def test_a_small_file_cannot_ask_for_much_memory(load, content):
    load(b"N.")  # imports
    tracemalloc.start()
    try:
        with pytest.raises(jb.DataError):
            load(content)
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"cnumpy._core.multiarray\nscalar\n}Va\nI1\nsb.", "sets the attributes of a function"),
        (b"\x80\x02cnumpy\nndarray\nK\x01\x85\x81.", "never needs"),
        (b"(I1\ninumpy\nndarray\n.", "never needs"),
        (b"\x80\x02\x82\x01.", "never needs"),
        (np.dtype([("a", [("b", "u1")])]), "other structures"),
        (Call(codecs.encode, "a", "rot13"), "codec other than Latin-1"),
        (Call(FROM_BUFFER, bytearray(1), BYTE, (1,), "C", items=[(0, 1)]), "in place of dict"),
    ],
)
def test_listed_globals_have_only_their_usual_use(load, content, message):
    with pytest.raises(jb.DataError, match=message):
        load(content)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_a_damaged_byte_is_refused_or_changes_no_other_value(load, protocol):
    values = np.array([1, 2, 3], "<i4")
    others = [np.array([None]), np.ones(1, "i1,f4"), {1}, np.float32(1)]
    whole = pickle.dumps([values, *others], protocol)
    start = whole.index(values.tobytes())
    for at in range(len(whole)):
        content = whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]
        among_values = start <= at < start + values.nbytes
        try:
            first, *rest = load(content)
        except jb.DataError:
            assert not among_values, "any bytes are good values"
            continue
        assert first.tobytes() == content[start : start + values.nbytes], f"byte {at}"
        assert not among_values or repr(rest) == repr(others), f"byte {at}"
