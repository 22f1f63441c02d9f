"""Trains a small classifier on a folder of recordings, with one folder for each class.

    python examples/speech.py [FOLDER]

Without a folder, it writes synthetic clips of rising, falling and level tones. The loader gives
padded samples, and the spectrogram is taken on the device, inside the step.
"""

import argparse
import tempfile
from pathlib import Path

import jax
import numpy as np
import optax
import soundfile
from flax import nnx

import jaxbatch as jb

RATE, MELS, CHANNELS = 16_000, 40, 32
LONGEST, BUDGET = 4 * RATE, 32 * RATE  # samples in a row, and in a batch


class Classifier(nnx.Module):
    """Two convolutions along time, and the mean over a clip's own frames."""

    def __init__(self, classes: int, rngs: nnx.Rngs) -> None:
        self.first = nnx.Conv(MELS, CHANNELS, 9, rngs=rngs)
        self.second = nnx.Conv(CHANNELS, CHANNELS, 5, kernel_dilation=4, rngs=rngs)
        self.head = nnx.Linear(CHANNELS, classes, rngs=rngs)

    def __call__(self, batch: jb.Batch) -> jax.Array:
        x, frames = jb.log_mel(batch["audio"], batch["length"], rate=RATE, mels=MELS)
        mask = jb.length_mask(frames, x.shape[1])[..., None]
        x = (x - jb.masked_mean(x, mask, axis=1)[:, None]) / 4
        # Padding is zeroed before each layer, or it would reach a clip's last frames.
        for layer in self.first, self.second:
            x = nnx.relu(layer(x * mask))
        return self.head(jb.masked_mean(x, mask, axis=1))


@nnx.jit
def train_step(model: Classifier, optimizer: nnx.Optimizer, batch: jb.Batch) -> None:
    def loss_of(model: Classifier) -> jax.Array:
        losses = optax.softmax_cross_entropy_with_integer_labels(model(batch), batch["label"])
        return jb.masked_mean(losses, batch.valid)

    optimizer.update(model, nnx.grad(loss_of)(model))


@nnx.jit
def is_correct(model: Classifier, batch: jb.Batch) -> jax.Array:
    return model(batch).argmax(axis=-1) == batch["label"]


def write_synthetic(folder: Path) -> Path:
    """Writes clips of several lengths, rates and formats, as a real collection has."""
    rng = np.random.default_rng(0)
    for name, octaves in {"falling": -1, "level": 0, "rising": 1}.items():
        (folder / name).mkdir()
        for number in range(40):
            rate, suffix = [(16_000, "wav"), (22_050, "flac")][number % 2]
            pitch = rng.uniform(500, 900) * 2 ** np.linspace(
                0, octaves, int(rate * rng.uniform(0.3, 1))
            )
            tone = 0.3 * np.sin(2 * np.pi * np.cumsum(pitch) / rate)
            clip = tone + rng.normal(0, 0.02, tone.size)
            soundfile.write(folder / name / f"{number}.{suffix}", clip, rate)
    return folder


def train(folder: Path, epochs: int, buckets: int) -> None:
    clips = jb.Audio(folder, RATE)
    minutes = clips.lengths.sum() / RATE / 60
    print(f"{len(clips):,} clips of {len(clips.classes)} classes, {minutes:,.1f} minutes in all")
    training, held_out = jb.split(clips, 0.25, stratify="label")
    # Batches of short clips have more rows. A long clip gives another part each epoch.
    shapes = {"buckets": buckets, "max_width": LONGEST, "too_long": "crop"}
    loader = jb.Loader(training, jb.Budget(BUDGET), **shapes)

    model = nnx.jit(lambda: Classifier(len(clips.classes), nnx.Rngs(0)))()
    steps = epochs * len(loader)
    schedule = optax.cosine_decay_schedule(1e-2, steps)
    optimizer = nnx.Optimizer(model, optax.adam(schedule), wrt=nnx.Param)
    for batch in loader.stream(0, steps):
        train_step(model, optimizer, batch)
    tests = jb.Loader(held_out, jb.Budget(BUDGET), **shapes)
    correct = jb.predict(lambda batch: is_correct(model, batch), tests)
    print(f"Accuracy on {len(correct):,} held-out clips: {correct.mean():.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, nargs="?", help="default: synthetic clips")
    parser.add_argument("--epochs", type=int, default=20, help="default: %(default)s")
    parser.add_argument("--buckets", type=int, default=2, help="default: %(default)s")
    args = parser.parse_args()
    if min(args.epochs, args.buckets) < 1:
        parser.error("--epochs and --buckets must be at least 1")
    with tempfile.TemporaryDirectory() as scratch:
        try:
            train(args.folder or write_synthetic(Path(scratch)), args.epochs, args.buckets)
        except jb.DataError as error:
            raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
