import gc

import jax
import numpy as np
import pytest

import jaxbatch as jb
from benchmarks.timing import compilations
from jaxbatch.storage.buffers import aligned_empty

ROW = 2**17  # two rows of float32 are large enough to go around the jitted call
X = np.arange(5, dtype=np.float32)[:, None].repeat(ROW, axis=1) + 1


class Views:
    """Hands out its own memory, and only ever reads it."""

    thread_safe = True

    def __init__(self):
        self.x = aligned_empty((4, ROW), X.dtype)
        self.x[:] = X[:4]

    def __len__(self):
        return 4

    def read(self, rows):
        return {"x": self.x[rows[0] : rows[-1] + 1]}


@pytest.mark.skipif(
    [device.platform for device in jax.devices()] != ["cpu"], reason="only a CPU shares memory"
)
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
