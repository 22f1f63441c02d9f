"""Settings for all tests, and the files and names that examples in docs and docstrings use."""

import gc
import shutil
import signal

import hdf5plugin  # noqa: F401  (If netCDF4 is imported first, h5py cannot write Blosc.)
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import write_samples
from tests.servers import web  # noqa: F401

jax.config.update("jax_numpy_rank_promotion", "raise")
collect_ignore = ["tests/formats/records/record_tfds.py"]  # a script that needs TensorFlow


def pytest_addoption(parser):
    parser.addoption(
        "--require-libraries",
        action="store_true",
        help="fail a test that would be skipped for lack of a library",
    )


def pytest_configure(config):
    if config.getoption("--require-libraries"):
        patch = pytest.MonkeyPatch()
        patch.setattr(pytest, "importorskip", _import_or_fail)
        config.add_cleanup(patch.undo)


def pytest_collection_finish():
    """Keeps the libraries' million objects out of garbage collections, which tests bring on."""
    gc.collect()
    gc.freeze()


def _import_or_fail(*arguments, import_or_skip=pytest.importorskip, **options):
    try:
        return import_or_skip(*arguments, **options)
    except pytest.skip.Exception as skip:
        pytest.fail(f"--require-libraries: {skip.msg}")


@pytest.fixture(autouse=True, scope="session")
def _cache_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAXBATCH_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def _samples(tmp_path_factory):
    return write_samples(tmp_path_factory.mktemp("samples"))


@pytest.fixture
def sample_files(_samples, tmp_path, monkeypatch):
    """Changes into a folder with a synthetic data set of each kind."""
    monkeypatch.chdir(shutil.copytree(_samples, tmp_path, dirs_exist_ok=True))


@pytest.fixture(autouse=True)
def _ctrl_c_heeded():
    """A shell's background job ignores SIGINT, and so would the processes that it starts."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(autouse=True)
def _doctest_setup(request, doctest_namespace):
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("sample_files")
        doctest_namespace.update(jax=jax, jb=jb, jnp=jnp, np=np)
