import numpy as np
import pytest

import jaxbatch.compat.mini_tf as tf


@pytest.fixture
def session():
    with tf.Graph().as_default(), tf.Session() as session:
        yield session


def test_variables_and_dense_start_uniform_from_0_to_1(session):
    tf.set_random_seed(0)
    layer = tf.layers.Dense(units=100)
    output = layer(tf.ones([1, 50]))
    uniform, count = tf.get_variable("a", shape=100), tf.get_variable("n", dtype=tf.int32)
    session.run(tf.global_variables_initializer())
    values = session.run([layer.weights, layer.biases, uniform])
    assert all(0 <= v.min() < 0.1 and 0.9 < v.max() < 1 for v in values)
    np.testing.assert_allclose(output.eval()[0], values[0].sum(0) + values[1], 1e-5)
    assert count.eval() == 0
    assert tf.layers.Dense()(output).shape == (1, 1)


def test_a_numpy_constant_adds_to_float32(session):
    x = tf.placeholder(tf.float32)
    assert session.run(tf.constant(np.ones(2), 2) + x, {x: 1}).tolist() == [2, 2]
    assert tf.constant(np.ones(2), tf.float64).dtype == tf.float64


def test_other_names_are_mini_tfs():
    names = {}
    exec("from jaxbatch.compat.mini_tf import *", names)
    assert (names["layers"], names["nn"].relu) == (tf.layers, tf.nn.relu)
    with pytest.raises(AttributeError, match=r"does not support tf\.cond"):
        _ = tf.cond
