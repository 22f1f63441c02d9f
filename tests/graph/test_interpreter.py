"""Whole graphs, built through mini_tf, against the same steps in jax.numpy."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbatch.mini_tf as tf

STEPS = [
    (lambda a, b: a + b, jnp.add),
    (lambda a, b: 0.5 - a * b, lambda a, b: 0.5 - a * b),
    (lambda a, b: a / (1 + tf.square(b)), lambda a, b: a / (1 + b * b)),
    (lambda a, b: tf.tanh(a @ tf.transpose(b)), lambda a, b: jnp.tanh(a @ b.T)),
    (lambda a, b: tf.where(a > 0.1, tf.sin(a), b), lambda a, b: jnp.where(a > 0.1, jnp.sin(a), b)),
    (lambda a, b: a - tf.reduce_mean(b, 0), lambda a, b: a - b.mean(0)[None]),
    (lambda a, b: tf.concat([a, b], 0)[1:4], lambda a, b: jnp.vstack([a, b])[1:4]),
    (lambda a, b: tf.nn.softmax(a) * b, lambda a, b: jax.nn.softmax(a) * b),
    (lambda a, b: tf.gather(a, [2, 2, 0]) + b, lambda a, b: a[jnp.array([2, 2, 0])] + b),
    (lambda a, b: tf.stop_gradient(a) * b, lambda a, b: jax.lax.stop_gradient(a) * b),
]


@pytest.fixture
def session():
    with tf.Session(graph=tf.Graph()) as session:
        yield session


@pytest.mark.parametrize("seed", range(4))
def test_random_graphs_give_jaxs_values_and_gradients(session, seed):
    rng = random.Random(seed)
    plan = [(rng.choice(STEPS), rng.randrange(n), rng.randrange(n)) for n in range(2, 12)]

    def build(side, *values):
        values = list(values)
        for step, a, b in plan:
            values.append(step[side](values[a], values[b]))
        return sum(values[-4:])

    arrays = list(np.random.default_rng(seed).normal(size=(2, 3, 3)).astype(np.float32))
    inputs = [tf.placeholder(tf.float32, [None, 3]) for _ in arrays]
    output = build(0, *inputs)
    slopes = [tf.zeros([3, 3]) if g is None else g for g in tf.gradients(output, inputs)]
    found = session.run([output, *slopes], dict(zip(inputs, arrays, strict=True)))

    @jax.jit
    def direct(*arrays):
        value, back = jax.vjp(lambda *xs: build(1, *xs), *arrays)
        return value, *back(jnp.ones_like(value))

    np.testing.assert_allclose(found, direct(*arrays), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_a_chain_of_10_000_ops_runs(session):
    x = y = tf.placeholder(tf.float32, [])
    one = tf.constant(1.0)
    for _ in range(10_000):
        y = y + one
    assert session.run(y, {x: 5}) == 10_005


def test_60_nested_doublings_run_and_have_a_gradient(session):
    x = y = tf.placeholder(tf.float32, [])
    for _ in range(60):
        y = y + y
    assert session.run([y, *tf.gradients(y, x)], {x: 3}) == [3 * 2.0**60, 2.0**60]


def test_gradients_of_inner_tensors_with_stops_and_feeds(session):
    a = tf.constant(3.0)
    b = 2 * a
    y = a * b * b
    assert session.run(tf.gradients(y, [a, b])) == [108, 36]
    assert session.run(tf.gradients(y, [a, b], stop_gradients=[b])) == [36, 36]
    assert session.run(tf.gradients([y, b], a), {b: 1}) == [1 + 2 * (6 + 1)]
    assert tf.gradients(y, [tf.constant(1.0), tf.constant(1)]) == [None, None]


def test_nodes_cannot_be_changed(session):
    with pytest.raises(AttributeError, match="shape"):
        tf.constant(1).shape = (2,)
