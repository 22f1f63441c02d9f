"""Trains a small network on the pictures of a TFDS folder, with no TensorFlow installed.

    python examples/tfds_classifier.py ~/tensorflow_datasets/mnist [--test validation]

The folder needs a feature `image`, a class label `label`, and the split `train`.
"""

import argparse

import jax
import numpy as np
import optax

import jaxbatch as jb

SIDE, HIDDEN, BATCH_SIZE = 28, 128, 128
OPTIMIZER = optax.adam(1e-3)


def logits_of(weights: list[jax.Array], pixels: jax.Array) -> jax.Array:
    x = jb.normalize(pixels, 127.5, 127.5).reshape(len(pixels), -1)
    return jax.nn.relu(x @ weights[0]) @ weights[1]


@jax.jit
def update(weights: list[jax.Array], state: optax.OptState, batch: jb.Batch) -> tuple:
    def loss_of(weights: list[jax.Array]) -> jax.Array:
        logits = logits_of(weights, batch["image"])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])
        return jb.masked_mean(losses, batch.valid)

    changes, state = OPTIMIZER.update(jax.grad(loss_of)(weights), state)
    return optax.apply_updates(weights, changes), state


def run(folder: str, test: str, steps: int) -> None:
    training, held_out = (
        jb.TFExamples(folder, split=split, fields=["image", "label"]) for split in ("train", test)
    )
    print(f"Splits: {training.splits}. Classes: {len(training.classes):,}", flush=True)
    shapes = (SIDE * SIDE * 3, HIDDEN), (HIDDEN, len(training.classes))
    keys, initial = jax.random.split(jax.random.key(0)), jax.nn.initializers.he_normal()
    weights = [*map(initial, keys, shapes)]
    state = OPTIMIZER.init(weights)
    for batch in jb.Loader(jb.Images(training, SIDE), BATCH_SIZE).stream(0, steps):
        weights, state = update(weights, state, batch)

    def is_right(batch: jb.Batch) -> jax.Array:
        return logits_of(weights, batch["image"]).argmax(axis=-1) == batch["label"]

    right = jb.predict(jax.jit(is_right), jb.Loader(jb.Images(held_out, SIDE), BATCH_SIZE))
    print(f"Accuracy on the {len(held_out):,} pictures of {test!r}: {np.mean(right):.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", help="a data set that TFDS prepared, or its URL")
    parser.add_argument("--test", default="test", help="the held-out split (default: test)")
    parser.add_argument("--steps", type=int, default=1000, help="default: %(default)s")
    try:
        run(**vars(parser.parse_args()))
    except ValueError as error:
        raise SystemExit(str(error)) from None
