import ast
import sys

import pytest

import jaxbatch as jb
from tests.helpers import ROOT, run_python

PACKAGE = ROOT / "jaxbatch"
BASE = {path.stem for path in PACKAGE.glob("[!_]*.py")} - {"pickles"}
HOST = BASE | {"numpy", "jaxtyping", "ml_dtypes"}
DEVICE = HOST | {"jax", "chex"}
FORMAT_LIBRARIES = {
    "h5py",
    "hdf5plugin",
    "pyarrow",
    "PIL",
    "cv2",
    "simplejpeg",
    "soundfile",
    "soxr",
}
FORMAT_LIBRARIES |= {"miniaudio", "cftime", "dateutil", "tokenizers", "jinja2", "huggingface_hub"}
FORMAT_LIBRARIES |= {"array_record", "google_crc32c", "xarray", "zarr"}
# The way that a batch goes. Each folder may import those before it.
WAY = ["storage", "columns", "formats", "sources", "plan", "read", "ops", "device", "loader"]


def before(folder):
    return set(WAY[: WAY.index(folder)])


# What each part of the package may import besides itself and the standard library.
ALLOWED = {
    **dict.fromkeys(BASE, HOST),
    "progress": {"tqdm"},
    "storage": HOST | {"fsspec", "aiohttp", "yarl", "huggingface_hub", "backports", "compression"},
    "columns": HOST | {"storage"},
    "formats": HOST | before("formats") | FORMAT_LIBRARIES,
    "sources": HOST | before("sources") | {"h5py", "pyarrow"},
    "plan": HOST | {"sources"},
    "read": HOST | before("read") | {"cloudpickle"},
    "ops": DEVICE - BASE | {"arguments", "casting", "dm_pix"},
    "device": DEVICE | before("device"),
    "loader": DEVICE | before("loader"),
    "pickles": DEVICE | {"storage", "formats"},
    "statistics": DEVICE | set(WAY),
    "inspection": HOST | set(WAY) | {"statistics", "h5py", "matplotlib"},
    "corpus": HOST | before("plan") | {"h5py"},
    "cli": BASE | {"__version__", "corpus", "inspection"},
    "graph": DEVICE - BASE | {"arguments"},
    "mini_tf": DEVICE | {"graph", "storage"},
    "compat": DEVICE | set(WAY) | {"pickles", "statistics", "corpus", "mini_tf"},
    "__main__": {"cli"},
    "__init__": {"lazy_loader"},
}
PURE_STANDARD_LIBRARY = {"collections", "dataclasses", "functools", "math", "typing", "warnings"}


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    "path", sorted(PACKAGE.rglob("*.py")), ids=lambda path: str(path.relative_to(PACKAGE))
)
def test_imports_run_one_way(path):
    part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
    standard = PURE_STANDARD_LIBRARY if part == "ops" else sys.stdlib_module_names
    for module in imported_modules(path):
        top, *rest = module.split(".")
        assert "_src" not in rest
        if top == "jaxbatch":
            assert rest[0] in ALLOWED[part] | {part}
        else:
            assert top in ALLOWED[part] or top in standard


@pytest.mark.slow
def test_importing_starts_no_backend_and_changes_no_global_state():
    code = """
        import importlib, pickle, pkgutil, random, sys, threading
        import jax, numpy as np

        def state():
            seeds = pickle.dumps((random.getstate(), np.random.get_state()))
            return seeds, dict(jax.config.values), threading.active_count()

        before = state()
        import jaxbatch
        for module in pkgutil.walk_packages(jaxbatch.__path__, "jaxbatch."):
            importlib.import_module(module.name)
        assert state() == before
        assert not {"flax", "optax", "torch", "grain"} & sys.modules.keys()
        jax.config.update("jax_num_cpu_devices", 3)  # raises once a backend has started
        print(len(jax.devices("cpu")))
    """
    assert run_python(code) == "3\n"


def test_every_public_name_can_be_imported():
    assert all(getattr(jb, name).__name__.endswith(name) for name in jb.__all__)
    assert set(jb.__all__) <= set(dir(jb))


def test_the_package_alone_does_not_import_jax():
    assert run_python("import jaxbatch, sys; print('jax' in sys.modules)") == "False\n"
