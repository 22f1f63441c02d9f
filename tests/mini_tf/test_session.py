import collections
import concurrent.futures

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbatch.mini_tf as tf
from jaxbatch.mini_tf import session as session_module


def traced_identity(x):
    """Returns `x` as a new tensor, and a list that grows each time a session traces it."""
    traces = []
    y = tf.lift(lambda x: traces.append(x.shape) or x)(x)
    traces.clear()
    return y, traces


def test_fetches_keep_their_nesting_as_numpy_values(session):
    Pair = collections.namedtuple("Pair", "a b")
    x, y = tf.constant(1.0), tf.constant([1, 2], name="y")
    found = session.run({"z": [x, (tf.no_op(),)], 0: Pair("y:0", "y"), None: []})
    assert list(found) == ["z", 0, None]
    assert found["z"] == [1, (None,)]
    assert type(found["z"][0]) is np.float32
    found[0].a[0] = 9
    assert found[0].b.tolist() == session.run(y).tolist() == [1, 2]


def test_a_run_compiles_once_for_its_fetches_and_feed_shapes(session):
    x, z = tf.placeholder(tf.float32, [None]), tf.placeholder(tf.float32)
    y, traces = traced_identity(x)
    for value in ([1, 2], np.float64([3, 4]), jnp.ones(2), [5]):
        session.run([y, z], {x: value, z: 1})
        session.run({"z": z, "y": y}, {z: 2.5, x: value})
        tf.constant(1)
    assert traces == [(2,), (1,)]


def test_the_cache_drops_what_was_used_longest_ago(monkeypatch):
    monkeypatch.setattr(session_module, "MOST_COMPILED", 2)
    session, x = tf.Session(), tf.placeholder(tf.float32, [None])
    y, traces = traced_identity(x)
    for size in (1, 2, 1, 3, 1, 2):
        session.run(y, {x: np.ones(size)})
    assert traces == [(1,), (2,), (3,), (2,)]


def test_only_what_the_fetches_need_runs(session):
    x, count = tf.placeholder(tf.float32), tf.Variable(0.0)
    hidden = x + count.assign_add(1)
    assert session.run(hidden * 2, {hidden: 4}) == 8  # with x unfed and count uninitialised


def test_variables_belong_to_a_session_and_stay_on_the_device(session):
    v, other = tf.Variable(1), tf.Session()
    for each in (session, other):
        v.initializer.run(session=each)
    bump = v.assign_add(5)
    assert v.eval() == 1
    assert session.run([bump, v.assign_sub(2), v]) == [6, 4, 4]
    assert v.eval(session=other) == 1
    assert isinstance(session._values[v], jax.Array)


def test_arrays_that_the_caller_changes_later_change_nothing(session):
    memory = np.zeros(1100, np.float32)
    start = -memory.ctypes.data % 64 // 4  # aligned, so that JAX may use it in place
    array = memory[start : start + 1024]
    x, v, c = tf.placeholder(tf.float32), tf.Variable(tf.ones(1024)), tf.constant(array)
    session.run(v.assign(x), {x: array})
    array[:] = 7
    assert not np.any(session.run([v, c]))


def test_threads_have_their_own_default_graph_and_can_share_a_session(session, graph):
    v = tf.Variable(0)
    bump = v.assign_add(1)
    v.initializer.run()

    def work(_):
        assert tf.get_default_graph() is not graph
        assert tf.get_default_session() is None
        assert (v * 2).graph is graph
        return [session.run(bump) for _ in range(50)]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert sorted(np.ravel(list(pool.map(work, range(4))))) == list(range(1, 201))


def test_interactive_sessions_are_the_default_until_closed(graph):
    first, second = tf.InteractiveSession(), tf.InteractiveSession(graph=tf.Graph())
    assert tf.constant(2).eval() == 2
    first.close()
    assert tf.get_default_session() is second
    second.close()
    assert tf.get_default_graph() is graph
    with pytest.raises(ValueError, match=r'no default session to run Tensor\("c"'):
        tf.constant(2, name="c").eval()


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        ([1, 2, 3], ValueError, r"has shape \(3,\)"),
        ([[1, 2]], ValueError, r"has shape \(1, 2\)"),
        ([1, 2.5], ValueError, "holds 2.5"),
        (np.int64([1, 2**31]), ValueError, "holds 2147483648"),
        ([1, np.nan], ValueError, "holds nan"),
        ([1, None], TypeError, "real numbers"),
        ([1, [2]], TypeError, "array of numbers"),
        ("12", TypeError, "real numbers"),
    ],
)
def test_a_bad_feed_names_the_tensor(session, value, error, message):
    x = tf.placeholder(tf.int32, [2], name="ids")
    with pytest.raises(error, match=f'"ids".*{message}'):
        session.run(x + 1, {x: value})


def test_mistakes_in_a_run_name_the_tensor(session, graph):
    x, v = tf.placeholder(tf.float32, [None], name="x"), tf.Variable(1.0, name="v")
    with tf.Graph().as_default():
        foreign = tf.placeholder(tf.float32, [None], name="x")
    for fetch, feeds, message in [
        (x + 1, {}, '"x".* not fed'),
        (v, {}, '"v".* not initialised'),
        (v * 2, {}, '"v".* not initialised'),
        (v.assign_add(1), {}, '"v".* not initialised'),
        (v.assign(1), {v: 2}, '"v".* both fed and updated'),
        (foreign, {}, '"x".* another graph'),
        (x, {foreign: [1]}, '"x".* another graph'),
        ("y:0", {}, "no tensor named 'y:0'"),
        (tf.add(x, [1, 2], name="sum"), {x: [1, 2, 3]}, r'"sum".* from shapes \(3,\), \(2,\)'),
    ]:
        with pytest.raises(ValueError, match=message):
            session.run(fetch, feeds)
    with pytest.raises(TypeError, match="got None"):
        session.run([x, None])
    with pytest.raises(TypeError, match="feed_dict must be a dict"):
        session.run(x, [1])
    session.close()
    with pytest.raises(RuntimeError, match=r'closed.*"x"'):
        session.run(x, {x: [1]})


@pytest.mark.parametrize(
    ("op", "bad", "message"),
    [
        (lambda n: tf.gather([1, 2], n), [2, -1], "an index"),
        (lambda n: tf.constant([1, 2])[n], [2, -3], "the index"),
        (lambda n: 1 // n, [0], "divisor"),
        (lambda n: 1 % n, [0], "divisor"),
        (lambda n: 2**n, [-1], "exponent"),
        (lambda n: tf.nn.dropout(1.0, tf.cast(n, "float")), [2], "rate"),
        (
            lambda n: tf.nn.sparse_softmax_cross_entropy_with_logits(labels=n, logits=[0.0, 1.0]),
            [2, -1],
            "a label",
        ),
    ],
)
def test_a_failed_run_leaves_the_variables(session, op, bad, message):
    n, runs = tf.placeholder(tf.int32, []), tf.Variable(0)
    step = tf.group(runs.assign_add(1), op(n))
    runs.initializer.run()
    for value in bad:
        with pytest.raises(ValueError, match=f"Cannot compute Tensor.*{message}"):
            step.run({n: value})
    step.run({n: 1})
    assert runs.eval() == 1


def test_a_failure_on_the_device_leaves_the_variables(session):
    def fail(x):
        raise OSError("no disk")

    v = tf.Variable(1.0)
    step = tf.group(v.assign(tf.lift(lambda x: jax.pure_callback(fail, x, x))(v)))
    v.initializer.run()
    with pytest.raises(Exception, match="no disk"):
        step.run()
    assert v.eval() == 1
