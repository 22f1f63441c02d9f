"""Trains a small convolutional network on a folder with a subfolder of pictures for each class.

    python examples/photos.py [FOLDER] [--size 32] [--epochs 10]

Without a folder it draws synthetic pictures of stripes, dots and checks.
"""

import argparse
import collections
import tempfile
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx

import jaxbatch as jb

try:
    from PIL import Image
except ImportError as error:
    raise SystemExit(f'{error}. Install it with pip install ".[examples]".') from None

BATCH_SIZE = 32


class Classifier(nnx.Module):
    """Three convolutions, and a mean over the picture."""

    def __init__(self, classes: int, rngs: nnx.Rngs) -> None:
        self.first = nnx.Conv(3, 16, (3, 3), strides=2, rngs=rngs)
        self.second = nnx.Conv(16, 32, (3, 3), strides=2, rngs=rngs)
        self.third = nnx.Conv(32, 32, (3, 3), strides=2, rngs=rngs)
        self.head = nnx.Linear(32, classes, rngs=rngs)

    def __call__(self, pixels: jax.Array) -> jax.Array:
        x = jb.normalize(pixels, 127.5, 64)
        for layer in (self.first, self.second, self.third):
            x = nnx.relu(layer(x))
        return self.head(x.mean(axis=(1, 2)))


@nnx.jit
def train_step(model: Classifier, optimizer: nnx.Optimizer, batch: jb.Batch) -> None:
    def loss_of(model: Classifier) -> jax.Array:
        losses = optax.softmax_cross_entropy(model(batch["image"]), batch["label"])
        return jb.masked_mean(losses, batch.valid)

    optimizer.update(model, nnx.grad(loss_of)(model))


def train(folder: Path, size: int, epochs: int) -> None:
    files = jb.Files(folder, kind=jb.Images.KIND)
    training, held_out = jb.split(files, 0.2, stratify="label")
    classes = len(files.classes)
    print(f"{len(files):,} pictures in {classes} classes", flush=True)

    def augment(batch: jb.Batch) -> jb.Batch:
        images = jb.flip(batch.rngs, batch["image"])
        images, labels = jb.mixup(batch.rngs, images, batch["label"], batch.valid, classes=classes)
        return batch.replace(image=images, label=labels)

    crops = jb.Images(training, size, crop="random", area=(0.4, 1))
    loader = jb.Loader(crops, BATCH_SIZE, transform=augment, on_error="mask")
    model, steps = nnx.jit(lambda: Classifier(classes, nnx.Rngs(0)))(), epochs * len(loader)
    schedule = optax.cosine_decay_schedule(1e-2, steps)
    optimizer = nnx.Optimizer(model, optax.adam(schedule), wrt=nnx.Param)
    for batch in loader.stream(0, steps):
        train_step(model, optimizer, batch)

    @jax.jit
    def classify(batch: jb.Batch) -> tuple[jax.Array, jax.Array]:
        return model(batch["image"]).argmax(axis=-1), batch["label"]

    tests = jb.Loader(jb.Images(held_out, size), BATCH_SIZE, on_error="mask")
    guesses, labels = map(np.ma.compressed, jb.predict(classify, tests))  # without bad files
    print(f"Accuracy on {len(labels):,} held-out pictures: {np.mean(guesses == labels):.1%}")
    wrong = guesses != labels
    mistakes = collections.Counter(zip(labels[wrong], guesses[wrong], strict=True))
    for (label, guess), count in mistakes.most_common(3):
        print(f"{count} of {files.classes[label]!r} taken for {files.classes[guess]!r}")


def draw_pictures(folder: Path) -> None:
    """Writes JPEG files of many sizes, each with a pattern at a random angle in two colours."""
    rng = np.random.default_rng(0)
    patterns = {
        "checks": lambda u, v: u * v > 0,
        "dots": lambda u, v: u + v > 1.2,
        "stripes": lambda u, v: u > 0,
    }
    for name, pattern in patterns.items():
        (folder / name).mkdir()
        for number in range(100):
            y, x = np.indices(rng.integers(60, 90, 2)) * rng.uniform(0.3, 0.45)
            turned = (x + 1j * y) * np.exp(1j * rng.uniform(0, np.pi))
            ink, paper = rng.integers(100, size=3), rng.integers(156, 256, size=3)
            marked = pattern(np.sin(turned.real), np.sin(turned.imag))
            pixels = np.where(marked[..., None], ink, paper).astype(np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{number}.jpg")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, nargs="?", help="default: synthetic pictures")
    parser.add_argument("--size", type=int, default=32, help="default: %(default)s")
    parser.add_argument("--epochs", type=int, default=10, help="default: %(default)s")
    args = parser.parse_args()
    if args.epochs < 1 or args.size < 1:
        parser.error("--epochs and --size must be at least 1")
    with tempfile.TemporaryDirectory() as scratch:
        if args.folder is None:
            draw_pictures(Path(scratch))
        try:
            train(args.folder or Path(scratch), args.size, args.epochs)
        except jb.DataError as error:
            raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
