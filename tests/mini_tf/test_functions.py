import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbatch as jb
import jaxbatch.mini_tf as tf

ROWS = np.float32([[1, 2], [3, 4], [5, 7]])


@pytest.fixture
def model():
    x, w = tf.placeholder(tf.float32, [None, 2], name="x"), tf.Variable([1.0, -2.0], name="w")
    return x, w, tf.reduce_sum(tf.square(x * w))


def test_the_function_works_under_jit_grad_and_vmap(model):
    x, w, loss = model
    fn, variables = tf.to_function({"loss": loss}, [x])
    squares = (ROWS * [1, -2]) ** 2
    assert jax.jit(fn)(variables, None, ROWS)[0] == {"loss": squares.sum()}
    slopes = jax.grad(lambda variables: fn(variables, None, ROWS)[0]["loss"])(variables)
    np.testing.assert_allclose(slopes[w.name], 2 * squares.sum(0) / [1, -2])
    each = jax.vmap(lambda row: fn(variables, None, row[None])[0]["loss"])(ROWS)
    np.testing.assert_allclose(each, squares.sum(1))


def test_training_goes_on_from_a_session_under_scan_and_leaves_it_alone(model, session):
    x, w, loss = model
    step = tf.train.AdamOptimizer(0.1).minimize(loss)
    tf.global_variables_initializer().run()
    step.run({x: ROWS})
    fn, variables = tf.to_function([loss, step], [x])
    final, (losses, _) = jax.lax.scan(lambda v, _: fn(v, None, ROWS)[::-1], variables, length=3)
    np.testing.assert_allclose(
        losses, [session.run([loss, step], {x: ROWS})[0] for _ in "abc"], 1e-5
    )
    np.testing.assert_allclose(final["w"], w.eval(), 1e-5)


def test_without_a_session_variables_are_initialised(model):
    doubled = tf.Variable(model[1] * 2, name="doubled")
    assert jax.tree.map(list, tf.to_function(doubled, [])[1]) == {"doubled": [2, -4]}


def test_the_key_decides_random_ops():
    fn, _ = tf.to_function([tf.random_uniform([]), tf.random_uniform([])], [])
    draws = np.ravel([fn({}, jax.random.key(seed))[0] for seed in (0, 1, 0)]).tolist()
    assert len(set(draws)) == 4
    assert draws[:2] == draws[4:]
    with pytest.raises(TypeError, match="key is None"):
        fn({}, None)


def test_a_lifted_encoder_as_a_loaders_transform():
    blocks = tf.placeholder(tf.uint8, [None, 2])
    bits = tf.lift(jb.encode)(blocks, "8bits01")
    assert (bits.shape, bits.dtype) == ((None, 2, 8), tf.float32)
    fn, variables = tf.to_function(tf.reduce_sum(bits, [1, 2]), [blocks])
    loader = jb.Loader(
        {"block": np.uint8([[255, 1], [3, 0]])},
        2,
        order="sequential",
        transform=lambda batch: fn(variables, batch.rngs[0], batch["block"])[0],
    )
    assert loader[0].tolist() == [9, 2]


def test_lifted_functions_nest_and_have_gradients(session):
    @tf.lift
    def summary(pair, *, power):
        return {"sum": jnp.cumsum(pair[0] ** power) * pair[1], "top": jnp.argmax(pair[0])}

    x = tf.placeholder(tf.float32, [None])
    result = summary([x, tf.constant(10.0)], power=2)
    assert (result["sum"].shape, result["top"].shape) == ((None,), ())
    found = session.run(
        [result["sum"], result["top"], *tf.gradients(result["sum"], x)], {x: [1, 3]}
    )
    assert [value.tolist() for value in found] == [[10, 100], 1, [40, 60]]
    with pytest.raises(ValueError, match="Cannot build 'cholesky' from Tensor"):
        tf.lift(jnp.linalg.cholesky)(x)


def test_a_lifted_function_sees_64_bits_only_if_its_tensors_have_them(session):
    same = jax.custom_vjp(lambda x: x)
    same.defvjp(lambda x: (x, None), lambda _, gradient: (gradient * jnp.ones(2),))
    ranks = tf.lift(lambda x: jnp.cumsum(same(x)) + jnp.argsort(x) * jnp.ones(2))
    for dtype in (np.float32, np.float64):
        x = tf.constant(dtype([1, 1e-9]))
        found = session.run([ranks(x), *tf.gradients(ranks(x), x)])
        np.testing.assert_array_equal(found, dtype([[2, 1 + 1e-9], [2, 1]]), strict=True)


@pytest.mark.parametrize(
    ("op", "expected"),
    [
        (tf.square, 10**10),
        (lambda n: tf.cast(n, tf.float64) + 1e-9, 100_000 + 1e-9),
        (lambda n: tf.maximum(n, 2**40), 2**40),
        (lambda n: tf.Variable(2**40), 2**40),
        (lambda n: tf.cast(tf.cast(n, "float") * 2**20, tf.int64), 100_000 * 2**20),
    ],
)
def test_a_function_that_needs_64_bits_says_how_to_get_them(op, expected):
    n = tf.placeholder(tf.int64, [])
    fn, variables = tf.to_function(op(n), [n])
    with pytest.raises(TypeError, match=r"needs 64 bits.*enable_x64"):
        jax.jit(fn)(variables, None, 100_000)
    with jax.enable_x64(True):
        assert jax.jit(fn)(variables, None, 100_000)[0].item() == expected


def test_int64_labels_and_tables_need_no_x64():
    ids, table = tf.placeholder(tf.int64, [None]), tf.Variable(ROWS, name="table")
    labels = tf.gather(tf.Variable(np.int64([1, 0, 1])), ids)
    logits = tf.gather(table, ids)
    step = tf.train.MomentumOptimizer(1, 0.9).minimize(logits)
    fn, variables = tf.to_function([tf.equal(tf.argmax(logits, 1), labels), step], [ids])
    for call in (fn, jax.jit(fn)):
        (right, _), new = call(variables, None, np.int64([0, 1]))
        assert (right.tolist(), (ROWS - new["table"])[:, 0].tolist()) == ([1, 0], [1, 1, 0])


def test_an_index_out_of_range_gives_nan_where_nothing_can_raise():
    n = tf.placeholder(tf.int32, [3])
    loss = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=n, logits=tf.ones([3, 2]))
    fn, _ = tf.to_function([tf.gather([1.0, 2.0], n), loss], [n])
    assert np.isnan(jax.jit(fn)({}, None, np.int32([-1, 1, 2]))[0]).tolist() == [[1, 0, 1]] * 2


def test_mistakes_name_the_tensor(model):
    x, _, loss = model
    with pytest.raises(ValueError, match=r'"x".* not fed'):
        tf.to_function(loss, [])
    with pytest.raises(ValueError, match=r'"w".* not initialised'):
        tf.to_function(loss, [x], session=tf.Session())
    fn, variables = tf.to_function(loss, [x])
    with pytest.raises(TypeError, match=r'"x".* got 0'):
        fn(variables, None)
    with pytest.raises(ValueError, match=r'"x".* has shape \(2,\)'):
        fn(variables, None, ROWS[0])
    with pytest.raises(ValueError, match="lacks 'w'"):
        fn({}, None, ROWS)
    n = tf.placeholder(tf.uint8, name="n")
    with pytest.raises(TypeError, match=r'"n".* int32, which may not fit'):
        jax.jit(tf.to_function(n, [n])[0])({}, None, np.int32(300))
