"""Trains a small GPT on the assistant's turns of chats, with gradient accumulation.

    python examples/chat.py chats.jsonl --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct

The file is what `jb.Table` takes, with a column "messages". To fine-tune, put a pretrained model in
the place of `GPT`.
"""

import argparse

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from gpt import GPT

import jaxbatch as jb


def train(args: argparse.Namespace) -> None:
    chats = jb.tokenize(jb.Table(args.chats, fields=["messages"]), args.tokenizer)
    loader = jb.Loader(
        chats,
        args.batch_size,
        pack=args.length,
        too_long="keep_end",  # which has the last reply
        microbatches=args.microbatches,
        transform=jb.lm_inputs,
    )
    model = GPT(chats.vocab_size, args.length, args.layers, nnx.Rngs(0))
    (graph, params), optimizer = nnx.split(model), optax.adam(5e-3)
    state = params, optimizer.init(params)

    def summed_loss(params: nnx.State, inputs: dict) -> jax.Array:
        logits, labels = nnx.merge(graph, params)(inputs), inputs["labels"]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels.clip(0))
        return losses.sum(where=labels >= 0)

    @jax.jit
    def train_step(params: nnx.State, moments: optax.OptState, inputs: dict) -> tuple:
        def add(totals: tuple, micro: dict) -> tuple:
            own = jax.value_and_grad(summed_loss)(params, micro)
            return jax.tree.map(jnp.add, totals, own), None

        zeros = 0.0, jax.tree.map(jnp.zeros_like, params)
        # Microbatches differ in their count of labels, so the sums are divided once.
        count = (inputs["labels"] >= 0).sum().clip(1)
        loss, gradients = jax.tree.map(lambda x: x / count, jax.lax.scan(add, zeros, inputs)[0])
        updates, moments = optimizer.update(gradients, moments)
        return (optax.apply_updates(params, updates), moments), loss

    for inputs in loader.stream(stop=args.steps):
        state, loss = train_step(*state, inputs)
        if loader.step % 10 == 0:
            print(f"Step {loader.step}: loss {float(loss):.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("chats", help="a file, folder, pattern or URL")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    sizes = {"length": 256, "batch-size": 8, "microbatches": 4, "layers": 2, "steps": 100}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    try:
        train(parser.parse_args())
    except (OSError, ValueError) as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
