"""Trains a temporal convolution that labels each frame of a sequence with an action.

    python examples/action_segments.py [FOLDER]

FOLDER has features/NAME.npy, groundTruth/NAME.txt and mapping.txt. Without one, this writes a
synthetic data set to a temporary folder.
"""

import argparse
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxbatch as jb

CHANNELS = 32


class TemporalConvolution(nnx.Module):
    """Dilated convolutions over time. The mask keeps padding from leaking into real frames."""

    def __init__(self, features: int, classes: int, rngs: nnx.Rngs) -> None:
        self.first = nnx.Linear(features, CHANNELS, rngs=rngs)
        self.layers = nnx.List(
            nnx.Conv(CHANNELS, CHANNELS, 3, kernel_dilation=3**i, rngs=rngs) for i in range(3)
        )
        self.head = nnx.Linear(CHANNELS, classes, rngs=rngs)

    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        x = self.first(x)
        for layer in self.layers:
            x += nnx.relu(layer(x * mask[..., None]))
        return self.head(x)


def write_synthetic(folder: Path, count: int = 160) -> None:
    """Each action has a pose of its own, under noise that hides it in any one frame."""
    rng = np.random.default_rng(0)
    actions = np.array(["rest", "walk", "wave", "jump"])
    poses = rng.normal(size=(len(actions), 3, 5, 1))
    (folder / "features").mkdir()
    (folder / "groundTruth").mkdir()
    (folder / "mapping.txt").write_text("".join(f"{i} {name}\n" for i, name in enumerate(actions)))
    for number in range(count):
        frames = int(np.clip(rng.lognormal(4.8, 0.7), 16, 600))
        labels = rng.integers(len(actions), size=frames).repeat(rng.integers(15, 60, frames))[
            :frames
        ]
        features = poses[labels] + rng.normal(0, 4, (frames, 3, 5, 1))
        np.save(folder / f"features/{number}.npy", features.swapaxes(0, 1).astype(np.float32))
        (folder / f"groundTruth/{number}.txt").write_text("\n".join(actions[labels]))


def train(folder: Path, args: argparse.Namespace) -> None:
    texts = {"labels": folder / "groundTruth", "mapping": folder / "mapping.txt"}
    source = jb.NpyFolder(folder / "features", axis=args.axis, stride=args.stride, **texts)
    training, held_out = jb.split(source, 0.2)
    loader = jb.Loader(training, args.batch_size, buckets=args.buckets)
    print(f"{len(source):,} sequences, padded to the widths {list(loader.widths)}")

    def frames_of(batch: jb.Batch) -> jax.Array:
        features = jnp.moveaxis(batch["features"], args.axis + 1, 1)
        return features.reshape(*batch.mask.shape, -1).astype(jnp.float32)

    features = jax.eval_shape(frames_of, loader.specs[0]).shape[-1]
    graph, params = nnx.split(TemporalConvolution(features, len(source.classes), nnx.Rngs(0)))
    optimizer, compiled = optax.adam(3e-3), []

    def loss_of(params: nnx.State, batch: jb.Batch) -> jax.Array:
        logits = nnx.merge(graph, params)(frames_of(batch), batch.mask)
        labels = jnp.where(batch.mask, batch["labels"], 0)  # padding has the label -100
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return jb.masked_mean(losses, batch.mask)

    @jax.jit
    def train_step(params: nnx.State, state: optax.OptState, batch: jb.Batch) -> tuple:
        compiled.append(batch.mask.shape)  # runs only when JAX meets a new shape
        loss, gradients = jax.value_and_grad(loss_of)(params, batch)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, loss

    @jax.jit
    def count_correct(params: nnx.State, batch: jb.Batch) -> jax.Array:
        guesses = nnx.merge(graph, params)(frames_of(batch), batch.mask).argmax(axis=-1)
        return (guesses == batch["labels"]).sum(axis=1, where=batch.mask)

    state, cells = optimizer.init(params), 0
    for spec in loader.specs:
        train_step.lower(params, state, spec).compile()
    for epoch in range(args.epochs):
        losses = []
        for batch in loader:
            params, state, loss = train_step(params, state, batch)
            losses.append(loss)
            cells += batch["labels"].size
        print(f"Epoch {epoch + 1}: loss {np.mean(jax.device_get(losses)):.3f}", flush=True)

    tests = jb.Loader(held_out, args.batch_size, buckets=1)
    correct = jb.predict(lambda batch: count_correct(params, batch), tests).sum()
    print(f"Accuracy on held-out frames: {correct / held_out.lengths.sum():.1%}")
    print(f"Compilations of the training step: {len(compiled)}")
    print(f"Padding: {1 - args.epochs * training.lengths.sum() / cells:.1%} of all frames")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, help="default: a synthetic data set")
    defaults = {"axis": 1, "stride": 1, "buckets": 4, "batch-size": 8, "epochs": 8}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    args = parser.parse_args()
    if args.epochs < 1 or args.axis < 0:
        parser.error("--epochs must be at least 1, and --axis, the files' time axis, at least 0")
    with tempfile.TemporaryDirectory() as scratch:
        if args.folder is None:
            print("No folder was given, so the data is synthetic.")
            write_synthetic(Path(scratch))
        try:
            train(args.folder or Path(scratch), args)
        except ValueError as error:
            parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
