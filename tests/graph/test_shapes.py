import re

import pytest

import jaxbatch.mini_tf as tf

N = None


def build(function, shapes):
    with tf.Graph().as_default():
        return function(*(tf.placeholder(tf.float32, shape) for shape in shapes))


@pytest.mark.parametrize(
    ("function", "shapes", "expected"),
    [
        (tf.add, [(N, 1), (3,)], (N, 3)),
        (tf.add, [(N,), (3,)], (3,)),
        (tf.add, [(N,), (840,)], (840,)),
        (tf.add, [(N, N), (N, 3)], (N, 3)),
        (tf.add, [(N, N, N, N), (2, 3, 4)], (N, 2, 3, 4)),
        (tf.add, [N, (3,)], N),
        (tf.matmul, [(N, N), (3, 4)], (N, 4)),
        (tf.matmul, [(N, 3), (N, N)], (N, N)),
        (tf.matmul, [N, (3, 4)], N),
        (tf.matmul, [(3, 4), N], N),
        (tf.reduce_sum, [N], ()),
        (tf.squeeze, [(N, 3)], N),
        (lambda x: tf.squeeze(x, 0), [(N, 3)], (3,)),
        (lambda x: x[:5], [(N,)], (N,)),
        (lambda x: x[0, :1], [(N, N)], (N,)),
        (lambda x: x[:5000, 840], [(N, N)], (N,)),
        (lambda x: tf.reshape(x, [-1, 28, 28, 1]), [(N, 784)], (N, 28, 28, 1)),
        (lambda x: tf.reshape(x, [-1, 13]), [N], (N, 13)),
        (lambda x: tf.reshape(x, [2, 22]), [(N, 4)], (2, 22)),
        (lambda x: tf.nn.dropout(x, 0.5), [(N, N, N, N, 3)], (N, N, N, N, 3)),
        (lambda *xs: tf.concat(xs, 0), [(N, N, N), (2, 3, 4)], (N, 3, 4)),
        (lambda *xs: tf.stack(xs), [N, N, N], N),
        (lambda *xs: tf.add_n(xs), [(N, N), (N, N), (N, 3)], (N, 3)),
        (tf.lift(lambda x: x.reshape(-1, 64)), [(N,)], (N, 64)),
        (lambda x: tf.zeros(tf.constant([2, 3])), [()], (2, 3)),
        (lambda x: tf.zeros(x.shape[1:].as_list()), [(N, 2, 3)], (2, 3)),
        (lambda x: tf.nn.relu(features=x), [(N, 2)], (N, 2)),
        (lambda x: tf.argmax(x, 3), [N], N),
    ],
)
def test_static_shapes(function, shapes, expected):
    assert build(function, shapes).shape == expected


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (tf.add, [(2,), (3,)]),
        (tf.add, [(N, 2), (N, 3)]),
        (tf.matmul, [(N, 3), (4, 5)]),
        (tf.matmul, [(3,), (3, 5)]),
        (tf.losses.mean_squared_error, [(N,), (N, 1)]),
        (tf.nn.bias_add, [(N, 3), (1,)]),
        (lambda x: x[:, 3], [(N, 3)]),
        (lambda x: tf.reshape(x, [7]), [(N, 4)]),
        (lambda x: tf.reduce_sum(x, 2), [(N, 4)]),
        (lambda x: tf.gather(x, x), [(4,)]),
        (lambda x: tf.Variable([1.0, 2.0]).assign(x), [(3,)]),
        (lambda x: tf.Variable([1.0, 2.0]).assign_add(x), [()]),
        (lambda x, y: tf.where(x > 0, y, y), [(3,), (2, 3)]),
    ],
)
def test_mismatched_shapes_fail_when_the_op_is_built(function, shapes):
    with pytest.raises(ValueError, match=r"Cannot build '\w+' from .*Tensor\(") as error:
        build(function, shapes)
    assert not re.search(r"\d{3}", str(error.value))  # a size that stood in for None
