"""Writes array files with NumPy and h5py."""

import h5py
import numpy as np


def save_hdf5(path, options=None, **arrays):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            given = options(np.asarray(array)) if callable(options) else options
            file.create_dataset(name, data=array, **(given or {}))
    return path


def chunked(rows, **options):
    """Returns the options of `save_hdf5` for chunks of whole rows."""
    return lambda array: {"chunks": (rows, *array.shape[1:]), **options}


SAVERS = {
    "plain.npz": np.savez,
    "fft75.npz": np.savez_compressed,
    "plain.h5": save_hdf5,
    "gzip.HDF5": lambda path, **arrays: save_hdf5(path, {"compression": "gzip"}, **arrays),
}
