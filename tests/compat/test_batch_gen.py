import random

import jax
import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch.compat.batch_gen import BatchGenerator
from tests.helpers import DATA, slow_pad


@pytest.fixture
def arrays(tmp_path):
    arrays = {f"{n:02}.npy": np.random.default_rng(n).random((3, n, 2, 1)) for n in range(1, 12)}
    for name, array in arrays.items():
        np.save(tmp_path / name, array)
    (tmp_path / "README").touch()
    (tmp_path / "old").mkdir()
    np.save(tmp_path / "old" / "01.npy", array)
    return arrays


def test_matches_the_recorded_batch(tmp_path):
    with np.load(DATA / "padded_batch.npz") as recorded:
        for name in "abc":
            np.save(tmp_path / f"{name}.npy", recorded[f"input_{name}"])
        generator = BatchGenerator(f"{tmp_path}/", 3, 3, 2, 2)
        generator.list_of_examples = ["a.npy", "b.npy", "c.npy"]
        for found, name in zip(generator.next_batch(5), ["batch", "mask"], strict=True):
            assert isinstance(found, jax.Array)
            np.testing.assert_array_equal(found, recorded[name], strict=True)
    assert not generator.has_next()


@pytest.mark.parametrize(("buckets", "widths"), [(None, range(7)), (2, [3, 6]), ([4, 9], [4, 9])])
def test_a_pass_takes_every_file_once(tmp_path, arrays, buckets, widths):
    generator = BatchGenerator(tmp_path, 2, 3, 2, 1, buckets=buckets)
    generator.read_data()
    assert generator.num_batches(2) == 6
    for start in range(0, 11, 2):
        assert generator.has_next()
        rows = [arrays[name][:, ::2] for name in generator.list_of_examples[start : start + 2]]
        width = min(w for w in widths if w >= max(row.shape[1] for row in rows))
        batch, mask = generator.next_batch(2)
        np.testing.assert_array_equal(batch, slow_pad(rows, width, axis=1).astype(np.float32))
        np.testing.assert_array_equal(mask, slow_pad(rows, width, axis=1) > 0)
    assert not generator.has_next()
    with pytest.raises(IndexError, match="No examples are left"):
        generator.next_batch(2)


@pytest.mark.parametrize("options", [{}, {"seed": 7}])
def test_the_order_is_that_of_a_seeded_generator_of_its_own(tmp_path, arrays, options):
    before, shuffler, expected = (
        random.getstate(),
        random.Random(options.get("seed", 42)),
        [*arrays],
    )
    generator = BatchGenerator(tmp_path, 1, 3, 2, 1, **options)
    for call in (generator.read_data, generator.reset):
        call()
        shuffler.shuffle(expected)
        assert (generator.list_of_examples, generator.index) == (expected, 0)
        generator.index = 5
    assert random.getstate() == before


def test_a_bad_file_is_named_and_nothing_is_skipped(tmp_path, arrays):
    (tmp_path / "empty.npy").touch()
    np.save(tmp_path / "thin.npy", np.zeros((1, 4, 2, 1)))
    generator = BatchGenerator(tmp_path, 1, 3, 2, 1)
    generator.read_data()
    for name, message in {"empty": "empty", "thin": r"\(3, T, 2, 1\)", "gone": "not among"}.items():
        generator.list_of_examples = ["01.npy", f"{name}.npy"]
        with pytest.raises(jb.DataError, match=f"{name}.npy'.*{message}"):
            generator.next_batch(2)
        assert generator.index == 0
