import collections
import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jaxbatch.compat import batch_encoder as legacy
from tests.helpers import DATA, run_python, write_files

with np.load(DATA / "encoders.npz") as archive:
    RECORDED = dict(archive)
BLOCKS = RECORDED.pop("blocks")
FILES = {
    "a.txt": b"a" * 512 * 7 + b"b" * 100,
    "sub/b.JPG": b"c" * 512,
    "Makefile": b"d",
    "empty.png": b"",
}


@pytest.fixture
def dataset(tmp_path):
    return legacy.Dataset.new_from_folders(write_files(tmp_path, FILES))


class Numbered:
    """A finite sampler whose iterator is a generator, which two threads cannot enter at once."""

    dataset = SimpleNamespace(cat_to_ix={"even": 0, "odd": 1})

    def __init__(self, count):
        self.count = count

    def __iter__(self):
        for number in range(self.count):
            yield SimpleNamespace(block=[number], category=["even", "odd"][number % 2])


@pytest.mark.parametrize("scheme", RECORDED)
@pytest.mark.parametrize(
    "form", [np.array, list, np.ndarray.tolist, lambda blocks: [b.tobytes() for b in blocks]]
)
def test_encoders_match_recorded_outputs(scheme, form):
    xs = getattr(legacy, f"xs_encoder_{scheme}")(form(BLOCKS))
    assert isinstance(xs, jax.Array)
    assert xs.dtype == np.int32
    np.testing.assert_array_equal(xs, RECORDED[scheme])


def test_decode_undoes_recorded_outputs():
    np.testing.assert_array_equal(legacy.decode_8bits_11(RECORDED["8bits_11"]), BLOCKS)
    np.testing.assert_array_equal(legacy.decode_8bits_11(list(RECORDED["8bits_11"])), BLOCKS)


def test_block_sizes():
    assert legacy.xs_encoder_8bits01([b"\x01"]).tolist() == [[[0] * 7 + [1]]]
    assert legacy.xs_encoder_16bits([bytes(4096)] * 2).shape == (2, 4096, 16)
    assert legacy.xs_encoder_one_hot([]).shape == (0, 512, 256)
    with pytest.raises(ValueError, match=r"Block 1 has shape \(1,\), and block 0 has \(512,\)"):
        legacy.xs_encoder_one_hot([bytes(512), b"x"])


@pytest.mark.parametrize("value", [-1, 256])
def test_values_out_of_range(value):
    with pytest.raises(ValueError, match=f"holds {value}"):
        legacy.xs_encoder_8bits01([[0, value]])
    with pytest.raises(ValueError, match=f"holds {value}"):
        legacy.one_hot([0, value], 256)


def test_one_hot():
    values = np.array([[0, 200], [43, 1]], np.uint8)
    for one_hot in (legacy.one_hot, jax.jit(legacy.one_hot, static_argnums=1)):
        result = one_hot(values, 300)
        assert result.dtype == np.float32
        np.testing.assert_array_equal(result, np.eye(300)[values])


def test_ys_encoder():
    encode = legacy.mk_ys_encoder({"a": 0, "b": 2, "c": 1})
    ys = encode(["b", "a"])
    assert (ys.tolist(), ys.dtype) == ([[0, 0, 1], [1, 0, 0]], np.int32)
    with pytest.raises(ValueError, match=r"'d'.*'a', 'b', 'c'"):
        encode(["d"])


def test_dataset(dataset, tmp_path):
    assert dataset.filenames == {str(tmp_path / name) for name in FILES}
    assert dataset.cat_to_ix == {"": 0, "JPG": 1, "png": 2, "txt": 3}
    assert legacy.Dataset(["z.b", "y.a", "z.b"]).cat_to_ix == {"a": 0, "b": 1}


def test_by_file_takes_one_block_from_each_file_in_turn(dataset):
    samples = list(itertools.islice(legacy.BlockSampler(dataset), 2400))
    for start in range(0, len(samples), 3):
        assert {sample.category for sample in samples[start : start + 3]} == {"", "JPG", "txt"}
    counts = collections.Counter((s.category, s.block.tobytes()) for s in samples)
    assert counts[("", b"d" + bytes(511))] == counts[("JPG", b"c" * 512)] == 800
    assert 65 < counts[("txt", b"b" * 100 + bytes(412))] < 135  # 100 expected
    assert len(counts) == 4


def test_by_sector_makes_every_block_equally_likely(dataset):
    samples = itertools.islice(legacy.BlockSampler(dataset, group_by="by_sector"), 100)
    assert collections.Counter(s.category for s in samples) == {"txt": 80, "JPG": 10, "": 10}


@pytest.mark.slow
def test_samples_depend_on_the_seed_and_not_on_the_process(dataset, tmp_path):
    code = """
        from itertools import islice
        from jaxbatch.compat.batch_encoder import BlockSampler, Dataset
        dataset = Dataset.new_from_folders(".")
        print(dataset.cat_to_ix, [int(s.block[0]) for s in islice(BlockSampler(dataset), 50)])
    """

    def here(seed):
        samples = itertools.islice(legacy.BlockSampler(dataset, seed=seed), 50)
        return f"{dataset.cat_to_ix} {[int(sample.block[0]) for sample in samples]}\n"

    there = run_python(code, cwd=tmp_path, env={**os.environ, "PYTHONHASHSEED": "123"})
    assert there == here(0) != here(1)


def test_batch_encoder_pairs_blocks_with_their_categories(dataset):
    encoder = legacy.BatchEncoder(legacy.BlockSampler(dataset), 5, "8bits_11")
    assert (encoder.batch_size, encoder.xs_encoder) == (5, legacy.xs_encoder_8bits_11)
    for xs, ys in itertools.islice(encoder, 4):
        firsts = legacy.decode_8bits_11(xs)[:, 0].tolist()
        categories = [{"c": "JPG", "d": ""}.get(chr(byte), "txt") for byte in firsts]
        assert ys.tolist() == encoder.ys_encoder(categories).tolist()
    assert next(legacy.BatchEncoder(legacy.BlockSampler(dataset), 2))[0].shape == (2, 512, 256)


def test_threads_share_a_finite_sampler_to_its_end():
    encoder = legacy.BatchEncoder(Numbered(2001), 10, xs_encoder=np.ravel)
    with ThreadPoolExecutor(4) as pool:
        batches = [batch for part in pool.map(list, [encoder] * 4) for batch in part]
    assert sorted(np.concatenate([xs for xs, _ in batches])) == list(range(2001))
    assert sorted(len(xs) for xs, _ in batches) == [1] + [10] * 200
    assert all((xs % 2 == np.argmax(ys, axis=1)).all() for xs, ys in batches)


def test_bad_arguments(dataset):
    with pytest.raises(ValueError, match="Unknown scheme 'bits'"):
        legacy.BatchEncoder(Numbered(1), 2, "bits")
    with pytest.raises(ValueError, match="'by_file', 'by_sector'"):
        legacy.BlockSampler(dataset, "by_folder")
    with pytest.raises(TypeError, match="new_from_folders"):
        legacy.Dataset("corpus/")
