"""Trains a small text classifier on Parquet, tokenising each row as it is read.

    python examples/fine_tune.py ["reviews/train-*.parquet"] [--text text] [--label label]

Without a path it writes synthetic reviews. To fine-tune a pretrained model, put its tokenizer in
`tokenise` and its encoder in `Classifier`: the data's side stays as it is.
"""

import argparse
import re
import tempfile
import zlib
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx

import jaxbatch as jb

try:
    import pyarrow as pa
    import pyarrow.parquet as pq
except ImportError as error:
    raise SystemExit(f'{error}. Install it with pip install ".[examples]".') from None

VOCABULARY, WIDTH, BATCH_SIZE = 2**14, 128, 64
MOODS = {
    "bad": ["dull", "broken", "late", "rude"],
    "fair": ["plain", "usual", "passable", "modest"],
    "good": ["lovely", "quick", "sturdy", "kind"],
}


class Classifier(nnx.Module):
    """Averages the embeddings of a text's words."""

    def __init__(self, classes: int, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(VOCABULARY, 32, rngs=rngs)
        self.head = nnx.Linear(32, classes, rngs=rngs)

    def __call__(self, batch: jb.Batch) -> jax.Array:
        words = self.embed(batch["input_ids"])
        return self.head(jb.masked_mean(words, batch.mask, axis=1))


@nnx.jit
def train_step(model: Classifier, optimizer: nnx.Optimizer, batch: jb.Batch) -> None:
    def loss_of(model: Classifier) -> jax.Array:
        losses = optax.softmax_cross_entropy_with_integer_labels(model(batch), batch["label"])
        return jb.masked_mean(losses, batch.valid)

    optimizer.update(model, nnx.grad(loss_of)(model))


@nnx.jit
def is_correct(model: Classifier, batch: jb.Batch) -> jax.Array:
    return model(batch).argmax(axis=-1) == batch["label"]


def tokenise(text: str) -> np.ndarray:
    """Hashes the first words, so that no vocabulary is needed."""
    words = re.findall(r"\w+", text.lower())[:WIDTH]
    return np.array([zlib.crc32(word.encode()) % VOCABULARY for word in words], np.uint16)


def write_reviews(path: Path, count: int = 2000) -> Path:
    """A quarter of each review's words tell its mood."""
    rng, rows = np.random.default_rng(0), []
    for mood in rng.choice(list(MOODS), count).tolist():
        choices = MOODS[mood] + [
            "the",
            "it",
            "was",
            "and",
            "a",
            "my",
            "very",
            "this",
            "but",
            "so",
            "for",
            "with",
        ]
        rows.append({"text": " ".join(rng.choice(choices, rng.integers(8, 60))), "label": mood})
    pq.write_table(pa.Table.from_pylist(rows), path)
    return path


def fine_tune(table: jb.Table, column: str, epochs: int) -> None:
    def encode(row: dict, rng: np.random.Generator) -> dict:
        return {"input_ids": tokenise(row[column]), "label": row["label"]}

    train, held_out = (
        jb.Loader(jb.map_rows(part, encode, width=WIDTH), BATCH_SIZE)
        for part in jb.split(table, 0.2, stratify="label")
    )
    model = nnx.jit(lambda: Classifier(len(table.classes), nnx.Rngs(0)))()
    optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
    for epoch in range(1, epochs + 1):
        for batch in train:
            train_step(model, optimizer, batch)
        correct = jb.predict(lambda batch: is_correct(model, batch), held_out)
        print(f"Epoch {epoch}: {correct.mean():.1%} of {len(correct):,} held-out rows", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", nargs="?", help="whatever jb.Table reads; default: synthetic")
    parser.add_argument("--text", default="text", help="the column of texts")
    parser.add_argument("--label", default="label", help="the column of classes")
    parser.add_argument("--epochs", type=int, default=3, help="default: %(default)s")
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error("--epochs must be at least 1")
    with tempfile.TemporaryDirectory() as folder:
        data = args.data or write_reviews(Path(folder) / "reviews.parquet")
        try:
            table = jb.Table(data, fields=[args.text], label=args.label)
            if not isinstance(table[0][args.text], str):
                parser.error(f"--text must name a column of text, but {args.text!r} is not one")
            print(table)
            fine_tune(table, args.text, args.epochs)
        except ValueError as error:
            raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
