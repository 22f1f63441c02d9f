import collections

import numpy as np
import pytest

from jaxbatch.sources.core.stacking import flatten, numbers_of


def test_flat_and_nested_values_keep_their_order_and_get_text_for_names():
    pair = collections.namedtuple("Pair", "a b")(3, {"c": [4]})
    record = {"x": 1, b"y": None, 7: "text", "pair": pair, "empty": {}, "z": (5, 6)}
    leaves = {"x": 1, "y": None, "7": "text", "pair/a": 3, "pair/b/c": [4], "z": (5, 6)}
    assert list(flatten(record).items()) == list(leaves.items())


@pytest.mark.parametrize(
    "value", [True, 3, 2**63, 0.5, np.float16(2), np.uint8(7), np.ones(2, ">i2")]
)
def test_numbers_have_the_type_that_numpy_gives_them(value):
    np.testing.assert_array_equal(numbers_of("x", value), np.array(value), strict=True)


@pytest.mark.parametrize(
    "value", [2**64, np.datetime64(1, "s"), np.timedelta64(1, "s"), np.array(["a"])]
)
def test_what_no_device_can_hold_is_no_number(value):
    assert numbers_of("x", value) is None
