"""Every device function must lower for accelerators, with no call back to the host."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch.loader.loader import pipeline_of
from tests.helpers import DATA, numbered

BLOCKS, X = np.zeros((2, 8), np.uint8), np.ones((2, 8), np.float32)
LENGTHS = np.int32([1, 2])
KEYS, PIXELS = np.zeros((2, 2), np.uint32), np.zeros((2, 5, 6, 3), np.uint8)


def tokens(**options):
    return jb.Loader(jb.TokenShards(DATA / "shard_v1.h5"), 2, **options)


def resident(source=None, **options):
    loader = jb.Loader(source or numbered([3, 5, 1]), 2, **options)
    return lambda data, step: data[step], loader.resident(), np.int32(0)


def members(batch):
    return batch.mask, batch.valid, batch.index, batch.step, jax.random.key_data(batch.rngs)


def masked(ids):
    return jb.mask_tokens(jax.random.key(0), ids, ids > 0, mask_id=1, vocab_size=9)


def blended(blend, x):
    return blend(jax.random.key(0), x, LENGTHS, LENGTHS > 0, classes=3)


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
    "lm_inputs": lambda: (lambda b: jb.lm_inputs(b, eos_id=2), tokens(pack=32)[0]),
    "attention_mask": lambda: (lambda ids: jb.attention_mask(ids, causal=True), BLOCKS),
    "mixup": lambda: (functools.partial(blended, jb.mixup), X),
    "cutmix": lambda: (functools.partial(blended, jb.cutmix), np.ones((2, 4, 4, 3), np.float32)),
    "flip": lambda: (lambda k, x, b: jb.flip(k, x, x[..., 0], boxes=b), KEYS, PIXELS, X[:, :4]),
    "pad_crop": lambda: (lambda k, x: jb.pad_crop(k, x, 2), KEYS, PIXELS),
    "color_jitter": lambda: (jb.color_jitter, KEYS, PIXELS),
    "rand_augment": lambda: (jb.rand_augment, KEYS, PIXELS),
    "spec_augment": lambda: (jb.spec_augment, KEYS, np.ones((2, 9, 8), np.float32), LENGTHS),
    "log_mel": lambda: (
        lambda x, n: jb.log_mel(x, n, rate=16_000),
        np.ones((2, 800), np.float32),
        LENGTHS,
    ),
    "Batch": lambda: (members, tokens()[0]),
    "packed delivery": lambda: (pipeline_of(loader := tokens(pack=32)).transfer.finish, loader[0]),
    "microbatches": lambda: resident(buckets=1, microbatches=2, transform=members),
    "Resident": lambda: resident(order=jb.Balanced(), buckets=[4], too_long="crop"),
    "resident mixture": lambda: resident(jb.mix([{"x": X}, {"x": X}], [2, 1])),
}


def lowered(function, *args, platform):
    leaves, tree = jax.tree.flatten(args)
    flat = jax.jit(lambda *leaves: jax.tree.leaves(function(*tree.unflatten(leaves))))
    return jax.export.export(flat, platforms=[platform])(*leaves).mlir_module()


def waits_for_host(module):
    """Whether it has a branch, or a loop that does not count up to a fixed number.

    For those, XLA copies a value from a GPU to the host, which decides what to run next.
    """
    counted = (
        r"cond \{\s+(?:%c\w* = stablehlo.constant .*\s+)?"
        r"(%\w+) = stablehlo.compare +LT, %iterArg\w*, %(?!iterArg).*\s+stablehlo.return \1 "
    )
    # `platform_dependent` leaves two branches on a constant, which XLA takes as it compiles.
    settled = (
        r'(%\w+) = "stablehlo.case"\(%c\w*\) \(\{(?:\s+stablehlo.return %c.*\s+\}.*)+'
        r'\s+%\S+ = "stablehlo.case"\(\1\)'
    )
    loops, branches = module.count("stablehlo.while"), re.findall(r"hlo\.(case|if)\b", module)
    known = len(re.findall(counted, module)), 2 * len(re.findall(settled, module))
    return loops > known[0] or len(branches) > known[1]


def test_every_device_function_has_a_case():
    assert {n for n in jb.__all__ if ".ops." in getattr(getattr(jb, n), "__module__", "")} <= set(
        CASES
    )


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("name", CASES)
def test_lowers_and_stays_on_the_device(name, platform):
    module = lowered(*CASES[name](), platform=platform)
    # Whatever leaves the device is a custom call or a transfer. These calls only mark shardings.
    targets = set(re.findall(r'custom_call @"?([\w.]+)', module))
    assert targets <= {"Sharding", "cu_threefry2x32_ffi"}
    assert not re.search(r"stablehlo\.(send|recv|infeed|outfeed)", module)
    assert not waits_for_host(module)


def test_a_wait_for_the_host_would_be_caught():
    def halved(x):
        return jax.lax.while_loop(lambda x: x.max() > 1, lambda x: x / 2, x)

    def chosen(x):
        return jax.lax.cond(x.max() > 1, jnp.sin, jnp.cos, x)

    def repeated(x):
        return jax.lax.fori_loop(0, x.argmax(), lambda _, x: x / 2, x)

    def on_accelerators(x):
        return jax.lax.platform_dependent(x, cpu=jnp.sin, default=chosen)

    for function in (halved, chosen, repeated, on_accelerators):
        assert waits_for_host(lowered(function, X, platform="cuda")), function


def test_a_callback_would_be_caught():
    def calls_back(x):
        return jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    lowered(jnp.sin, jnp.ones(2), platform="tpu")
    with pytest.raises((NotImplementedError, ValueError), match=r"(?i)callback|platform"):
        lowered(calls_back, jnp.ones(2), platform="tpu")
