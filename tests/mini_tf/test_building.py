"""The legacy interface, variables and layers, and mistakes made while building a graph."""

import re

import jax
import numpy as np
import pytest

import jaxbatch.mini_tf as tf
from tests.helpers import ROOT


def test_tensors_print_and_add_as_in_the_legacy_interface(session):
    total = tf.constant(1.5) + 2
    assert str(total) == 'Tensor("add", shape=(), dtype=float32)'
    assert (total.name, total.shape, total.dtype) == ("add", (), tf.float32)
    mixed = session.run([tf.constant(1) + 0.5, 0.5 + tf.constant(1), tf.constant(1) + total])
    assert mixed == [1.5, 1.5, 4.5]


def test_both_orders_of_arguments(session):
    for c in [
        tf.constant(3, [2], tf.float32),
        tf.constant(3, tf.float32, (2,), "c"),
        tf.constant(3, 2, dtype="float"),
        tf.constant(3, np.float32, shape=2),
        tf.constant(val=[3, 3], shape=[None], dtype=float),
    ]:
        np.testing.assert_array_equal(c.eval(), np.float32([3, 3]), strict=True)
    assert tf.random_uniform(3, tf.float16).dtype == tf.float16
    assert tf.random_uniform().shape == ()
    assert tf.placeholder(tf.float32, 3).shape == (3,)


def test_a_session_works_outside_its_graphs_block_until_a_reset():
    with tf.Graph().as_default() as graph:
        x, v, session = tf.placeholder(tf.float32), tf.Variable(1.0), tf.Session()
    y = x + 1
    assert session.run(y, {x: [[2]]}).tolist() == [[3]]
    assert graph.variables == [v]
    graph.reset()
    assert graph.variables == []
    with pytest.raises(ValueError, match="before a reset"):
        session.run(y, {x: [[2]]})


def test_an_initializer_and_a_layer_can_be_shared(session):
    shared = tf.random_uniform_initializer()
    layer, x = tf.layers.Dense(100, None, True, shared, shared), tf.ones([1, 50])
    outputs = [layer(x), layer(x), layer(x[0])]
    tf.global_variables_initializer().run()
    kernel, bias = session.run(layer.weights)
    assert not np.array_equal(kernel[0], bias)
    for output in session.run(outputs):
        np.testing.assert_allclose(output.ravel(), kernel.sum(0) + bias, 1e-5)


def test_other_initializers(session):
    starts = [tf.ones_initializer, tf.random_normal_initializer(3, 0), [4.0, 4.0]]
    starts += [tf.truncated_normal_initializer(5, 0), lambda shape, dtype: np.full(shape, 6)]
    variables = [tf.get_variable(f"v{n}", [2], tf.float32, start) for n, start in enumerate(starts)]
    tf.variables_initializer(variables).run()
    assert np.array(session.run(variables)).T.tolist() == [[1, 3, 4, 5, 6]] * 2


def test_variable_scopes_share_variables():
    x = tf.ones([1, 2])
    for reuse in (tf.AUTO_REUSE, True, tf.AUTO_REUSE):
        with tf.variable_scope("net", reuse=reuse):
            tf.layers.dense(tf.layers.dense(x, 3, use_bias=False), 4, use_bias=False)
    tf.layers.dense(x, 3, use_bias=False, name="net/dense", reuse=True)
    assert [v.name for v in tf.global_variables()] == ["net/dense/kernel", "net/dense_1/kernel"]
    with pytest.raises(ValueError, match="'net/dense/kernel' already exists"):
        tf.get_variable("net/dense/kernel", [2, 3])
    with pytest.raises(ValueError, match=r"should have shape \(2, 9\)"):
        tf.layers.dense(x, 9, name="net/dense", reuse=True)
    with pytest.raises(ValueError, match="'new/kernel' does not exist"):
        tf.layers.dense(x, 3, name="new", reuse=True)


def test_scopes_can_be_empty_or_entered_again():
    with tf.variable_scope("a"):
        v = tf.get_variable("v")
    with tf.variable_scope("", reuse=True):
        assert tf.get_variable("a/v") is v
    with tf.name_scope("b") as scope, tf.name_scope(""):
        assert tf.constant(1, name="c").name == "c"
    with tf.name_scope("other"), tf.name_scope(scope):
        assert tf.constant(1, name="c").name == "b/c"


@pytest.mark.parametrize(
    "name",
    [name for name in tf.__all__ if name.endswith("_initializer") and "variables" not in name],
)
def test_initializers_take_a_dtype(name):
    start = getattr(tf, name)(dtype=tf.float16)
    assert start([2]).dtype == tf.float16
    assert tf.get_variable("v", [2], initializer=start).dtype == tf.float32  # as in TensorFlow


def test_var_list_may_nest(session):
    a, b = tf.Variable(1.0), tf.Variable(2.0)
    step = tf.train.GradientDescentOptimizer(0.25).minimize(a * b, var_list=[[a], [b]])
    tf.global_variables_initializer().run()
    assert session.run([step, a, b]) == [None, 0.5, 1.75]


def test_cross_entropy_has_tensorflows_gradient_whatever_the_labels_sum_to(session):
    logits = tf.constant([[1.0, 2.0], [0.0, 1.0]])
    loss = tf.nn.softmax_cross_entropy_with_logits(labels=[[0, 0], [1, 1]], logits=logits)
    value, (gradient,) = session.run([loss, tf.gradients(loss, logits)])
    np.testing.assert_allclose(value, [0, 1.6265], atol=1e-4)
    np.testing.assert_allclose(gradient, [[0.2689, 0.7311], [-0.7311, -0.2689]], atol=1e-4)


@pytest.mark.parametrize("x64", [False, True])
def test_dtypes_do_not_depend_on_x64(x64):
    with jax.enable_x64(x64), tf.Session() as session:
        x = tf.placeholder(tf.float64, [None])
        wide = [x * 0.1, tf.argmax(x), tf.constant(1) / 3]
        narrow = [tf.constant(1.0) * 2, tf.reduce_sum([1, 2]), tf.zeros(1, "float")]
        dtypes = [value.dtype for value in session.run(wide + narrow, {x: [1]})]
    assert dtypes == [tensor.dtype for tensor in wide + narrow]
    assert dtypes == ["float64", "int64", "float64", "float32", "int32", "float32"]


def test_narrow_indices_do_not_wrap(session):
    index = tf.constant(200, tf.uint8)
    found = session.run([tf.gather(np.arange(300), index), tf.one_hot(index, 500)])
    assert (found[0], np.flatnonzero(found[1]).tolist()) == (200, [200])


def foreign():
    with tf.Graph().as_default():
        return tf.constant(1.0, name="far")


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda x: bool(x > 0), TypeError, '"Greater".* as a bool'),
        (list, TypeError, '"x".* iterated'),
        (np.asarray, TypeError, '"x".* not an array'),
        (lambda x: x + foreign(), ValueError, '"far".* another graph'),
        (lambda x: tf.group(x, foreign()), ValueError, '"far".* another graph'),
        (lambda x: tf.gradients(x, foreign()), ValueError, '"far".* another graph'),
        (lambda x: x * tf.constant(1, name="n"), TypeError, '"n".* tf.cast'),
        (lambda x: tf.reduce_sum(x > 0), TypeError, "'Sum' needs numbers.*Greater.* tf.cast"),
        (lambda x: (x > 0) + (x > 1), TypeError, "needs numbers"),
        (lambda x: tf.add_n([x > 0, x > 1]), TypeError, "needs numbers"),
        (lambda x: tf.matmul(x > 0, x > 1, True), TypeError, "needs numbers"),
        (
            lambda x: tf.nn.softmax_cross_entropy_with_logits(labels=x, logits=[[1, 2, 3]]),
            TypeError,
            "logits must be floats",
        ),
        (lambda x: x & x, TypeError, '"x".* bool is needed'),
        (lambda x: tf.no_op() * x, TypeError, '"NoOp".* no value'),
        (lambda x: x[[0, 1]], TypeError, '"x".*tf.gather'),
        (lambda x: tf.zeros(tf.argmax(x)), TypeError, 'depends on the value of.*"x"'),
        (lambda x: tf.zeros(tf.shape(x) / 2), TypeError, "must be an integer"),
        (lambda x: tf.zeros([tf.shape(x)]), TypeError, "must be a scalar"),
        (lambda x: tf.argmax(x, tf.shape(x)[0]), TypeError, "known when the graph is built"),
        (lambda x: tf.nn.embedding_lookup([[1], [2]], [0]), TypeError, "2 parts.*tf.stack"),
        (lambda x: tf.nn.max_pool(x, 2, 2, "SAME"), ValueError, r'"x".*\[batch, height'),
        (lambda x: tf.nn.max_pool(x, [2, 2, 2, 1], 2, "SAME"), ValueError, "ksize must be"),
        (lambda x: tf.nn.avg_pool(x, 2, 2, "full"), ValueError, "Unknown padding"),
        (lambda x: tf.layers.conv2d(x[:, None, None], 1, 2), ValueError, "larger than the image"),
        (lambda x: tf.nn.conv2d(x[:, None, None], [[[[1]]]], 1, "SAME"), ValueError, "channels"),
        (lambda x: tf.train.AdagradOptimizer(1, 0), ValueError, "above 0"),
        (lambda x: tf.random_normal(x.shape), ValueError, "needs every size"),
        (lambda x: tf.random_uniform([], 3, 3, tf.int32), ValueError, "maxval above 3"),
        (lambda x: tf.argmax(x, output_type=tf.uint8), TypeError, "int32 or int64"),
        (tf.Variable, ValueError, 'needs every size.*"x"'),
        (lambda x: tf.assign(x, 1), TypeError, 'Only a variable.*"x"'),
        (lambda x: tf.layers.dense(x[:, 0], 1), ValueError, "last size is known"),
        (lambda x: tf.nn.dropout(x, 1.5), ValueError, "from 0 to 1, but it is 1.5"),
        (lambda x: tf.nn.dropout(x, 0.5, rate=0.5), ValueError, "not both"),
        (lambda x: tf.where(x > 0), TypeError, "docs/run_legacy_code.md"),
        (lambda x: tf.cast(x, "string"), TypeError, "'string'.*docs/run_legacy_code.md"),
        (lambda x: x * tf.constant("a"), TypeError, r"dtype=string\) can only be fetched"),
        (lambda x: tf.to_function(tf.constant("a"), [x]), TypeError, "cannot return.*string"),
        (lambda x: tf.constant("1", tf.int32), TypeError, "must be real numbers"),
        (lambda x: tf.contrib.rnn, AttributeError, "tf.contrib.rnn.*docs/run_legacy_code.md"),
        (lambda x: tf.layers.dropout(x, training=x), TypeError, '"x".*where bool is needed'),
        (lambda x: tf.constant(2**40, tf.int32), ValueError, "1099511627776, which int32"),
        (lambda x: tf.constant(1e300), ValueError, "float32 cannot"),
        (lambda x: tf.constant(1) * 0.5, ValueError, "0.5, which int32 cannot"),
        (lambda x: tf.constant([1, 2, 3], shape=[2]), ValueError, "3 elements"),
        (lambda x: tf.train.AdamOptimizer().minimize(x), ValueError, "no variable"),
        (
            lambda x: tf.train.AdamOptimizer().minimize(x + tf.floor(tf.Variable(1.0, name="v"))),
            ValueError,
            "No gradient reaches any of .'v'",
        ),
    ],
)
def test_mistakes_say_what_is_wrong(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(tf.placeholder(tf.float32, [None, 3], name="x"))


MODULES = {"": tf, "nn.": tf.nn, "layers.": tf.layers, "losses.": tf.losses, "train.": tf.train}
MODULES["contrib.layers."] = tf.contrib.layers


@pytest.mark.parametrize("prefix", MODULES)
def test_an_unsupported_name_points_to_the_table(prefix):
    with pytest.raises(AttributeError, match=f"tf.{prefix}conv3d.*docs/run_legacy_code.md"):
        _ = MODULES[prefix].conv3d


def test_the_table_in_the_manual_lists_exactly_what_is_supported():
    page = (ROOT / "docs" / "run_legacy_code.md").read_text(encoding="utf-8")
    table = page.split("## What is supported")[1].split("\n#")[0]
    listed = set(re.findall(r"`([\w.]+)`", "".join(re.findall(r"^\|.*", table, re.MULTILINE))))
    names = {prefix + name for prefix, module in MODULES.items() for name in module.__all__}
    assert listed == names - {"contrib", "nn", "layers", "losses", "train"}
