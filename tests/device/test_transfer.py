import gc
import platform

import jax
import numpy as np
import pytest

import jaxbatch as jb
from benchmarks.timing import compilations
from benchmarks.workloads.base import aligned
from tests.helpers import run_python

ROW = 2**17  # two rows of float32 are large enough to go around the jitted call
X = np.arange(5, dtype=np.float32)[:, None].repeat(ROW, axis=1) + 1

on_one_cpu = pytest.mark.skipif(
    [device.platform for device in jax.devices()] != ["cpu"], reason="only one CPU has shortcuts"
)


class Views:
    """Hands out its own memory, and only ever reads it."""

    thread_safe = True

    def __init__(self):
        self.x = aligned((4, ROW), X.dtype)
        self.x[:] = X[:4]

    def __len__(self):
        return 4

    def read(self, rows):
        return {"x": self.x[rows[0] : rows[-1] + 1]}


@on_one_cpu
@pytest.mark.parametrize("transform", [None, lambda batch: {"x": batch["x"], "v": batch.valid}])
def test_a_large_field_is_not_copied(transform):
    source = Views()
    batch = jb.Loader(source, 2, order="sequential", transform=transform, workers=1)[1]
    assert batch["x"].unsafe_buffer_pointer() == source.x[2:].ctypes.data


def test_each_leaf_of_a_result_keeps_its_place():
    def transform(batch):
        x, y = batch["x"], batch["y"]
        return {"a": [y, None, x + y], "b": (x, batch.index, x), "c": batch}

    loader = jb.Loader({"x": X, "y": 10 * X}, 2, transform=transform)
    for out in loader:
        (y, nothing, total), (x, index, again) = out["a"], out["b"]
        expected = np.where(np.asarray(index)[:, None] < 0, 0, X[np.asarray(index)])
        for array, times in ((x, 1), (again, 1), (out["c"]["x"], 1), (y, 10), (total, 11)):
            assert isinstance(array, jax.Array)
            np.testing.assert_array_equal(array, times * expected)
        assert nothing is None
    assert jax.tree.structure(loader.specs[0]) == jax.tree.structure(out)
    assert loader.specs[0]["b"][0] == jax.ShapeDtypeStruct((2, ROW), np.float32)


def test_donating_a_batch_leaves_the_source_as_it_was():
    source = Views()
    step = jax.jit(lambda x: -x, donate_argnums=0)
    results = [step(batch["x"]) for batch in jb.Loader(source, 2, order="sequential")]
    np.testing.assert_array_equal(np.concatenate(results), -X[:4])
    np.testing.assert_array_equal(source.x, X[:4])


def test_under_a_mesh_large_and_small_fields_lie_alike():
    with jax.set_mesh(jax.make_mesh((1,), ("data",))):
        batch = jb.Loader({"x": X, "small": X[:, :1]}, 2)[0]
    assert batch["x"].sharding == batch["small"].sharding


def test_a_result_that_is_no_array_is_named():
    with pytest.raises(TypeError, match="'name'"):
        jb.Loader({"x": X}, 2, transform=lambda batch: {"x": -batch["x"], "name": "cat"})[0]


def test_a_later_loader_of_the_same_shapes_compiles_nothing():
    jb.Loader({"x": X}, 3)[0]
    gc.collect()
    with compilations() as later:
        jb.Loader({"x": X}, 3, seed=1)[0]
    assert later["count"] == 0


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("transform", [None, lambda batch: {"x": batch["x"] + 0}])
def test_a_write_to_the_array_changes_later_batches_only(transform, eager):
    x = X.copy()
    loader = jb.Loader({"x": x}, 2, order="sequential", transform=transform)
    with jax.disable_jit(eager):
        before = loader[0]["x"]
        x[:] = 0
        after = loader[0]["x"]
    np.testing.assert_array_equal(before, X[:2])
    assert not after.any()


@pytest.mark.parametrize("view", [np.asfortranarray, lambda x: x[::2], lambda x: x[:, ::-1]])
def test_an_array_in_another_layout_gives_the_same_rows(view):
    x = view(np.arange(4 * ROW, dtype=np.float32).reshape(4, ROW))
    batches = jb.Loader({"x": x}, 2, order="sequential")
    np.testing.assert_array_equal(np.concatenate([batch["x"] for batch in batches]), x)


@pytest.mark.parametrize("transform", [lambda batch: batch["x"], lambda batch: batch["x"] + 0])
def test_a_view_that_is_kept_of_a_batch_never_changes(transform):
    loader = jb.Loader({"x": X[:4]}, 2, order="sequential", transform=transform)
    kept = [np.asarray(x)[:, 1:] for step, x in enumerate(loader.stream(0, 24)) if step % 3 == 0]
    assert [np.unique(x).tolist() for x in kept] == [[1, 2], [3, 4]] * 4


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators have other rules")
@pytest.mark.parametrize(
    ("arguments", "steps", "most"),
    [
        # A result has 1,024 pages.
        ('{"x": np.arange(500)}, 1, transform=lambda b: jnp.broadcast_to(b["x"], 2**20)', 200, 50),
        # Each of a batch's results has 32.
        ('jb.TokenFile(".", 1024, dtype="u2", cache_bytes=0), 32, transform=jb.lm_inputs', 1000, 5),
    ],
    ids=["4 MiB", "128 KiB"],
)
@on_one_cpu
def test_results_do_not_fault_at_every_page(tmp_path, arguments, steps, most):
    np.zeros(10**7, np.uint16).tofile(tmp_path / "a.bin")
    code = f"""
        import os, resource
        import jax, jax.numpy as jnp, numpy as np, jaxbatch as jb

        def faults_by(stop):
            for batch in loader.stream(stop=stop):
                jax.block_until_ready(batch)
            return resource.getrusage(resource.RUSAGE_SELF).ru_minflt

        os.chdir({str(tmp_path)!r})
        loader = jb.Loader({arguments})
        before = faults_by({steps})
        print((faults_by({3 * steps}) - before) // {2 * steps})
    """
    assert int(run_python(code)) < most
