"""The byte encoders against NumPy, and `embed` against encode-then-multiply."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

import jaxbatch as jb
from benchmarks.timing import Contender, Result, Settings, Target, race

WIDTHS = {"one_hot": 256, "8bits01": 8, "8bits_11": 8, "16bits": 16, "264bits": 264}
LOOP, LEGACY_LOOP = "NumPy loop", "NumPy loop, int64"
FEATURES = 16


def run(settings: Settings) -> Iterator[Result]:
    rng = np.random.default_rng(0)
    small, large = (
        rng.integers(256, size=(max(round(rows * settings.scale), 1), 512), dtype=np.uint8)
        for rows in (32, 256)
    )
    for scheme in WIDTHS:
        result = race(f"{scheme}, batch {len(small)}", "jit", _encoders(small, scheme), settings)
        yield result
        for loop in (LOOP, LEGACY_LOOP):
            yield Target(f"{result.title}: jit against {loop}", result.ratio(loop), "x", least=10)
    yield race(f"one_hot, batch {len(large)}", "jit", _encoders(large, "one_hot"), settings)

    kernel = jnp.asarray(rng.normal(size=(256, FEATURES)), jnp.float32)
    layers = {
        "embed": lambda blocks, kernel: jb.embed(blocks, "one_hot", kernel),
        "encode, then multiply": lambda blocks, kernel: jb.encode(blocks, "one_hot") @ kernel,
    }
    for job, wrap in (("output", lambda layer: layer), ("gradient", _gradient)):
        calls = {
            name: functools.partial(jax.jit(wrap(layer)), jnp.asarray(large), kernel)
            for name, layer in layers.items()
        }
        title = f"A first layer's {job}, batch {len(large)}, {FEATURES} features"
        yield (result := race(title, "embed", calls, settings, tolerance=1e-2))
    ratio = result.ratio("encode, then multiply")
    yield Target("Gradient through embed against one-hot", ratio, "x", least=20)


def _gradient(layer):
    """The loss is not linear, so the gradient needs the layer's output as well."""
    return jax.grad(lambda blocks, kernel: jax.nn.relu(layer(blocks, kernel)).mean(), argnums=1)


def _encoders(blocks: np.ndarray, scheme: str) -> dict[str, Contender]:
    """All start from the same bytes on the host, and all but the int64 loop give float32."""
    jitted = jax.jit(lambda blocks: jb.encode(blocks, scheme))
    refill = jax.jit(
        lambda old, blocks: jb.encode(blocks, scheme), donate_argnums=0, keep_unused=True
    )
    buffer = jnp.zeros((*blocks.shape, WIDTHS[scheme]))

    def donated() -> jax.Array:
        nonlocal buffer
        buffer = refill(buffer, blocks)
        return buffer

    return {
        "jit": lambda: jitted(blocks),
        "jit, donated buffer": donated,
        "eager": lambda: jb.encode(blocks, scheme),
        LOOP: lambda: _loop(blocks, scheme, np.float32),
        LEGACY_LOOP: lambda: _loop(blocks, scheme, np.int64),
    }


def _loop(blocks: np.ndarray, scheme: str, dtype: type) -> np.ndarray:
    """One block at a time, with vectorised NumPy inside each."""
    out = np.zeros((*blocks.shape, WIDTHS[scheme]), dtype)
    places = np.arange(blocks.shape[1])
    for block, encoded in zip(blocks, out, strict=True):
        if scheme in ("one_hot", "264bits"):
            encoded[places, block] = 1
        if scheme != "one_hot":
            bits = np.unpackbits(block).reshape(-1, 8).view(np.int8)
            if scheme == "8bits01":
                encoded[:] = bits
            elif scheme == "16bits":
                encoded[:, :8], encoded[:, 8:] = bits, 1 - bits
            else:
                encoded[:, -8:] = 2 * bits - 1
    return out
