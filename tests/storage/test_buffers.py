import gc

import jax
import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch.storage import buffers
from jaxbatch.storage.buffers import aligned_empty

BYTES = np.dtype(np.uint8)


@pytest.mark.slow
@pytest.mark.parametrize(
    "hold", [lambda a: a[5:], lambda a: a.reshape(2, -1).T[::2], lambda a: a.data, jax.device_put]
)
def test_memory_is_used_again_only_once_nothing_refers_to_it(hold):
    first = aligned_empty((2**20,), BYTES)
    first[:], address = 1, first.ctypes.data
    held = hold(first)
    del first
    gc.collect()
    for other in [aligned_empty((2**20,), BYTES) for _ in range(8)]:
        other[:] = 2
    assert (np.asarray(held) == 1).all()
    assert address % 64 == 0


@pytest.mark.parametrize("count", [1, 20])
def test_memory_is_used_again(count):
    arrays = [aligned_empty((2**20,), BYTES) for _ in range(count)]
    # Holding the blocks keeps the allocator from handing out the same addresses by itself.
    blocks = [array.base.base.obj for array in arrays]
    del arrays
    again = [aligned_empty((2**20,), BYTES) for _ in range(count)]
    assert all(any(np.shares_memory(array, block) for block in blocks) for array in again)


def test_at_most_256_mib_is_kept():
    arrays = [aligned_empty((2**24,), BYTES) for _ in range(20)]
    del arrays
    assert 2**27 < sum(block.nbytes for block in buffers._spare) <= 2**28


def test_large_batches_that_are_kept_never_change():
    x = np.arange(40, dtype=np.float32)[:, None].repeat(2**16, axis=1)
    kept = list(jb.Loader({"x": x}, 2).stream(0, 200))[::7]
    for _ in jb.Loader({"x": -x}, 2).stream(0, 200):
        pass
    for batch in kept:
        np.testing.assert_array_equal(batch["x"], x[np.asarray(batch.index)])


def test_a_loop_reuses_batches_of_any_size_and_then_gives_them_back():
    class Large:
        thread_safe = True

        def __len__(self):
            return 64

        def read(self, rows):
            return {"x": np.broadcast_to(rows.astype(np.uint8)[:, None], (len(rows), 2**25))}

    seen = []
    for batch in jb.Loader(Large(), 3, workers=3, prefetch=0).stream(0, 4):
        assert np.asarray(batch["x"])[:, -1].tolist() == batch.index.tolist()
        del batch
        gc.collect()
        seen += [block.nbytes for block in buffers._spare]
    assert max(seen) == 2**27
    assert sum(block.nbytes for block in buffers._spare) <= 2**28
