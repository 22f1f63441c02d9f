"""Every device function must lower for accelerators, with no call back to the host."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import DATA, numbered

BLOCKS, X = np.zeros((2, 8), np.uint8), np.ones((2, 8), np.float32)
LENGTHS = np.int32([1, 2])


def tokens(**options):
    return jb.Loader(jb.TokenShards(DATA / "shard_v1.h5"), 2, **options)


def resident(**options):
    loader = jb.Loader(numbered([3, 5, 1]), 2, **options)
    return lambda data, step: data[step], loader.resident(), np.int32(0)


def members(batch):
    return batch.mask, batch.valid, batch.index, jax.random.key_data(batch.rngs)


def masked(ids):
    return jb.mask_tokens(jax.random.key(0), ids, ids > 0, mask_id=1, vocab_size=9)


CASES = {
    "encode": lambda: (lambda b: [jb.encode(b, s) for s in ("one_hot", "16bits")], BLOCKS),
    "decode": lambda: (lambda x: jb.decode(x, "8bits_11"), X),
    "embed": lambda: (jax.grad(lambda k: jb.embed(BLOCKS, "8bits01", k).sum()), X.T),
    "length_mask": lambda: (lambda n: jb.length_mask(n, 3), LENGTHS),
    "pad_ragged": lambda: (lambda x, n: jb.pad_ragged(x, n, 3), X.T, LENGTHS),
    "masked_mean": lambda: (jax.grad(jb.masked_mean), X, LENGTHS),
    "normalize": lambda: (lambda x: jb.normalize(x, [1.0] * 8, [2.0] * 8), BLOCKS),
    "unnormalize": lambda: (lambda x: jb.unnormalize(x, [1.0] * 8, [2.0] * 8), X),
    "moments": lambda: (lambda x: jb.moments(x, mask=x[:, 0] > 0), X),
    "Moments": lambda: (lambda m: m.merge(m).std(), jb.moments(X)),
    "mask_tokens": lambda: (masked, BLOCKS),
    "mlm_inputs": lambda: (jb.mlm_inputs, tokens(pack=32)[0]),
    "segment_mask": lambda: (lambda ids: jb.segment_mask(ids, causal=True), BLOCKS),
    "Batch": lambda: (members, tokens()[0]),
    "packed delivery": lambda: ((loader := tokens(pack=32)).pipeline.transfer.finish, loader[0]),
    "Resident": lambda: resident(order=jb.Balanced(), buckets=[4], too_long="crop"),
}


def lowered(function, *args, platform):
    leaves, tree = jax.tree.flatten(args)
    flat = jax.jit(lambda *leaves: jax.tree.leaves(function(*tree.unflatten(leaves))))
    return jax.export.export(flat, platforms=[platform])(*leaves).mlir_module()


def test_every_device_function_has_a_case():
    assert {n for n in jb.__all__ if ".ops." in getattr(getattr(jb, n), "__module__", "")} <= set(
        CASES
    )


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("name", CASES)
def test_lowers_and_stays_on_the_device(name, platform):
    assert "callback" not in lowered(*CASES[name](), platform=platform).replace(__file__, "")


def test_a_callback_would_be_caught():
    def calls_back(x):
        return jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    lowered(jnp.sin, jnp.ones(2), platform="tpu")
    with pytest.raises((NotImplementedError, ValueError), match=r"(?i)callback|platform"):
        lowered(calls_back, jnp.ones(2), platform="tpu")
