import numpy as np
import pytest

import jaxbatch.mini_tf as tf


def test_a_random_tensor_has_one_value_in_a_run_and_a_new_one_in_the_next(session):
    a, b = tf.random_uniform(4), tf.random_uniform(4)
    first, second = (session.run([a, b, a + 1]) for _ in range(2))
    np.testing.assert_array_equal(first[0] + 1, first[2])
    assert len({tuple(values) for values in (*first[:2], *second[:2])}) == 4


@pytest.mark.parametrize(("graph_seed", "op_seed"), [(None, None), (0, None), (None, 0)])
def test_a_seed_gives_every_session_the_same_numbers(graph_seed, op_seed):
    tf.set_random_seed(graph_seed)
    a, unrelated = tf.random_uniform(4, seed=op_seed), tf.no_op()
    one, other = tf.Session(), tf.Session()
    other.run(unrelated)
    draws = [[session.run(a).tolist() for _ in range(2)] for session in (one, other)]
    assert draws[0][0] != draws[0][1]
    assert (draws[0] == draws[1]) == ((graph_seed, op_seed) != (None, None))


def test_distributions_and_dropouts_gradient(session):
    tf.set_random_seed(1)
    x = tf.ones(20_000)
    dropped = tf.nn.dropout(x, keep_prob=0.8)
    uniform, dice, normal, truncated, dropped, slope = session.run(
        [
            tf.random_uniform(x.shape, -1, 3),
            tf.random_uniform(x.shape, 1, 7, tf.int32),
            tf.random_normal(x.shape, 5, 2),
            tf.truncated_normal(x.shape, stddev=0.1),
            dropped,
            tf.gradients(dropped, x)[0],
        ]
    )
    np.testing.assert_allclose([uniform.min(), uniform.mean(), uniform.max()], [-1, 1, 3], 0.05)
    assert set(dice) == {1, 2, 3, 4, 5, 6}
    np.testing.assert_allclose([normal.mean(), normal.std()], [5, 2], 0.03)
    np.testing.assert_allclose([abs(truncated).max(), truncated.std()], [0.2, 0.088], 0.03)
    np.testing.assert_allclose([dropped.max(), (dropped == 0).mean()], [1.25, 0.2], 0.05)
    np.testing.assert_array_equal(slope, dropped)
