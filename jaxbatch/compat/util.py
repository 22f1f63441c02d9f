"""The legacy helpers for normalisation and pickles. Arrays may be PyTorch tensors."""

import os
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxbatch import pickles
from jaxbatch.casting import from_torch
from jaxbatch.ops import normalization
from jaxbatch.statistics.mean_std import mean_std
from jaxbatch.storage.listing import StrPath


class NormalizeInverse:
    """Undoes the normalisation of each channel of `(C, H, W)` or `(N, C, H, W)` images."""

    def __init__(self, mean: Any, std: Any) -> None:
        self._mean, self._std = _flat(mean), _flat(std) + 1e-7  # as the legacy one did

    def __call__(self, tensor: Any) -> Float[Array, "*batch channels height width"]:
        return normalization.unnormalize(from_torch(tensor), self._mean, self._std, channel_axis=-3)


def unnormalize(y: Any, mean: Any, std: Any) -> Float[Array, "batch channels ..."]:
    """Returns `y * std + mean` along axis 1."""
    std = _flat(std)
    std = std + (std == 0) * np.finfo(np.float32).tiny  # legacy scripts may pass a 0
    return normalization.unnormalize(from_torch(y), _flat(mean), std, channel_axis=1)


def data_mean_std(batches: Iterable[Any]) -> tuple[Float[Array, " c"], Float[Array, " c"]]:
    """Returns each channel's mean and deviation (`ddof=1`) over `(NCHW images, labels)` pairs."""
    mean, std = mean_std(batches, 0, channel_axis=1, ddof=1)
    return jnp.asarray(mean, jnp.float32), jnp.asarray(std, jnp.float32)


def save_pickle(data_object: Any, filename: StrPath) -> None:
    """Pickles any object, atomically."""
    pickles.save_pickle(data_object, filename)


def load_pickle(filename: StrPath) -> Any:
    """Loads any object, so the file can run any code. Returns `None` if it cannot be opened."""
    try:
        return pickles.load_pickle(filename, trusted=True)
    except OSError as error:
        if error.filename != os.fsdecode(filename):
            raise  # it came from an object in the file
        print(f"Cannot open {error.filename}: {error.strerror}.")
        return None


def disp_to_term(msg: object) -> None:
    """Writes `msg` and a carriage return, so that the next message overwrites it."""
    print(msg, end="\r", flush=True)


def _flat(values: Any) -> Any:
    """Takes statistics in the forms that PyTorch broadcast, such as `(0.5,)` or `(C, 1, 1)`."""
    values = jax.tree.map(from_torch, values)
    if not isinstance(values, jax.core.Tracer):  # legacy scripts expect rounding, not a refusal
        values = np.asarray(values, jax.dtypes.canonicalize_dtype(np.float64))
    return values.squeeze()
