"""Sizes from `tf.shape`. Their values are also compared with TensorFlow's, in `programs.py`."""

import jax
import numpy as np
import pytest

import jaxbatch.mini_tf as tf


def test_each_run_has_the_sizes_of_its_own_feeds(session):
    x = tf.placeholder(tf.float32)
    draws = [tf.random_normal(tf.shape(x)), tf.random_uniform([tf.shape(x)[0] * 2, 1])]
    draws.append(tf.truncated_normal([tf.reduce_prod(tf.shape(x))]))
    for shape, expected in [((3,), [(3,), (6, 1), (3,)]), ((2, 4), [(2, 4), (4, 1), (8,)])]:
        assert [value.shape for value in session.run(draws, {x: np.ones(shape)})] == expected


def test_sizes_work_in_a_pure_function_and_outside_the_graphs_block():
    with tf.Graph().as_default():
        x = tf.placeholder(tf.float32, [None])
    half = tf.cast(tf.shape(x)[0], tf.int64) // 2
    fn, _ = tf.to_function(tf.reduce_sum(x[:half] * tf.ones([half])), [x])
    slope = jax.jit(jax.grad(lambda x: fn({}, None, x)[0]))(np.ones(5, np.float32))
    assert slope.tolist() == [1, 1, 0, 0, 0]


def test_what_gave_a_size_or_an_axis_cannot_be_fed(session):
    x = tf.placeholder(tf.float32, [None])
    rows, size, axis = tf.shape(x)[0], tf.constant(2), tf.constant(0)
    outputs = [tf.zeros([rows + 1]), tf.zeros([size]), tf.reduce_sum(x, axis)]
    for fed in (rows, size, axis):
        with pytest.raises(ValueError, match=f'"{fed.name}".* cannot be fed'):
            session.run(outputs, {x: [1], fed: 1})


def test_a_size_that_does_not_fit_names_the_op(session):
    x = tf.placeholder(tf.float32, [None])
    with pytest.raises(ValueError, match=r'Cannot compute Tensor\("zeros"'):
        session.run(tf.zeros([tf.shape(x)[0] - 2]), {x: [1]})
