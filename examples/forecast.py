"""Forecasts a column of a CSV file from its own past, and compares that with naive forecasts.

    python examples/forecast.py [FILE --column NAME]

Without a file, it writes a synthetic one of hourly load. The last fifth of the series is held out,
and no training window reaches into it.
"""

import argparse
import functools
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxbatch as jb

BATCH_SIZE = 128


class Forecaster(nnx.Module):
    """One linear layer, on a window that is scaled by its own past so that levels may drift."""

    def __init__(self, past: int, horizon: int, rngs: nnx.Rngs) -> None:
        self.layer = nnx.Linear(past, horizon, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, past: jax.Array) -> jax.Array:
        level, spread = past.mean(axis=1, keepdims=True), past.std(axis=1, keepdims=True) + 1e-6
        return level + spread * self.layer((past - level) / spread)


def error_of(forecast: jax.Array, batch: jb.Batch) -> jax.Array:
    """Each window's mean absolute error."""
    return jnp.abs(forecast - batch["future"]).mean(axis=1)


@nnx.jit
def train_step(model: Forecaster, optimizer: nnx.Optimizer, batch: jb.Batch) -> None:
    def loss_of(model: Forecaster) -> jax.Array:
        return jb.masked_mean(error_of(model(batch["past"]), batch), batch.valid)

    optimizer.update(model, nnx.grad(loss_of)(model))


@nnx.jit
def errors(model: Forecaster, batch: jb.Batch) -> dict[str, jax.Array]:
    past, horizon = batch["past"], batch["future"].shape[1]
    return {
        "the model": error_of(model(past), batch),
        "repeating the last value": error_of(past[:, -1:], batch),
        "repeating the last stretch": error_of(past[:, -horizon:], batch),
    }


def write_synthetic(path: Path) -> Path:
    rng, hours = np.random.default_rng(0), np.arange(24 * 200)
    cycles = 10 * np.sin(2 * np.pi * hours / 24) + 4 * np.sin(2 * np.pi * hours / 168)
    load = 100 + cycles + rng.normal(0, 0.2, hours.size).cumsum() + rng.normal(0, 2, hours.size)
    times = np.datetime64("2024-01-01T00:00") + hours.astype("m8[h]")
    path.write_text("time,load\n" + "".join(map("{},{:.2f}\n".format, times, load)))
    return path


def train(path: Path, args: argparse.Namespace) -> None:
    windows = jb.Windows(path, args.past + args.horizon, by=args.by)
    if args.column not in (columns := list(windows[0])):
        raise ValueError(f"There is no column {args.column!r}. Choose a --column from {columns}.")

    def cut(batch: jb.Batch) -> jb.Batch:
        values = batch[args.column].astype(jnp.float32)
        return batch.replace(past=values[:, : args.past], future=values[:, args.past :])

    training, held_out = jb.split(windows, 0.2)
    print(f"{len(training):,} training windows, and {len(held_out):,} held out")
    loader = jb.Loader(training, BATCH_SIZE, transform=cut)
    model, steps = Forecaster(args.past, args.horizon, nnx.Rngs(0)), args.epochs * len(loader)
    schedule = optax.cosine_decay_schedule(5e-3, steps)
    optimizer = nnx.Optimizer(model, optax.adam(schedule), wrt=nnx.Param)
    for batch in loader.stream(0, steps):
        train_step(model, optimizer, batch)
    tests = jb.Loader(held_out, BATCH_SIZE, transform=cut)
    for name, error in jb.predict(functools.partial(errors, model), tests).items():
        print(f"Mean absolute error of {name}: {error.mean():.4g}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path, nargs="?", help="default: a synthetic one")
    parser.add_argument("--column", default="load", help="default: %(default)s")
    parser.add_argument(
        "--by", help="the column that names each row's series, if there are several"
    )
    parser.add_argument("--past", type=int, default=168, help="steps seen; default: %(default)s")
    parser.add_argument("--horizon", type=int, default=24, help="steps ahead; default: %(default)s")
    parser.add_argument("--epochs", type=int, default=10, help="default: %(default)s")
    args = parser.parse_args()
    if args.epochs < 1 or not 1 <= args.horizon <= args.past:
        parser.error("--epochs must be at least 1, and --horizon from 1 to --past")
    with tempfile.TemporaryDirectory() as scratch:
        try:
            train(args.file or write_synthetic(Path(scratch, "load.csv")), args)
        except ValueError as error:
            raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
