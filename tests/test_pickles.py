import collections
import fractions
import gzip
import os
import pickle
import signal
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import DATA, python_command

PICKLES = DATA / "pickles"
# What the recorded files hold. They come from Python 2.7 with NumPy 1.16, and NumPy 1.26 and 2.4.
RECORDED = {
    "data": np.arange(0, 240, 10, dtype="uint8").reshape(2, 12),
    "labels": [6, 9],
    "batch_label": "training batch 1 of 5",
    "fortran": np.asfortranarray(np.arange(6.0).reshape(2, 3)),
    "scalar": np.float32(0.5),
    "days": np.array([1, 2], "M8[D]"),
    "table": np.array([(1, 2.5)], [("a", "<i4"), ("b", "<f8")]),
    "objects": np.array([1, None]),
    "plain": [{1}, frozenset([2]), bytearray(b"\xff"), 1j, collections.OrderedDict(b=1, a=2), "é"],
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.pkl"


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert type(a) is type(b)
        if isinstance(b, jax.Array):
            assert jax.typeof(a) == jax.typeof(b)
            assert (a == b).all()
        elif isinstance(b, np.ndarray | np.generic):
            np.testing.assert_array_equal(a, b, strict=True)
        else:
            assert a == b


@pytest.mark.parametrize("trusted", [False, True])
def test_a_pytree_comes_back_as_it_was(path, trusted):
    tree = {
        "jax": [jnp.arange(6).reshape(2, 3), jnp.ones(0), jnp.asarray(2), jnp.full((2, 1), 0.5)],
        "small": [jnp.ones(2, dtype) for dtype in (jnp.bfloat16, jnp.float8_e4m3fn, jnp.int4)],
        "keys": (jax.random.split(jax.random.key(0), 3), jax.random.key(1, impl="rbg")),
        "numpy": RECORDED,
    }
    jb.save_pickle(tree, path)
    assert_same(jb.load_pickle(path, trusted=trusted), tree)
    assert b"jax._src" not in path.read_bytes()


@pytest.mark.parametrize("protocol", range(6))
def test_what_pickle_itself_writes_today(path, protocol):
    cube = np.arange(24.0).reshape(2, 3, 4)
    tree = [
        *(RECORDED, cube, cube, cube.transpose(1, 0, 2), cube[::2, 1], np.zeros((0, 3)), b"", b"a"),
        *(np.array(["é", "ab"]), np.array([b"a"]), np.str_(""), np.bool_(True), np.array(1j)),
        *(np.array([3], "m8[5ms]"), np.array(["NaT"], "M8[s]"), np.dtype(">i2"), np.float32),
        np.ones(2, np.dtype([("a", "u1"), ("b", "f4", (2, 2))], align=True)),
        *(np.ones(2, jnp.bfloat16), jnp.ones(2, jnp.bfloat16), jnp.asarray(1.0), jnp.bfloat16, set),
    ]
    path.write_bytes(pickle.dumps(tree, protocol))
    found = jb.load_pickle(path)
    assert_same(found, tree)
    assert found[1] is found[2]
    assert found[1].flags.writeable
    assert found[0]["fortran"].flags.f_contiguous


@pytest.mark.parametrize(
    "name",
    [
        *("python2_protocol0", "python2_protocol2", "numpy2_protocol4", "numpy2_protocol5"),
        *("numpy1_protocol2", "numpy1_protocol4", "numpy1_protocol5"),
    ],
)
def test_files_from_older_releases(name):
    assert_same(jb.load_pickle(PICKLES / f"{name}.pkl"), RECORDED)


def test_python_2_strings_may_stay_bytes():
    found = jb.load_pickle(PICKLES / "python2_protocol2.pkl", encoding="bytes")
    assert found[b"batch_label"] == b"training batch 1 of 5"
    assert_same([found[b"data"], found[b"table"]], [RECORDED["data"], RECORDED["table"]])


@pytest.mark.parametrize("trusted", [False, True])
@pytest.mark.parametrize("version", [1, 2])
def test_each_version_of_our_own_format(version, trusted):
    weights = jnp.array([[1.5, -2]], jnp.bfloat16)
    expected = {"weights": weights, "rate": jnp.asarray(0.5), "key": jax.random.key(7)}
    assert_same(jb.load_pickle(PICKLES / f"jaxbatch_v{version}.pkl", trusted=trusted), expected)


def test_64_bit_jax_arrays_are_never_narrowed(path):
    with jax.enable_x64(True):
        jb.save_pickle(jnp.array([2**40]), path)
        assert jb.load_pickle(path).tolist() == [2**40]
    with pytest.raises(jb.DataError, match="jax_enable_x64"):
        jb.load_pickle(path)


def test_other_objects_need_trust(path):
    jb.save_pickle([fractions.Fraction(1, 3)], path)
    with pytest.raises(jb.DataError, match=r"data.pkl needs 'fractions.Fraction'.*trusted=True"):
        jb.load_pickle(path)
    assert jb.load_pickle(path, trusted=True) == [fractions.Fraction(1, 3)]
    with pytest.raises(TypeError, match="True or False"):
        jb.load_pickle(path, trusted="false")


def test_a_trusted_files_own_error_is_kept(path):
    path.write_bytes(b"cjaxbatch\nGone\n.")
    with pytest.raises(AttributeError, match="Gone"):
        jb.load_pickle(path, trusted=True)


@pytest.mark.parametrize("trusted", [False, True])
@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_a_file_cut_anywhere_is_called_truncated(path, protocol, trusted):
    whole = pickle.dumps({"a.b": np.arange(3.0), "c": 1.5}, protocol)
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(jb.DataError, match=r"data\.pkl is truncated"):
            jb.load_pickle(path, trusted=trusted)


@pytest.mark.parametrize("trusted", [False, True])
@pytest.mark.parametrize(
    "content",
    [b'{"a": 1}', b"col_a,col_b\n1,2\n", b"<html>", b"..and so on", gzip.compress(b"N.", mtime=0)],
)
def test_other_files_are_called_not_a_pickle(path, content, trusted):
    path.write_bytes(content)
    with pytest.raises(jb.DataError, match="is not a pickle"):
        jb.load_pickle(path, trusted=trusted)


def test_a_failed_save_leaves_the_old_file(path):
    jb.save_pickle("old", path)
    with pytest.raises(TypeError, match="cannot pickle 'generator'"):
        jb.save_pickle([bytes(2**20), (x for x in "ab")], path)
    with pytest.raises(TypeError, match=r"order is save_pickle\(obj, path\)"):
        jb.save_pickle(path, {})
    assert (jb.load_pickle(path), os.listdir(path.parent)) == ("old", [path.name])


@pytest.mark.slow
def test_a_killed_save_leaves_the_old_file(path):
    jb.save_pickle("old", path)
    code = f"""
        import signal, jaxbatch as jb

        class Fatal:
            def __reduce__(self):
                signal.raise_signal(signal.SIGKILL)

        jb.save_pickle([bytes(2**20), Fatal()], {str(path)!r})
    """
    assert subprocess.run(python_command(code), timeout=120).returncode == -signal.SIGKILL
    assert max(file.stat().st_size for file in path.parent.iterdir()) >= 2**20
    assert jb.load_pickle(path) == "old"
