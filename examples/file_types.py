"""Trains a classifier that tells a file's type from any 512 bytes of it.

    python examples/file_types.py [FOLDER]

A file's type is its extension. Without a folder, this uses the running Python's own files.
"""

import argparse
import os
import sysconfig

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from tqdm import tqdm

import jaxbatch as jb

BATCH_SIZE = 128
MIN_FILES = 5  # a type needs some files to learn from and some to be tested on
MAX_TEST_STEPS = 100


class Classifier(nnx.Module):
    """Looks up a vector for each byte, then finds patterns in runs of 4 and of 16 bytes."""

    def __init__(self, classes: int, rngs: nnx.Rngs) -> None:
        self.table = nnx.Param(jax.random.normal(rngs.params(), (256, 16)))
        self.short = nnx.Linear(4 * 16, 64, rngs=rngs)
        self.long = nnx.Linear(4 * 64, 128, rngs=rngs)
        self.head = nnx.Linear(2 * 128, classes, rngs=rngs)

    def __call__(self, blocks: jax.Array) -> jax.Array:
        x = jb.embed(blocks, "one_hot", self.table[...])
        for layer in (self.short, self.long):
            x = nnx.relu(layer(x.reshape(len(x), -1, layer.in_features)))
        return self.head(jnp.concatenate([x.mean(axis=1), x.max(axis=1)], axis=-1))


@nnx.jit
def train_step(model: Classifier, optimizer: nnx.Optimizer, batch: jb.Batch) -> jax.Array:
    def loss_of(model: Classifier) -> jax.Array:
        logits = model(batch["block"])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])
        return jb.masked_mean(losses, batch.valid)

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


@nnx.jit
def count_guesses(model: Classifier, batch: jb.Batch) -> jax.Array:
    """Counts the valid rows by true class and guessed class."""
    guesses = model(batch["block"]).argmax(axis=-1)
    counts = jnp.zeros((model.head.out_features,) * 2, jnp.int32)
    return counts.at[batch["label"], guesses].add(batch.valid.astype(jnp.int32))


def files_per_class(source) -> np.ndarray:
    labels, _ = source.runs("label")  # one entry a file
    return np.bincount(labels, minlength=len(source.classes))


def commonest_types(folders: list[str], most: int) -> jb.FileBlocks:
    everything = jb.FileBlocks(folders)
    counts = dict(zip(everything.classes, files_per_class(everything), strict=True))
    types = [name for name, count in counts.items() if name and count >= MIN_FILES]
    if len(types) < 2:
        raise jb.DataError(
            f"Training needs 2 extensions with {MIN_FILES} or more files each, and "
            f"{', '.join(folders)} has {len(types)}. Name a folder with more kinds of file."
        )
    types = sorted(types, key=counts.get, reverse=True)[:most]
    return jb.FileBlocks(folders, classes=types, unknown="skip")


def python_folders() -> list[str]:
    folders = {sysconfig.get_path(name) for name in ("stdlib", "include", "purelib")}
    return sorted(filter(os.path.isdir, folders))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", help="default: this Python's own installation")
    parser.add_argument("--steps", type=int, default=1500, help="default: %(default)s")
    parser.add_argument("--classes", type=int, default=8, help="the most; default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    args = parser.parse_args()
    if args.steps < 1 or args.classes < 2 or args.seed < 0:
        parser.error("--steps must be at least 1, --classes at least 2 and --seed at least 0")

    try:
        source = commonest_types([args.folder] if args.folder else python_folders(), args.classes)
    except jb.DataError as error:
        parser.exit(1, f"{error}\n")
    train, held_out = jb.split(source, 0.2, stratify="label", seed=args.seed)
    print(f"{len(source.files):,} files, {len(source):,} blocks of 512 bytes", flush=True)

    # Each file counts the same, or a few huge libraries would be most of the data.
    options = {"seed": args.seed, "order": jb.Balanced("file"), "on_error": "mask"}
    model = Classifier(len(source.classes), nnx.Rngs(args.seed))
    schedule = optax.cosine_decay_schedule(5e-3, args.steps)
    optimizer = nnx.Optimizer(model, optax.adam(schedule), wrt=nnx.Param)
    batches = jb.Loader(train, BATCH_SIZE, **options).stream(0, args.steps)
    with tqdm(batches, "Training", total=args.steps, mininterval=1) as progress:
        for step, batch in enumerate(progress):
            loss = train_step(model, optimizer, batch)
            if step % 20 == 0:
                progress.set_postfix(loss=f"{loss:.3f}", refresh=False)

    tests = jb.Loader(held_out, BATCH_SIZE, **options)
    batches = tests.stream(0, min(len(tests), MAX_TEST_STEPS))
    counts = np.asarray(sum(count_guesses(model, batch) for batch in batches))
    blocks, files = counts.sum(axis=1), files_per_class(held_out)
    print(f"\n{'type':<12}{'held-out files':>16}{'blocks':>9}{'correct':>9}")
    for label, name in enumerate(source.classes):
        share = f"{counts[label, label] / blocks[label]:.1%}" if blocks[label] else "-"
        print(f"{name!r:<12}{files[label]:>16,}{blocks[label]:>9,}{share:>9}")
    print(f"\nAccuracy on held-out files: {counts.trace() / blocks.sum():.1%}")
    majority = source.classes[blocks.argmax()]
    print(f"Majority-class baseline:    {blocks.max() / blocks.sum():.1%} (always {majority!r})")


if __name__ == "__main__":
    main()
