"""Trains a residual network by the usual ImageNet recipe, and gives its top-1 and top-5 accuracy.

    python examples/imagenet.py [FOLDER] [--size 224] [--width 64] [--batch-size 256]

The folder holds train/ and val/, each with a subfolder for each class. Without one it uses
synthetic pictures. The recipe is a random resized crop, a flip, RandAugment, Mixup or CutMix, and
label smoothing. Evaluation resizes the shorter side and takes the middle 87.5%.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import shapes
from flax import nnx

import jaxbatch as jb

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BLENDS = jb.mixup, jb.cutmix  # which take turns


class Block(nnx.Module):
    """Halves the picture, and adds a convolution of the result to it.

    It normalises each picture by itself, so that filler cannot reach the other rows.
    """

    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs) -> None:
        self.halve = nnx.Conv(inputs, outputs, (3, 3), strides=2, rngs=rngs)
        self.norm = nnx.GroupNorm(outputs, num_groups=1, rngs=rngs)
        self.refine = nnx.Conv(outputs, outputs, (3, 3), rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.relu(self.norm(self.halve(x)))
        return nnx.relu(x + self.refine(x))


class Network(nnx.Module):
    """Blocks down to about 8 pixels, and a mean over the picture."""

    def __init__(self, size: int, width: int, classes: int, rngs: nnx.Rngs) -> None:
        widths = [width * 2**at for at in range(max(round(np.log2(size / 8)), 1))]
        self.blocks = nnx.Sequential(*map(Block, [3, *widths], widths, [rngs] * len(widths)))
        self.head = nnx.Linear(widths[-1], classes, rngs=rngs)

    def __call__(self, pixels: jax.Array) -> jax.Array:
        return self.head(self.blocks(jb.normalize(pixels, MEAN, STD, scale=255)).mean(axis=(1, 2)))


def augment(batch: jb.Batch, classes: int) -> jb.Batch:
    keys = batch.rngs
    images = jb.rand_augment(keys, jb.flip(keys, batch["image"]))
    mixed = [f(keys, images, batch["label"], batch.valid, classes=classes) for f in BLENDS]
    images, labels = jax.tree.map(lambda a, b: jnp.where(batch.step % 2, a, b), *mixed)
    return batch.replace(image=images, label=optax.smooth_labels(labels, 0.1))


@nnx.jit
def train_step(model: Network, optimizer: nnx.Optimizer, batch: jb.Batch) -> None:
    def loss_of(model: Network) -> jax.Array:
        losses = optax.softmax_cross_entropy(model(batch["image"]), batch["label"])
        return jb.masked_mean(losses, batch.valid)

    optimizer.update(model, nnx.grad(loss_of)(model))


def run(folder: Path, size: int, width: int, batch_size: int, epochs: int) -> None:
    training = jb.Images(folder / "train", size, crop="random")
    held_out = jb.Images(folder / "val", size, resize=size * 8 // 7, classes=training.classes)
    classes = len(training.classes)
    loader = jb.Loader(training, batch_size, transform=lambda batch: augment(batch, classes))
    model, steps = (
        nnx.jit(lambda: Network(size, width, classes, nnx.Rngs(0)))(),
        epochs * len(loader),
    )
    schedule = optax.warmup_cosine_decay_schedule(0, 5e-3, steps // 20, steps)
    optimizer = nnx.Optimizer(model, optax.adamw(schedule, weight_decay=0.05), wrt=nnx.Param)
    for batch in loader.stream(0, steps):
        train_step(model, optimizer, batch)

    @nnx.jit
    def rank(model: Network, batch: jb.Batch) -> jax.Array:
        """Returns how many other classes score as high as the right one."""
        scores = model(batch["image"])
        return (~(scores < jnp.take_along_axis(scores, batch["label"][:, None], 1))).sum(axis=1) - 1

    ranks = jb.predict(lambda batch: rank(model, batch), jb.Loader(held_out, batch_size))
    print(f"On {len(ranks):,} pictures: top-1 {np.mean(ranks < 1):.1%}", end=", ")
    print(f"top-5 {np.mean(ranks < 5):.1%}")


if __name__ == "__main__":
    shapes.main(run, __doc__, size=32, width=16, batch_size=32, epochs=30)
