"""Learns from unlabelled pictures as SimCLR does, by telling which two views are of one picture.

    python examples/contrastive.py [FOLDER] [--size 32]

The folder holds pictures in train/ and val/. Without one it uses synthetic pictures.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import shapes
from flax import nnx
from imagenet import Network

import jaxbatch as jb

BATCH_SIZE, WIDTH, FEATURES, TEMPERATURE = 32, 16, 32, 0.2


def augment(batch: jb.Batch) -> jb.Batch:
    """Each of a row's two views gets its own draws."""
    views = jb.color_jitter(batch.rngs, batch["image"], probability=0.8, grey=0.2)
    return batch.replace(image=jb.flip(batch.rngs, views))


def matches(model: Network, batch: jb.Batch) -> tuple[jax.Array, jax.Array]:
    """Returns how like each view is to every other, and the place of its partner."""
    views = batch["image"].reshape(-1, *batch["image"].shape[2:])
    features = model(views)
    features *= jax.lax.rsqrt((features**2).sum(axis=1, keepdims=True) + 1e-6)
    is_candidate = batch.valid.repeat(2)[None] & ~jnp.eye(len(views), dtype=bool)
    scores = jnp.where(is_candidate, features @ features.T / TEMPERATURE, -1e9)
    return scores, jnp.arange(len(views)) ^ 1


@nnx.jit
def train_step(model: Network, optimizer: nnx.Optimizer, batch: jb.Batch) -> None:
    def loss_of(model: Network) -> jax.Array:
        losses = optax.softmax_cross_entropy_with_integer_labels(*matches(model, batch))
        return jb.masked_mean(losses, batch.valid.repeat(2))

    optimizer.update(model, nnx.grad(loss_of)(model))


@nnx.jit
def finds_partner(model: Network, batch: jb.Batch) -> jax.Array:
    scores, partners = matches(model, batch)
    return (scores.argmax(axis=1) == partners).reshape(-1, 2)


def run(folder: Path, size: int, epochs: int) -> None:
    def loader(split: str) -> jb.Loader:
        views = jb.Images(folder / split, size, crop="random", area=(0.4, 1), views=2, label=None)
        return jb.Loader(views, BATCH_SIZE, transform=augment)

    def report(when: str) -> None:
        found = jb.predict(lambda batch: finds_partner(model, batch), held_out)
        print(f"Held-out views whose nearest is their partner, {when}: {np.mean(found):.1%}")

    training, held_out = loader("train"), loader("val")
    model = nnx.jit(lambda: Network(size, WIDTH, FEATURES, nnx.Rngs(0)))()
    schedule = optax.cosine_decay_schedule(5e-3, steps := epochs * len(training))
    optimizer = nnx.Optimizer(model, optax.adam(schedule), wrt=nnx.Param)
    report("before")
    for batch in training.stream(0, steps):
        train_step(model, optimizer, batch)
    report("after")


if __name__ == "__main__":
    shapes.main(run, __doc__, size=32, epochs=25)
