"""Sends a test's batches the way that they go to an accelerator.

Only a loader with no sharding on a single CPU device takes another way. So any sharding will do,
and with `JAX_NUM_CPU_DEVICES=4` the one here splits each batch over four devices.
"""

import contextlib
import math
from unittest import mock

import jax


def sharding_for(batch_size):
    """Splits a batch over as many devices as divide it."""
    devices = jax.devices()[: math.gcd(batch_size, jax.device_count())]
    return jax.NamedSharding(jax.sharding.Mesh(devices, "data"), jax.P("data"))


@contextlib.contextmanager
def copies_to_devices():
    """Yields a list that gains the host arrays of each call to `jax.device_put`.

    Meanwhile every batch is copied by such a call, as only a large one otherwise is.
    """
    copies, put = [], jax.device_put

    def noting(tree, *args, **options):
        copies.append(jax.tree.leaves(tree))
        return put(tree, *args, **options)

    with (
        mock.patch.object(jax, "device_put", noting),
        mock.patch("jaxbatch.device.transfer._EARLY_COPY_BYTES", 0),
    ):
        yield copies
