"""Every op in the table, against the same thing written with jax.numpy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxbatch.graph.interpreter import call
from jaxbatch.graph.table import FAULTS, MAY_OVERFLOW, NO_GRADIENT, OPS

X = np.float32([[0, -1.5, 2.5], [7.5, 1, -0.25]])
Y = np.float32([[0.75, -1.5, 2], [-3, 4, 0.5]])
P = np.float32([[0.25, 0.25, 0.5], [0.125, 0.75, 0.125]])
K = np.int32([2, 0])
NAN = np.float32([1, np.nan, 3])
ROWS = {"axis": (1,), "keepdims": False}
IMAGE = X[None, :, :, None]
SLIDE = {"strides": (1, 1), "padding": "VALID"}
DRAW = {"shape": (4,), "dtype": np.float32}


def case(reference, *args, **params):
    return reference, args, params


def key():
    return jax.random.key(1)


def log_softmax(x):
    return jnp.log(jnp.exp(x) / jnp.exp(x).sum(-1, keepdims=True))


def sigmoid(x):
    return 1 / (1 + jnp.exp(-x))


def same_name(names, *args):
    return {name: case(getattr(jnp, name), *args) for name in names.split()}


CASES = {
    **same_name("negative abs sign square exp sin cos tanh floor ceil round", X),
    **same_name("sqrt reciprocal log log1p", P),
    **same_name("add subtract multiply divide mod pow", P, Y),
    **same_name("maximum minimum", np.stack([NAN, NAN[[1, 0, 2]]]), Y[:, ::-1]),
    **same_name("equal not_equal less less_equal greater greater_equal", X, Y),
    **same_name("logical_and logical_or", X > 0, Y > 0),
    **same_name("logical_not", X > 0),
    **{
        f"reduce_{name}": case(lambda x, name=name: getattr(jnp, name)(x, 1), x, **ROWS)
        for names, x in (("sum prod mean max min", Y), ("all any", X > -1))
        for name in names.split()
    },
    "constant": case(lambda: X, value=X),
    "identity": case(lambda x: x, X),
    "stop_gradient": case(lambda x: x, X),
    "no_op": case(lambda: None),
    "call": case(jnp.hypot, X, Y, function=jnp.hypot, x64=False),
    "vjp": case(lambda g, x, y: g * x, P, X, Y, op="multiply", params={}, place=1),
    "initialize": case(lambda old, new: new, None, X, shape=(2, 3)),
    "assign": case(lambda old, new: new, X, Y, shape=(2, 3)),
    "assign_add": case(jnp.add, X, Y, shape=(2, 3)),
    "assign_sub": case(jnp.subtract, X, Y, shape=(2, 3)),
    "floordiv": case(jnp.floor_divide, X, Y),
    "squared_difference": case(lambda x, y: (x - y) ** 2, X, Y),
    "add_n": case(lambda *xs: jnp.stack(xs).sum(0), X, Y, P),
    "matmul": case(lambda x, y: jnp.einsum("ik,jk", x, y), X, Y, transpose_b=True),
    "rsqrt": case(lambda x: x**-0.5, P),
    "is_nan": case(jnp.isnan, NAN),
    "where": case(lambda c, x, y: jnp.where(c[:, None], x, y), K > 0, X, Y),
    "argmax": case(lambda x: jnp.argmax(x, 1), X, axis=1, dtype=np.int32),
    "argmin": case(lambda x: jnp.argmin(x, 0), X, axis=0, dtype=np.int32),
    "cast": case(lambda x: jnp.trunc(x).astype(jnp.int8), X, dtype=np.int8),
    "shape": case(lambda x: jnp.array([2, 3]), X),
    "reshape": case(jnp.ravel, X, shape=(-1,)),
    "flatten": case(lambda x: x.reshape(1, 6), X[None]),
    "index": case(lambda x, i: x[i], X, np.int32(-1)),
    "scatter_rows": case(lambda x, k: jnp.stack([x[1], 0 * x[0]]), X, K, shape=(2, 3)),
    "conv2d": case(
        lambda x, w: x[:, :1] * w[0, 0, 0, 0] + x[:, 1:] * w[1, 0, 0, 0],
        IMAGE,
        Y[:, :1, None, None],
        **SLIDE,
    ),
    "max_pool": case(lambda x: x.max(1, keepdims=True), IMAGE, window=(2, 1), **SLIDE),
    "avg_pool": case(lambda x: x.mean(1, keepdims=True), IMAGE, window=(2, 1), **SLIDE),
    "transpose": case(lambda x: x.T, X, axes=None),
    "expand_dims": case(lambda x: x[:, None], X, axis=1),
    "squeeze": case(lambda x: x[0], X[:1], axis=None),
    "slice": case(lambda x: x[1, ::-2], X, index=(1, (None, None, -2))),
    "concat": case(lambda *xs: jnp.hstack(xs), X, Y, axis=1),
    "stack": case(lambda *xs: jnp.dstack(xs), X, Y, axis=2),
    "gather": case(lambda x, k: x[:, k], X, K, axis=1),
    "one_hot": case(
        lambda k, on, off: jnp.where(jnp.eye(3)[k], on, off), K, *Y[0, :2], depth=3, axis=-1
    ),
    "fill": case(lambda x: jnp.array([x, x]), Y[0, 0], shape=(2,)),
    "full_like": case(jnp.ones_like, X, fill_value=1, dtype=None),
    "random_uniform": case(
        lambda key, a, b: jax.random.uniform(key, (4,), minval=a, maxval=b),
        key,
        *Y[1, :2],
        shape=(4,),
    ),
    "random_normal": case(lambda key: jax.random.normal(key, (4,)), key, **DRAW),
    "truncated_normal": case(
        lambda key: jax.random.truncated_normal(key, -2, 2, (4,)), key, **DRAW
    ),
    "dropout": case(
        lambda key, x, rate: ~jax.random.bernoulli(key, rate, x.shape) * x * 2, key, Y, P[0, 2]
    ),
    "sigmoid": case(sigmoid, X),
    "relu": case(lambda x: jnp.maximum(x, 0), X),
    "relu6": case(lambda x: jnp.clip(x, 0, 6), X),
    "leaky_relu": case(lambda x, alpha: jnp.maximum(x, alpha * x), X, P[0, 0]),
    "elu": case(lambda x: jnp.where(x > 0, x, jnp.expm1(x)), X),
    "softplus": case(lambda x: jnp.log1p(jnp.exp(x)), X),
    "softmax": case(lambda x: jnp.exp(log_softmax(x)), X, axis=-1),
    "log_softmax": case(log_softmax, X, axis=-1),
    "bias_add": case(lambda x, bias: x + bias[None], X, Y[0]),
    "softmax_cross_entropy": case(lambda p, x: -(p * log_softmax(x)).sum(1), P, X, axis=-1),
    "sparse_cross_entropy": case(lambda k, x: -log_softmax(x)[jnp.arange(2), k], K, X),
    "sigmoid_cross_entropy": case(
        lambda p, y: -p * jnp.log(sigmoid(y)) - (1 - p) * jnp.log(1 - sigmoid(y)), P, Y
    ),
    "mean_squared_error": case(lambda x, y, w: (w * (x - y) ** 2).mean(), X, Y, P),
}


def test_every_op_has_a_case():
    assert CASES.keys() == OPS.keys() >= NO_GRADIENT | MAY_OVERFLOW | FAULTS.keys()


@pytest.fixture(scope="module")
def results():
    def both(op):
        reference, args, params = CASES[op]
        args = jax.tree.map(lambda arg: arg() if callable(arg) else jnp.asarray(arg), args)
        return call(op, args, params), reference(*args)

    return jax.jit(lambda: {op: both(op) for op in CASES})()  # one compilation for all


@pytest.mark.parametrize("op", OPS)
def test_an_op_matches_jax_numpy(results, op):
    found, expected = results[op]
    if expected is None:
        assert found is None
    else:
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6, strict=True)
