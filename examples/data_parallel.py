"""Trains on every device of one process or of several, and resumes from a checkpoint.

    python examples/data_parallel.py --checkpoints FOLDER

For several processes, run it in each with `--join HOST:PORT COUNT NUMBER`, or with a bare `--join`
under Slurm or on a TPU pod. `JAX_NUM_CPU_DEVICES=4` makes one CPU act as four devices. The data is
synthetic.
"""

import argparse
import hashlib
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx
from orbax.checkpoint import v1 as ocp

import jaxbatch as jb


def synthetic(rows: int = 5000) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    labels = rng.integers(10, size=rows)
    return {"x": rng.normal(size=(10, 32))[labels] + rng.normal(0, 2, (rows, 32)), "label": labels}


def join(coordinator: str = "", count: str = "", number: str = "") -> None:
    if not coordinator:
        jax.distributed.initialize()
        return
    jax.distributed.initialize(
        coordinator,
        int(count),
        int(number),
        coordinator_bind_address=coordinator,
        cluster_detection_method="deactivate",
    )


def say(text: str) -> None:
    if jax.process_index() == 0:
        print(text, flush=True)


def train(folder: Path | None, steps: int, save_every: int) -> None:
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Auto,))
    by_row, whole = (jax.NamedSharding(mesh, spec) for spec in (jax.P("data"), jax.P()))
    # Every process has the same arguments, and reads only the rows of its own devices.
    training, held_out = jb.split(synthetic(), 0.2)
    loader = jb.Loader(training, 64, sharding=by_row)

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(32, 64, rngs=rngs), nnx.relu, nnx.Linear(64, 10, rngs=rngs))
    graph, params = nnx.split(model)
    params, optimizer = nnx.to_pure_dict(params), optax.adam(1e-3)
    state = jax.device_put({"params": params, "optimizer": optimizer.init(params)}, whole)

    def loss_of(params: dict, batch: jb.Batch) -> jax.Array:
        noise = jax.vmap(lambda key: jax.random.normal(key, (32,)))(batch.rngs)
        logits = nnx.merge(graph, params)(batch["x"] + 0.5 * noise)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])
        return jb.masked_mean(losses, batch.valid)

    @jax.jit(out_shardings=whole)
    def train_step(state: dict, batch: jb.Batch) -> tuple[dict, jax.Array]:
        loss, gradients = jax.value_and_grad(loss_of)(state["params"], batch)
        updates, moments = optimizer.update(gradients, state["optimizer"])
        return {"params": optax.apply_updates(state["params"], updates), "optimizer": moments}, loss

    @jax.jit
    def is_correct(params: dict, batch: jb.Batch) -> jax.Array:
        return nnx.merge(graph, params)(batch["x"]).argmax(axis=-1) == batch["label"]

    checkpoints = folder and ocp.training.Checkpointer(folder.resolve())
    if checkpoints and checkpoints.latest:
        saved = checkpoints.load_checkpointables(None, {"model": state, "loader": loader})
        state = saved["model"]
        say(f"Resumed at step {loader.step}")
    for batch in loader.stream(stop=steps):
        state, loss = jax.block_until_ready(train_step(state, batch))
        if loader.step % save_every == 0:
            if checkpoints:
                checkpoints.save_checkpointables(loader.step, {"model": state, "loader": loader})
            say(f"Step {loader.step}: loss {float(loss):.4f}")
    if checkpoints:
        checkpoints.close()

    tests = jb.Loader(held_out, 64, sharding=by_row)
    correct = jb.predict(lambda batch: is_correct(state["params"], batch), tests)
    say(f"Accuracy: {correct.mean():.1%} of {len(correct)} rows, on {jax.device_count()} devices")
    values = b"".join(leaf.tobytes() for leaf in jax.tree.leaves(jax.device_get(state)))
    say(f"Parameters: {hashlib.sha256(values).hexdigest()[:16]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--join", nargs="*", help="HOST:PORT COUNT NUMBER, or nothing to detect them"
    )
    parser.add_argument("--checkpoints", type=Path, help="a folder that all processes share")
    parser.add_argument("--steps", type=int, default=600, help="default: %(default)s")
    parser.add_argument("--save-every", type=int, default=100, help="default: %(default)s")
    args = parser.parse_args()
    if len(args.join or ()) not in (0, 3) or args.save_every < 1:
        parser.error("--join takes three values or none, and --save-every must be at least 1")
    if args.join is not None:
        join(*args.join)
    train(args.checkpoints, args.steps, args.save_every)


if __name__ == "__main__":
    main()
