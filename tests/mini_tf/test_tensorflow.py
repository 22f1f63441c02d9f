"""The same programs on mini_tf, against what `record.py` recorded from TensorFlow."""

import json

import jax
import numpy as np
import pytest

import jaxbatch.mini_tf as tf
from tests.helpers import DATA
from tests.mini_tf import beginner_programs, programs, sparse_programs

RECORDED = json.loads((DATA / "tensorflow.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("program", programs.CURVES + beginner_programs.CURVES)
def test_programs_follow_tensorflow(program):
    np.testing.assert_allclose(program(tf), RECORDED[program.__name__], rtol=1e-4, atol=0)


def test_64_bit_values_are_tensorflows_with_x64_left_off():
    assert programs.wide_values(tf) == RECORDED["wide_values"]
    assert jax.numpy.zeros(1).dtype == np.float32


def test_variables_start_in_tensorflows_ranges():
    np.testing.assert_allclose(programs.default_starts(tf), RECORDED["default_starts"], 0.01)


@pytest.mark.slow
def test_sparse_updates_are_tensorflows():
    for case, table in sparse_programs.sparse_updates(tf).items():
        np.testing.assert_allclose(table, RECORDED[case], 1e-4, 1e-6, err_msg=case)


def test_default_names_are_tensorflows():
    assert programs.default_names(tf) == RECORDED["default_names"]


def test_names_and_strings_give_tensorflows_results():
    assert beginner_programs.by_name(tf) == RECORDED["by_name"]


def test_xavier_starts_in_the_range_of_tensorflows_dense_kernel(session):
    """The TensorFlow that was recorded has no `contrib`, but its default is the same formula."""
    start = tf.contrib.layers.xavier_initializer(seed=0)
    values = tf.get_variable("w", [50, 100], initializer=start).initial_value.eval()
    np.testing.assert_allclose([values.min(), values.max()], RECORDED["default_starts"][0], 0.01)


@pytest.fixture(scope="module")
def results():
    with tf.Graph().as_default():
        return programs.expressions(tf)


@pytest.mark.parametrize("text", programs.EXPRESSIONS)
def test_shapes_dtypes_values_and_gradients_are_tensorflows(results, text):
    found, expected = results[text], RECORDED[text]
    assert found["shape"] == expected["shape"]
    assert found["dtype"] == expected["dtype"]
    assert found["arrays"].keys() == expected["arrays"].keys()
    for name, array in expected["arrays"].items():
        np.testing.assert_allclose(found["arrays"][name], array, 1e-4, 1e-5, err_msg=name)
        assert np.shape(found["arrays"][name]) == np.shape(array)
