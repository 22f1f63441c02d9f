"""Trains a small GPT on a token file. If it is killed, a rerun goes on to the very same result.

    python examples/gpt.py [TOKENS --dtype uint16 --vocab-size 50257] --checkpoint FILE

TOKENS is what `jb.TokenFile` takes, such as nanoGPT's train.bin. Without it, this writes a
synthetic file.
"""

import argparse
import hashlib
import tempfile
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx

import jaxbatch as jb

FEATURES, HEADS = 32, 2


class Block(nnx.Module):
    """Self-attention, then a hidden layer."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.norms = nnx.List(nnx.LayerNorm(FEATURES, rngs=rngs) for _ in range(2))
        self.attention = nnx.MultiHeadAttention(HEADS, FEATURES, decode=False, rngs=rngs)
        self.up = nnx.Linear(FEATURES, 4 * FEATURES, rngs=rngs)
        self.down = nnx.Linear(4 * FEATURES, FEATURES, rngs=rngs)

    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        x += self.attention(self.norms[0](x), mask=mask)
        return x + self.down(nnx.gelu(self.up(self.norms[1](x))))


class GPT(nnx.Module):
    """A decoder whose attention stays within each document."""

    def __init__(self, vocab_size: int, length: int, layers: int, rngs: nnx.Rngs) -> None:
        self.tokens = nnx.Embed(vocab_size, FEATURES, rngs=rngs)
        self.positions = nnx.Embed(length, FEATURES, rngs=rngs)
        self.blocks = nnx.List(Block(rngs) for _ in range(layers))
        self.norm = nnx.LayerNorm(FEATURES, rngs=rngs)

    def __call__(self, inputs: dict[str, jax.Array]) -> jax.Array:
        x = self.tokens(inputs["input_ids"]) + self.positions(inputs["position_ids"])
        mask = jb.attention_mask(inputs["segment_ids"], causal=True)
        for block in self.blocks:
            x = block(x, mask)
        return self.tokens.attend(self.norm(x))


def write_synthetic(path: Path, vocab_size: int) -> Path:
    """Each document counts up in steps of 1 or 2, which leaves a loss of at least log(2)."""
    rng = np.random.default_rng(0)
    documents = [rng.integers(1, 3, length).cumsum() for length in rng.integers(20, 200, 200)]
    tokens = np.concatenate([[*1 + document % (vocab_size - 1), 0] for document in documents])
    np.save(path, tokens.astype(np.min_scalar_type(vocab_size)))
    return path


def train(args: argparse.Namespace) -> None:
    def expand(batch: jb.Batch) -> dict[str, jax.Array]:
        return jb.lm_inputs(batch, eos_id=args.eos_id)

    source = jb.TokenFile(args.tokens, args.length, dtype=args.dtype)
    held_out = np.arange(len(source)) >= len(source) - min(len(source) // 10 + 1, 1000)
    loader = jb.Loader(jb.subset(source, ~held_out), args.batch_size, transform=expand)

    model = GPT(args.vocab_size, args.length, args.layers, nnx.Rngs(0))
    (graph, params), optimizer = nnx.split(model), optax.adam(5e-3)
    state = params, optimizer.init(params)

    @jax.jit
    def summed_losses(params: nnx.State, inputs: dict) -> tuple[jax.Array, jax.Array]:
        """Returns each row's summed loss, and how many labels it has."""
        logits, labels = nnx.merge(graph, params)(inputs), inputs["labels"]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels.clip(0))
        return losses.sum(axis=1, where=labels >= 0), (labels >= 0).sum(axis=1)

    def mean_loss(params: nnx.State, inputs: dict) -> jax.Array:
        losses, counts = summed_losses(params, inputs)
        return losses.sum() / counts.sum().clip(1)

    @jax.jit
    def train_step(params: nnx.State, moments: optax.OptState, inputs: dict) -> tuple:
        loss, gradients = jax.value_and_grad(mean_loss)(params, inputs)
        updates, moments = optimizer.update(gradients, moments)
        return (optax.apply_updates(params, updates), moments), loss

    def arrays() -> list[np.ndarray]:
        return jax.device_get(jax.tree.leaves(state))

    if args.checkpoint and args.checkpoint.exists():
        saved = jb.load_pickle(args.checkpoint)
        loader.load_state_dict(saved["loader"])
        if list(map(np.shape, saved["arrays"])) != list(map(np.shape, arrays())):
            raise ValueError(f"{args.checkpoint} has another --vocab-size or --layers.")
        state = jax.tree.structure(state).unflatten(saved["arrays"])
        print(f"Resumed at step {loader.step}")
    for inputs in loader.stream(stop=args.steps):
        state, loss = train_step(*state, inputs)
        if loader.step % args.save_every == 0:
            if np.isnan(loss):
                raise ValueError(f"The loss is NaN. Is every id below {args.vocab_size=}?")
            if args.checkpoint:  # one atomic write, so a kill leaves the old file or the new
                jb.save_pickle({"arrays": arrays(), "loader": loader.state_dict()}, args.checkpoint)
            print(f"Step {loader.step}: loss {float(loss):.4f}", flush=True)

    tests = jb.Loader(jb.subset(source, held_out), args.batch_size, transform=expand)
    losses, counts = jb.predict(lambda inputs: summed_losses(state[0], inputs), tests)
    print(f"Held-out loss: {losses.sum() / counts.sum():.4f} over {counts.sum():,} tokens")
    print(f"Parameters: {hashlib.sha256(b''.join(a.tobytes() for a in arrays())).hexdigest()[:16]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tokens", nargs="?", help="default: a synthetic file")
    parser.add_argument("--dtype", help="the type of the ids, for a file with no header")
    parser.add_argument("--vocab-size", type=int, help="needed with TOKENS")
    parser.add_argument("--eos-id", type=int, help="the token that ends a document")
    parser.add_argument("--checkpoint", type=Path, help="the file to save to and resume from")
    defaults = {"length": 64, "batch-size": 16, "layers": 2, "steps": 300, "save-every": 50}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    args = parser.parse_args()
    if args.save_every < 1 or (args.tokens and not args.vocab_size):
        parser.error("--save-every must be at least 1, and TOKENS needs --vocab-size")
    with tempfile.TemporaryDirectory() as scratch:
        if args.tokens is None:
            print("No file was given, so the data is synthetic.")
            args.vocab_size, args.eos_id = args.vocab_size or 64, 0
            args.tokens = write_synthetic(Path(scratch, "tokens.npy"), args.vocab_size)
        try:
            train(args)
        except (OSError, ValueError) as error:
            parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
