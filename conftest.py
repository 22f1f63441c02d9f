"""Settings for all tests, and the files and names that examples in docs and docstrings use."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbatch as jb

jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture
def sample_files(tmp_path, monkeypatch):
    """Changes into a folder with a synthetic `corpus/` and `train.npz`."""
    rng = np.random.default_rng(0)
    (tmp_path / "corpus").mkdir()
    for number in range(10):
        (tmp_path / "corpus" / f"{number}.jpg").write_bytes(rng.bytes(20_000 + number))
        (tmp_path / "corpus" / f"{number}.txt").write_text(f"Line {number}.\n" * 1_000)
    blocks = rng.integers(256, size=(600, 512), dtype=np.uint8)
    np.savez_compressed(tmp_path / "train.npz", x=blocks, y=np.arange(600) % 3)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _doctest_setup(request, doctest_namespace):
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("sample_files")
        doctest_namespace.update(jax=jax, jb=jb, jnp=jnp, np=np)
