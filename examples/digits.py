"""Trains a classifier on scikit-learn's 8 x 8 digits, and draws the augmented images that it sees.

    python examples/digits.py [--grid digits.png]

The images stay bytes until they reach the device, where they are augmented and normalised.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxbatch as jb

try:
    import dm_pix
    from PIL import Image
    from sklearn.datasets import load_digits
except ImportError as error:
    raise SystemExit(f'{error}. Install it with pip install ".[examples]".') from None

SIDE, ZOOM = 8, 8  # the grid has SIDE x SIDE images, which are one batch
BATCH_SIZE = SIDE**2


class Classifier(nnx.Module):
    """One convolution and one hidden layer."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.edges = nnx.Conv(1, 16, (3, 3), rngs=rngs)
        self.hidden = nnx.Linear(8 * 8 * 16, 64, rngs=rngs)
        self.head = nnx.Linear(64, 10, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = nnx.relu(self.edges(images)).reshape(len(images), -1)
        return self.head(nnx.relu(self.hidden(x)))


def augment(key: jax.Array, image: jax.Array) -> jax.Array:
    """Turns one image and varies its gamma. dm_pix expects values from 0 to 1."""
    whether, turn, gamma = jax.random.split(key, 3)
    # Turning blurs so small an image, so half of them stay as sharp as the held-out ones.
    angle = jax.random.bernoulli(whether) * jax.random.uniform(turn, minval=-0.25, maxval=0.25)
    return dm_pix.random_gamma(gamma, dm_pix.rotate(image, angle), 0.7, 1.4)


@nnx.jit
def train_step(model: Classifier, optimizer: nnx.Optimizer, batch: jb.Batch) -> None:
    def loss_of(model: Classifier) -> jax.Array:
        logits = model(batch["image"])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])
        return jb.masked_mean(losses, batch.valid)

    optimizer.update(model, nnx.grad(loss_of)(model))


@nnx.jit
def is_correct(model: Classifier, batch: jb.Batch) -> jax.Array:
    return model(batch["image"]).argmax(axis=-1) == batch["label"]


def save_grid(pixels: jax.Array, path: Path) -> None:
    grid = np.block([list(row) for row in np.asarray(pixels).reshape(SIDE, SIDE, 8, 8)])
    Image.fromarray(grid.repeat(ZOOM, axis=0).repeat(ZOOM, axis=1)).save(path, "PNG")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=20, help="default: %(default)s")
    parser.add_argument("--grid", type=Path, default="digits.png", help="default: %(default)s")
    args = parser.parse_args()
    if args.epochs < 1 or not args.grid.parent.is_dir() or args.grid.is_dir():
        parser.error("--epochs must be at least 1, and --grid a file in a folder that exists")

    digits = load_digits()
    images = np.rint(digits.images * (255 / 16)).astype(np.uint8)[..., None]
    train, held_out = jb.split({"image": images, "label": digits.target}, 0.2, stratify="label")
    mean, std = jb.mean_std(jb.Loader(train, BATCH_SIZE), "image")
    print(f"{len(train):,} training images: mean {mean[0]:.3f}, deviation {std[0]:.3f}")

    def plain(batch: jb.Batch) -> jb.Batch:
        return batch.replace(image=jb.normalize(batch["image"], mean, std))

    def augmented(batch: jb.Batch) -> jb.Batch:
        # A row's key depends on the epoch and the example, but not on the batch that it is in.
        pixels = 255 * jax.vmap(augment)(batch.rngs, batch["image"] / 255)
        return plain(batch.replace(image=pixels))

    loader = jb.Loader(train, BATCH_SIZE, transform=augmented)
    save_grid(jb.unnormalize(loader[0]["image"], mean, std, dtype=jnp.uint8), args.grid)
    print(f"The first batch is in {args.grid}", flush=True)

    model, steps = nnx.jit(lambda: Classifier(nnx.Rngs(0)))(), args.epochs * len(loader)
    optimizer = nnx.Optimizer(
        model, optax.adam(optax.cosine_decay_schedule(5e-3, steps)), wrt=nnx.Param
    )
    for batch in loader.stream(0, steps):
        train_step(model, optimizer, batch)
    tests = jb.Loader(held_out, BATCH_SIZE, transform=plain)
    correct = jb.predict(lambda batch: is_correct(model, batch), tests)
    print(f"Accuracy on {len(correct)} held-out images: {correct.mean():.1%}")


if __name__ == "__main__":
    main()
