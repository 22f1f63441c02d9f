import ast
import sys

import pytest

from tests.helpers import ROOT, run_python

PACKAGE = ROOT / "jaxbatch"
BASE = {"arguments", "cancellation", "errors", "permutation"}
HOST = {"numpy", "jaxtyping"}
DEVICE = HOST | {"jax", "chex"}
# What each part of the package may import besides itself and the standard library.
ALLOWED = {
    **dict.fromkeys(BASE, HOST),
    "ops": DEVICE | {"arguments"},
    "io": HOST | BASE | {"h5py"},
    "sources": HOST | BASE | {"io", "h5py", "tqdm"},
    "loader": DEVICE | BASE | {"sources", "ops"},
    "compat": DEVICE | BASE | {"io", "sources", "ops", "loader"},
    "__init__": {"errors", "ops", "sources", "loader"},
}
PURE_STANDARD_LIBRARY = {"collections", "dataclasses", "functools", "math", "typing"}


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


def test_importing_starts_no_backend_and_changes_no_global_state():
    code = """
        import pickle, random, sys, threading
        import jax, numpy as np

        def state():
            seeds = pickle.dumps((random.getstate(), np.random.get_state()))
            return seeds, dict(jax.config.values), threading.active_count()

        before = state()
        import jaxbatch, jaxbatch.compat.batch_encoder
        assert state() == before
        assert not {"flax", "optax", "torch", "grain"} & sys.modules.keys()
        jax.config.update("jax_num_cpu_devices", 3)  # raises once a backend has started
        print(len(jax.devices("cpu")))
    """
    assert run_python(code) == "3\n"
