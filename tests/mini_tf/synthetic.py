"""Synthetic data for the programs that are recorded from TensorFlow."""

import numpy as np


def numbers(*shape, seed=0):
    """From -1 to 1. This is a formula, since NumPy's generators may change between releases."""
    places = np.arange(int(np.prod(shape)), dtype=np.int64) + 1000 * seed + 1
    return ((places**3 * 7919 % 10007) / 5003 - 1).astype(np.float32).reshape(shape)


def classes(rows, features, count):
    x = numbers(rows, features, seed=1)
    return x, (x.astype(np.float64) @ numbers(features, count, seed=2)).argmax(1)
