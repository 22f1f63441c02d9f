"""Trains a small network to give each pixel its class, and measures the mean IoU.

    python examples/segmentation.py [FOLDER --classes 21] [--size 32]

The folder holds pictures in train/ and val/, and a PNG of class numbers for each at the same place
under masks/. The number 255 is not scored. Without a folder it uses synthetic pictures.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import shapes
from flax import nnx

import jaxbatch as jb

BATCH_SIZE, WIDTH, UNSCORED = 16, 16, 255


class Network(nnx.Module):
    """Convolutions with growing gaps, so that a pixel sees far at the picture's own size."""

    def __init__(self, classes: int, rngs: nnx.Rngs) -> None:
        self.first = nnx.Conv(3, WIDTH, (3, 3), rngs=rngs)
        self.wider = nnx.List(
            nnx.Conv(WIDTH, WIDTH, (3, 3), kernel_dilation=gap, rngs=rngs) for gap in (2, 4, 8)
        )
        self.head = nnx.Linear(WIDTH, classes, rngs=rngs)

    def __call__(self, pixels: jax.Array) -> jax.Array:
        x = nnx.relu(self.first(jb.normalize(pixels, 127.5, 64)))
        for layer in self.wider:
            x += nnx.relu(layer(x))
        return self.head(x)


def augment(batch: jb.Batch) -> jb.Batch:
    images, masks = jb.flip(batch.rngs, batch["image"], batch["mask"])
    return batch.replace(image=jb.color_jitter(batch.rngs, images, brightness=0.2), mask=masks)


@nnx.jit
def train_step(model: Network, optimizer: nnx.Optimizer, batch: jb.Batch) -> None:
    scored = batch.valid[:, None, None] & (batch["mask"] != UNSCORED)

    def loss_of(model: Network) -> jax.Array:
        labels = jnp.where(scored, batch["mask"], 0).astype(jnp.int32)
        losses = optax.softmax_cross_entropy_with_integer_labels(model(batch["image"]), labels)
        return jb.masked_mean(losses, scored)

    optimizer.update(model, nnx.grad(loss_of)(model))


@nnx.jit
def overlaps(model: Network, batch: jb.Batch) -> tuple[jax.Array, jax.Array]:
    """Returns the pixels in the intersection and in the union, for each row and class."""
    scores, truth = model(batch["image"]), batch["mask"][..., None]
    classes = jnp.arange(scores.shape[-1])[None, None, None]
    guessed = (scores.argmax(axis=-1, keepdims=True) == classes) & (truth != UNSCORED)
    return (guessed & (truth == classes)).sum((1, 2)), (guessed | (truth == classes)).sum((1, 2))


def run(folder: Path, classes: int, size: int, epochs: int) -> None:
    def images(split: str, **crop: object) -> jb.Images:
        masks = {"mask": folder / "masks" / split / "{stem}.png"}
        return jb.Images(folder / split, size, masks=masks, label=None, **crop)

    loader = jb.Loader(images("train", crop="random", area=(0.5, 1)), BATCH_SIZE, transform=augment)
    model, steps = nnx.jit(lambda: Network(classes, nnx.Rngs(0)))(), epochs * len(loader)
    schedule = optax.cosine_decay_schedule(1e-2, steps)
    optimizer = nnx.Optimizer(model, optax.adam(schedule), wrt=nnx.Param)
    for batch in loader.stream(0, steps):
        masks = np.asarray(batch["mask"])
        if (largest := masks[masks != UNSCORED].max(initial=0)) >= classes:
            raise ValueError(f"A mask holds the class {largest}. Pass a larger --classes.")
        train_step(model, optimizer, batch)

    held_out = jb.Loader(images("val", crop="pad"), BATCH_SIZE)
    both, either = jb.predict(lambda batch: overlaps(model, batch), held_out)
    seen = either.any(axis=0)
    score = np.mean(both.sum(axis=0)[seen] / either.sum(axis=0)[seen])
    print(f"Mean IoU of {seen.sum()} classes on {len(both):,} pictures: {score:.1%}")


if __name__ == "__main__":
    shapes.main(run, __doc__, classes=1 + len(shapes.SHAPES), size=32, epochs=8)
