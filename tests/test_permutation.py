import collections
import math

import numpy as np
import pytest

from jaxbatch.permutation import MAX_SIZE, Use, fold, make_key, permute

M = 2**32


def slow_mix(x):
    x = (x ^ x >> 16) * 0x85EBCA6B % M
    x = (x ^ x >> 13) * 0xC2B2AE35 % M
    return x ^ x >> 16


def slow_shuffle(position, size, seed, epoch):
    """The shuffle in Python's own integers, which no release of NumPy can change."""
    high = low = 0
    for word in (1, seed % M, seed // M, epoch % M, epoch // M):
        high = slow_mix(high ^ word)
        low = slow_mix((low + high + 0x9E3779B9) % M)
        high = (high + low) % M
    height = max(math.isqrt(size - 1) + 1, 4)
    width = max(-(-size // height), 4)
    width += width % 2
    while True:
        row, column = divmod(position, width)
        for turn in range(1, 11):
            salt = slow_mix(slow_mix((high + turn * 0x9E3779B9) % M) ^ low)
            side = height if turn % 2 else width
            row, column = column, (row + (slow_mix(column ^ salt) // 2**16 * side) // 2**16) % side
        position = row * width + column
        if position < size:
            return position


@pytest.mark.parametrize("size", [1, 2, 17, 1000, 46340**2, 46340**2 + 1, MAX_SIZE])
@pytest.mark.parametrize(("seed", "epoch"), [(0, 0), (7, 3), (2**63 - 1, 2**40 + 1)])
def test_matches_plain_integer_arithmetic(size, seed, epoch):
    positions = np.linspace(0, size - 1, 20).astype(np.int64)
    expected = [slow_shuffle(position, size, seed, epoch) for position in positions.tolist()]
    assert permute(positions, size, make_key(seed, Use.ORDER, epoch)).tolist() == expected


def test_is_a_permutation_of_every_size():
    for size in [*range(1, 130), 4095, 4096, 4097, 100_003]:
        values = permute(np.arange(size), size, make_key(size, Use.ORDER))
        np.testing.assert_array_equal(np.sort(values), np.arange(size))


@pytest.mark.parametrize("size", [2, 3, 5])
def test_all_orders_are_about_equally_likely(size):
    trials, orders = 30_000, math.factorial(size)
    keys = fold(make_key(0, Use.ORDER), np.repeat(np.arange(trials), size))
    values = permute(np.tile(np.arange(size), trials), size, keys).reshape(trials, size)
    counts = np.array(list(collections.Counter(map(tuple, values.tolist())).values()))
    chi_square = ((counts - trials / orders) ** 2).sum() / (trials / orders)
    assert len(counts) == orders
    assert chi_square < orders + 4 * math.sqrt(2 * orders)


def test_neighbours_are_unrelated():
    size = 250_000
    values = permute(np.arange(size), size, make_key(0, Use.ORDER))
    for other in (np.arange(size), np.roll(values, 1), np.roll(values, 500)):
        assert abs(np.corrcoef(values, other)[0, 1]) < 4 / math.sqrt(size)


def test_seed_epoch_and_use_never_stand_in_for_each_other():
    numbers = [0, 1, 2, 2**32, 2**32 + 1]
    keys = [make_key(seed, use, epoch) for seed in numbers for use in Use for epoch in numbers]
    assert len({np.concatenate(key).tobytes() for key in keys}) == len(keys)
