"""Forecasts a field on a grid from a Zarr store, and compares that with persistence.

    python examples/weather.py [STORE --variable NAME]

Without a store, it writes a synthetic one, in which patches of warmth drift east. The variable must
have two dimensions besides time, and no missing values. Only the steps that a forecast needs are
read. The last fifth of the series is held out, and no training row reaches into it.
"""

import argparse
import functools
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import xarray
from flax import nnx

import jaxbatch as jb

BATCH_SIZE = 16


class Forecaster(nnx.Module):
    """One convolution, which predicts the change from the latest step."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        zeros = nnx.initializers.zeros  # so it starts as persistence
        self.layer = nnx.Conv(
            2, 1, (5, 5), padding="CIRCULAR", use_bias=False, kernel_init=zeros, rngs=rngs
        )

    def __call__(self, past: jax.Array) -> jax.Array:
        anomalies = past - past.mean(axis=(1, 2, 3), keepdims=True)
        return past[:, -1] + self.layer(jnp.moveaxis(anomalies, 1, -1))[..., 0]


def error_of(forecast: jax.Array, batch: jb.Batch) -> jax.Array:
    """Each row's mean squared error."""
    return jnp.square(forecast - batch["future"]).mean(axis=(1, 2))


@nnx.jit
def train_step(model: Forecaster, optimizer: nnx.Optimizer, batch: jb.Batch) -> None:
    def loss_of(model: Forecaster) -> jax.Array:
        return jb.masked_mean(error_of(model(batch["past"]), batch), batch.valid)

    optimizer.update(model, nnx.grad(loss_of)(model))


@nnx.jit
def errors(model: Forecaster, batch: jb.Batch) -> dict[str, jax.Array]:
    past = batch["past"]
    return {"the model": error_of(model(past), batch), "persistence": error_of(past[:, -1], batch)}


def write_synthetic(path: Path) -> Path:
    """Packs the values into 16 bits, as archives of weather do."""
    rng, steps, grid = np.random.default_rng(0), 400, (16, 32)
    smoothing = np.exp(-40 * np.add.outer(*(np.fft.fftfreq(size) ** 2 for size in grid)))
    patches = np.fft.ifft2(np.fft.fft2(rng.normal(0, 4, (steps, *grid))) * smoothing).real
    for step in range(1, steps):
        patches[step] += 0.97 * np.roll(patches[step - 1], 1, axis=1)
    times = np.datetime64("2024-01-01", "ns") + np.arange(steps) * np.timedelta64(6, "h")
    data = xarray.Dataset({"t2m": (("time", "lat", "lon"), 280 + patches)}, {"time": times})
    packing = {"dtype": "int16", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -32768}
    data.to_zarr(path, zarr_format=2, encoding={"t2m": packing | {"chunks": (8, *grid)}})
    return path


def train(store: str | Path, args: argparse.Namespace) -> None:
    windows = jb.Windows(store, {args.variable: [-1, 0, args.lead]})
    if len(shape := windows[0][args.variable].shape[1:]) != 2:
        raise ValueError(f"A step of {args.variable!r} has the shape {shape}. Choose a 2-D one.")

    def cut(batch: jb.Batch) -> jb.Batch:
        values = batch[args.variable].astype(jnp.float32)
        return batch.replace(past=values[:, :2], future=values[:, 2])

    training, held_out = jb.split(windows, 0.2)
    print(f"{len(training):,} training rows, and {len(held_out):,} held out")
    loader = jb.Loader(training, BATCH_SIZE, transform=cut)
    model, steps = Forecaster(nnx.Rngs(0)), args.epochs * len(loader)
    schedule = optax.cosine_decay_schedule(1e-2, steps)
    optimizer = nnx.Optimizer(model, optax.adam(schedule), wrt=nnx.Param)
    for batch in loader.stream(0, steps):
        train_step(model, optimizer, batch)
    tests = jb.Loader(held_out, BATCH_SIZE, transform=cut)
    for name, error in jb.predict(functools.partial(errors, model), tests).items():
        print(f"Root mean squared error of {name}: {np.sqrt(error.mean()):.4g}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("store", nargs="?", help="a path or a URL; default: a synthetic one")
    parser.add_argument("--variable", default="t2m", help="default: %(default)s")
    parser.add_argument("--lead", type=int, default=2, help="steps ahead; default: %(default)s")
    parser.add_argument("--epochs", type=int, default=5, help="default: %(default)s")
    args = parser.parse_args()
    if min(args.lead, args.epochs) < 1:
        parser.error("--lead and --epochs must be at least 1")
    with tempfile.TemporaryDirectory() as scratch:
        try:
            train(args.store or write_synthetic(Path(scratch, "weather.zarr")), args)
        except ValueError as error:
            raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
