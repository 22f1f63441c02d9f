import os

import numpy as np
import pytest

import jaxbatch as jb
import jaxbatch.mini_tf as tf
from tests.helpers import DATA

VALUES = {
    "net/w": np.float32([[1.5, -2]]),
    "file": np.float64(1 + 1e-12),
    "version": np.int64(2**40),
    "flags": np.array([True, False]),
    "half": np.array([0.5, 3], "bfloat16"),
}


@pytest.fixture
def saved(session, tmp_path):
    """A saver, its two variables, which have changed since it saved them, and its path."""
    a, b = tf.Variable(1.0, name="a"), tf.Variable([2.0, 3.0], name="b")
    tf.global_variables_initializer().run()
    saver = tf.train.Saver()
    path = saver.save(session, tmp_path / "model")
    session.run([a.assign(0), b.assign([0, 0])])
    return saver, a, b, path


@pytest.mark.parametrize("stored", [False, True])
def test_every_dtype_comes_back_whole_also_from_version_1(session, tmp_path, stored):
    variables = {name: tf.Variable(value, name=name) for name, value in VALUES.items()}
    tf.global_variables_initializer().run()
    tf.train.Saver().save(session, tmp_path / "model", 7)
    with tf.Session() as fresh:
        folder = DATA / "mini_tf_v1" if stored else tmp_path
        tf.train.Saver().restore(fresh, tf.train.latest_checkpoint(folder))
        for name, value in fresh.run(variables).items():
            np.testing.assert_array_equal(value, VALUES[name], strict=True)


def test_a_var_list_picks_and_renames(session, saved):
    _, a, b, path = saved
    other = tf.Variable([0.0, 0.0])
    tf.train.Saver({"b": other}).restore(session, path)
    tf.train.Saver([a]).restore(session, path + ".mini_tf.npz")
    assert np.hstack(session.run([a, b, other])).tolist() == [1, 0, 0, 2, 3]


@pytest.mark.parametrize(("most", "kept"), [(2, "13"), (None, "123")])
def test_a_saver_deletes_only_its_own_oldest(session, saved, tmp_path, most, kept):
    saver = tf.train.Saver(max_to_keep=most)
    for step in (1, 2, 1, 3):
        saver.save(session, tmp_path / "model", step)
    moved = tmp_path.rename(f"{tmp_path}-moved")
    names = {"checkpoint.mini_tf.json", "model.mini_tf.npz"}
    assert set(os.listdir(moved)) == names | {f"model-{step}.mini_tf.npz" for step in kept}
    assert tf.train.latest_checkpoint(moved) == str(moved / "model-3")


def test_a_failed_save_leaves_the_old_checkpoint(session, saved, tmp_path, monkeypatch):
    def fill_the_disk(file, **arrays):
        file.write(b"PK")
        raise OSError("no space")

    saver, a, _, path = saved
    monkeypatch.setattr(np, "savez", fill_the_disk)
    for step in (None, 2):
        with pytest.raises(OSError, match="no space"):
            saver.save(session, path, step)
    saver.restore(session, tf.train.latest_checkpoint(tmp_path))
    assert (a.eval(), len(os.listdir(tmp_path))) == (1, 2)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("c", 1.0, "no variable 'c', only 'a', 'b'"),
        ("b", [1.0], r"'b' as float32 of shape \(2,\)"),
        ("b", [1, 2], "'b' as float32 .*int32"),
    ],
)
def test_another_model_is_refused_whole(session, saved, name, value, message):
    _, a, _, path = saved
    with pytest.raises(ValueError, match=message):
        tf.train.Saver({"a": a, name: tf.Variable(value)}).restore(session, path)
    assert a.eval() == 0


def test_damaged_newer_and_foreign_files_are_named(session, saved, tmp_path):
    saver, _, _, path = saved
    file = tmp_path / "model.mini_tf.npz"
    whole = file.read_bytes()
    for damaged in (b"", whole[:-30], whole.replace(np.float32([2, 3]).tobytes(), bytes(8))):
        file.write_bytes(damaged)
        with pytest.raises(jb.DataError, match=r"model\.mini_tf\.npz is damaged"):
            saver.restore(session, path)
    np.savez(file, version=2)
    with pytest.raises(jb.DataError, match=r"version 2.*Upgrade"):
        saver.restore(session, path)
    file.unlink()
    with pytest.raises(FileNotFoundError, match=r"no checkpoint .*model"):
        saver.restore(session, path)
    (tmp_path / "model.index").touch()
    with pytest.raises(jb.DataError, match="TensorFlow's checkpoint format"):
        saver.restore(session, path)
    (tmp_path / "checkpoint.mini_tf.json").write_text("[")
    with pytest.raises(jb.DataError, match="json is damaged"):
        tf.train.latest_checkpoint(tmp_path)
    (tmp_path / "checkpoint.mini_tf.json").rename(tmp_path / "checkpoint")
    with pytest.raises(jb.DataError, match="TensorFlow's checkpoint format"):
        tf.train.latest_checkpoint(tmp_path)


def test_mistakes(session, tmp_path):
    with pytest.raises(ValueError, match="no variable to save"):
        tf.train.Saver()
    tf.Variable(1.0, name="v")
    with pytest.raises(ValueError, match=r'"v".* not initialised'):
        tf.train.Saver().save(session, tmp_path / "model")
    with pytest.raises(ValueError, match="save_path is None"):
        tf.train.Saver().restore(session, tf.train.latest_checkpoint(tmp_path))
