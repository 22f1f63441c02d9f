"""Runs on 32 simulated devices, in a process of its own."""

import os

import pytest

from tests.helpers import ROOT, run_python

pytestmark = pytest.mark.slow

CHECKS = """
    import jax, jax.numpy as jnp, numpy as np
    from jaxbatch.device.collectives import first_copy

    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (4, 2, 4)), ("model", "data", "expert"))
    sharding = jax.NamedSharding(mesh, jax.P("data"))
    reconcile = first_copy(sharding, ("model", "expert"))

    # Every device begins with bits of its own, which as floats include NaNs and subnormal numbers.
    rng, arrays = np.random.default_rng(0), []
    for dtype in map(np.dtype, [bool, jnp.uint4, "i1", "u2", jnp.bfloat16, "f2", "i4", "f4", "c8"]):
        size, most = (32, 3, 999 * dtype.itemsize), {"bool": 2, "uint4": 16}.get(dtype.name, 256)
        own = rng.integers(most, size=size, dtype=np.uint8).view(dtype)
        parts = [*map(jax.device_put, own, mesh.devices.flat)]
        arrays.append((own, jax.make_array_from_single_device_arrays((6, 999), sharding, parts)))
    for (own, _), result in zip(arrays, reconcile([array for _, array in arrays])):
        assert result.dtype == own.dtype
        for shard in result.addressable_shards:
            first = own[4 * (shard.index[0].start // 3)]
            assert np.asarray(shard.data).tobytes() == first.tobytes(), own.dtype

    for dtype in (np.uint8, np.float32):
        pictures = jax.ShapeDtypeStruct((512, 224, 224, 3), dtype, sharding=sharding)
        used = reconcile.lower(pictures).compile().memory_analysis()
        print(used.temp_size_in_bytes / used.argument_size_in_bytes)
"""


def test_copies_get_the_first_ones_bits_and_no_device_holds_them_all():
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "32"}
    shares = [float(line) for line in run_python(CHECKS, env=env, cwd=ROOT).split()]
    assert len(shares) == 2
    assert max(shares) < 1.1
