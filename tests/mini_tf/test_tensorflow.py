"""The same programs on mini_tf, against what `record.py` recorded from TensorFlow."""

import json

import numpy as np
import pytest

import jaxbatch.mini_tf as tf
from tests.helpers import DATA
from tests.mini_tf import programs

RECORDED = json.loads((DATA / "tensorflow.json").read_text())


@pytest.mark.parametrize("program", programs.CURVES)
def test_programs_follow_tensorflow(program):
    np.testing.assert_allclose(program(tf), RECORDED[program.__name__], rtol=1e-4, atol=0)


def test_default_names_are_tensorflows():
    assert programs.default_names(tf) == RECORDED["default_names"]


@pytest.fixture(scope="module")
def results():
    with tf.Graph().as_default():
        return programs.expressions(tf)


@pytest.mark.parametrize("text", programs.EXPRESSIONS)
def test_shapes_dtypes_values_and_gradients_are_tensorflows(results, text):
    found, expected = results[text], RECORDED[text]
    assert found["shape"] == expected["shape"]
    assert found["dtype"] == expected["dtype"].replace("64", "32")
    assert found["arrays"].keys() == expected["arrays"].keys()
    for name, array in expected["arrays"].items():
        np.testing.assert_allclose(found["arrays"][name], array, 1e-4, 1e-5, err_msg=name)
        assert np.shape(found["arrays"][name]) == np.shape(array)
