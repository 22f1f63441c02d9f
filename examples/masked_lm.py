"""Trains a tiny masked language model on packed batches, with new masks each epoch.

    python examples/masked_lm.py [FOLDER]

FOLDER is the output of `jaxbatch prepare`. Without one, this writes a synthetic shard.
"""

import argparse
import json
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxbatch as jb

FEATURES = 32


class Encoder(nnx.Module):
    """One transformer layer, whose attention stays within each packed sequence."""

    def __init__(self, vocab_size: int, width: int, rngs: nnx.Rngs) -> None:
        self.tokens = nnx.Embed(vocab_size, FEATURES, rngs=rngs)
        self.positions = nnx.Embed(width, FEATURES, rngs=rngs)
        self.types = nnx.Embed(2, FEATURES, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, FEATURES, decode=False, rngs=rngs)
        self.hidden = nnx.Linear(FEATURES, FEATURES, rngs=rngs)
        self.norm = nnx.LayerNorm(FEATURES, rngs=rngs)

    def __call__(self, inputs: dict[str, jax.Array]) -> jax.Array:
        x = self.tokens(inputs["input_ids"]) + self.positions(inputs["position_ids"])
        x += self.types(inputs["token_type_ids"])
        x += self.attention(x, mask=jb.attention_mask(inputs["segment_ids"]))
        return self.tokens.attend(self.norm(x + nnx.gelu(self.hidden(x))))


@nnx.jit
def train_step(model: Encoder, optimizer: nnx.Optimizer, inputs: dict) -> jax.Array:
    def loss_of(model: Encoder) -> jax.Array:
        labels = jnp.maximum(inputs["labels"], 0)
        losses = optax.softmax_cross_entropy_with_integer_labels(model(inputs), labels)
        return jb.masked_mean(losses, inputs["labels"] >= 0)

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


def write_synthetic(folder: Path) -> None:
    """Each sequence draws on the 5 words of one of 20 topics, so its context tells a masked one."""
    rng = np.random.default_rng(0)
    special = {"pad": 0, "cls": 1, "sep": 2, "mask": 3}
    (folder / "config.json").write_text(json.dumps({"vocab_size": 104, "special_tokens": special}))
    (folder / "train").mkdir()
    with jb.ShardWriter(folder / "train/epoch_0.shard0.h5") as writer:
        for length in rng.integers(6, 40, 2000):
            writer.add([1, *4 + 5 * rng.integers(20) + rng.integers(5, size=length), 2])


def train(folder: Path, args: argparse.Namespace) -> None:
    config = json.loads((folder / "config.json").read_text())
    special, vocab_size = config["special_tokens"], config["vocab_size"]

    def with_new_masks(batch: jb.Batch) -> dict[str, jax.Array]:
        inputs = jb.mlm_inputs(batch)
        ids = jnp.where(inputs["labels"] >= 0, inputs["labels"], inputs["input_ids"])  # unmasked
        maskable = batch.mask & ~jnp.isin(
            ids, np.array([i for i in special.values() if i is not None])
        )
        options = {"mask_id": special["mask"], "vocab_size": vocab_size}
        ids, labels = jb.mask_tokens(batch.rngs, ids, maskable, **options)
        return inputs | {"input_ids": ids, "labels": labels}

    source = jb.TokenShards(sorted(folder.glob("train/epoch_0.*.h5")) or folder / "train")
    options = {"pack": args.width, "too_long": "crop", "transform": with_new_masks}
    loader = jb.Loader(source, args.batch_size, **options)
    full = np.minimum(source.lengths, args.width).sum() / (
        len(loader) * args.batch_size * args.width
    )
    print(f"{len(source):,} sequences in {len(loader):,} batches, which are {full:.1%} full")

    model = Encoder(vocab_size, args.width, nnx.Rngs(0))
    optimizer, losses = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param), []
    for inputs in loader.stream(0, args.steps):
        losses.append(train_step(model, optimizer, inputs))
        if loader.step % 25 == 0 or loader.step in (1, args.steps):
            print(f"Step {loader.step}: loss {np.mean(jax.device_get(losses)):.3f}", flush=True)
            losses = []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, help="default: a synthetic shard")
    for name, default in {"width": 64, "batch-size": 16, "steps": 300}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if args.folder is None:
            print("No folder was given, so the data is synthetic.")
            write_synthetic(Path(scratch))
        try:
            train(args.folder or Path(scratch), args)
        except (OSError, ValueError) as error:
            parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
