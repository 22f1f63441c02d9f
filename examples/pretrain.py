"""Pretrains a small GPT on a mixture of corpora as they were published, with no conversion.

    python examples/pretrain.py "web/*.jsonl.zst" books/ --weights 3 1 --checkpoint FILE

Each corpus is what `jb.Table` takes, with a column "text". If the run is killed, a rerun goes on.
It may have other weights, and still repeats and skips no document.
"""

import argparse
from pathlib import Path

import jax
import optax
from flax import nnx
from gpt import GPT

import jaxbatch as jb


def documents(path: str, args: argparse.Namespace) -> jb.Source:
    def is_long(columns: dict) -> list[bool]:
        return [len(text) >= args.shortest for text in columns["text"]]

    table = jb.Table(path, fields=["text"])
    kept = jb.subset(table, is_long)
    print(f"{path}: {len(kept):,} of {len(table):,} documents")
    return jb.tokenize(kept, args.tokenizer)


def train(args: argparse.Namespace) -> None:
    corpora = [documents(path, args) for path in args.corpora]
    mixture = jb.mix(corpora, args.weights or [1] * len(corpora), by="tokens")
    options = {"pack": args.length, "too_long": "split", "transform": jb.lm_inputs}
    loader = jb.Loader(mixture, args.batch_size, **options)

    model = GPT(corpora[0].vocab_size, args.length, args.layers, nnx.Rngs(0))
    (graph, params), optimizer = nnx.split(model), optax.adam(5e-3)
    state = params, optimizer.init(params)

    def mean_loss(params: nnx.State, inputs: dict) -> jax.Array:
        logits, labels = nnx.merge(graph, params)(inputs), inputs["labels"]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels.clip(0))
        return jb.masked_mean(losses, labels >= 0)

    @jax.jit
    def train_step(params: nnx.State, moments: optax.OptState, inputs: dict) -> tuple:
        loss, gradients = jax.value_and_grad(mean_loss)(params, inputs)
        updates, moments = optimizer.update(gradients, moments)
        return (optax.apply_updates(params, updates), moments), loss

    if args.checkpoint and args.checkpoint.exists():
        saved = jb.load_pickle(args.checkpoint)
        loader.load_state_dict(saved["loader"], remix=True)
        state = jax.tree.structure(state).unflatten(saved["arrays"])
        print(f"Resumed at step {loader.step}, having drawn {list(loader.drawn(loader.step))}")
    for inputs in loader.stream(stop=args.steps):
        state, loss = train_step(*state, inputs)
        if loader.step % args.save_every == 0 or loader.step == args.steps:
            if args.checkpoint:
                arrays = jax.device_get(jax.tree.leaves(state))
                jb.save_pickle({"arrays": arrays, "loader": loader.state_dict()}, args.checkpoint)
            drawn = list(loader.drawn(loader.step))
            print(f"Step {loader.step}: loss {float(loss):.4f}, having drawn {drawn}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpora", nargs="+", help="a file, folder, pattern or URL for each")
    parser.add_argument("--weights", nargs="+", type=float, help="each one's share of the tokens")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--checkpoint", type=Path, help="the file to save to and resume from")
    sizes = {"length": 64, "batch-size": 16, "layers": 2, "steps": 300, "save-every": 50}
    for name, default in (sizes | {"shortest": 200}).items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    try:
        train(parser.parse_args())
    except (OSError, ValueError) as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
