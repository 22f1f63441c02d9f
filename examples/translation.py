"""Trains a small encoder-decoder on pairs of sentences, batched by a budget of tokens.

    python examples/translation.py

The data is synthetic: a dictionary turns each word into two, so the two sides differ in length.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxbatch as jb

FEATURES, WORDS, LONGEST = 32, 32, 24
BEGIN, END = 1, 2


class Translator(nnx.Module):
    """One layer on each side. No real token attends to padding."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.words = nnx.List(nnx.Embed(WORDS, FEATURES, rngs=rngs) for _ in range(2))
        self.positions = nnx.List(nnx.Embed(LONGEST, FEATURES, rngs=rngs) for _ in range(2))
        self.encoder, self.decoder, self.cross = (
            nnx.MultiHeadAttention(2, FEATURES, decode=False, rngs=rngs) for _ in range(3)
        )
        self.hidden = nnx.Linear(FEATURES, 2 * FEATURES, rngs=rngs)
        self.head = nnx.Linear(2 * FEATURES, WORDS, rngs=rngs)

    def embed(self, side: int, ids: jax.Array) -> jax.Array:
        x = self.words[side](ids) + self.positions[side](jnp.arange(ids.shape[1])[None])
        return x * FEATURES**0.5

    def __call__(self, batch: jb.Batch) -> jax.Array:
        """Returns the logits of each target word, given the source and the words before it."""
        source_mask, target_mask = batch.mask_of("source"), batch.mask_of("target")
        x = self.embed(0, batch["source"])
        x += self.encoder(x, mask=jb.attention_mask(source_mask))
        y = self.embed(1, jnp.pad(batch["target"][:, :-1], ((0, 0), (1, 0)), constant_values=BEGIN))
        y += self.decoder(y, mask=jb.attention_mask(target_mask, causal=True))
        y += self.cross(y, x, mask=source_mask[:, None, None, :])
        return self.head(nnx.gelu(self.hidden(y)))


def synthetic(pairs: int = 2000) -> jb.Sequences:
    rng = np.random.default_rng(0)
    dictionary = rng.integers(END + 1, WORDS, (WORDS, 2))
    sources = [rng.integers(END + 1, WORDS, n) for n in rng.integers(2, LONGEST // 2, pairs)]
    targets = [np.append(dictionary[words], END) for words in sources]
    return jb.Sequences({"source": sources, "target": targets})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in {"tokens": 1024, "buckets": 4, "steps": 500}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    args = parser.parse_args()
    if min(args.buckets, args.steps) < 1 or args.tokens < 12 * LONGEST:
        parser.error(f"--buckets and --steps must be at least 1, and --tokens {12 * LONGEST}")

    training, held_out = jb.split(synthetic(), 0.1)
    loader = jb.Loader(training, jb.Budget(args.tokens), buckets=args.buckets)
    for spec in loader.specs:
        (rows, source), target = spec["source"].shape, spec["target"].shape[1]
        print(f"Shape: {rows} pairs of {source} + {target} synthetic tokens")

    (graph, params), optimizer = nnx.split(Translator(nnx.Rngs(0))), optax.adam(5e-3)

    def loss_of(params: nnx.State, batch: jb.Batch) -> jax.Array:
        logits = nnx.merge(graph, params)(batch)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["target"])
        return jb.masked_mean(losses, batch.mask_of("target"))

    @jax.jit
    def train_step(params: nnx.State, state: optax.OptState, batch: jb.Batch) -> tuple:
        loss, gradients = jax.value_and_grad(loss_of)(params, batch)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, loss

    @jax.jit
    def count_words(params: nnx.State, batch: jb.Batch) -> tuple[jax.Array, jax.Array]:
        """Returns how many of each pair's next words are guessed, and how many there are."""
        right = nnx.merge(graph, params)(batch).argmax(axis=-1) == batch["target"]
        return right.sum(axis=1, where=batch.mask_of("target")), batch["target_length"]

    state = optimizer.init(params)
    for batch in loader.stream(stop=args.steps):
        params, state, loss = train_step(params, state, batch)
        if loader.step % 100 == 0:
            print(f"Step {loader.step}: loss {float(loss):.3f}", flush=True)

    tests = jb.Loader(held_out, jb.Budget(args.tokens), buckets=1)
    right, words = jb.predict(lambda batch: count_words(params, batch), tests)
    print(f"Next-word accuracy on {len(words)} held-out pairs: {right.sum() / words.sum():.1%}")


if __name__ == "__main__":
    main()
