"""Settings for all tests, and the files and names that examples in docs and docstrings use."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbatch as jb

jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture
def sample_files(tmp_path, monkeypatch):
    """Changes into a folder with a synthetic `corpus/`, `train.npz`, sequences and a shard."""
    rng = np.random.default_rng(0)
    (tmp_path / "corpus").mkdir()
    for number in range(10):
        (tmp_path / "corpus" / f"{number}.jpg").write_bytes(rng.bytes(20_000 + number))
        (tmp_path / "corpus" / f"{number}.txt").write_text(f"Line {number}.\n" * 1_000)
    blocks = rng.integers(256, size=(600, 512), dtype=np.uint8)
    np.savez_compressed(tmp_path / "train.npz", x=blocks, y=np.arange(600) % 3)
    (tmp_path / "features").mkdir()
    (tmp_path / "groundTruth").mkdir()
    (tmp_path / "mapping.txt").write_text("0 rest\n1 walk\n2 wave\n")
    for number, length in enumerate(range(5, 65, 3)):
        np.save(tmp_path / "features" / f"S{number:02}.npy", rng.random((6, length), np.float32))
        labels = rng.choice(["rest", "walk", "wave"], length)
        (tmp_path / "groundTruth" / f"S{number:02}.txt").write_text("\n".join(labels))
    with jb.ShardWriter(tmp_path / "tokens.h5") as writer:
        for length in rng.integers(2, 30, 40):
            ids = [101, 103, *rng.integers(999, 2000, length - 1), 102]
            writer.add(ids, masked_lm_positions=[1], masked_lm_label_ids=[1500])
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _doctest_setup(request, doctest_namespace):
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("sample_files")
        doctest_namespace.update(jax=jax, jb=jb, jnp=jnp, np=np)
