"""TensorFlow 1 programs, each a function of the module `tf`, on synthetic data.

`record.py` runs them on TensorFlow, and the tests run them on mini_tf. Neither is imported here.
"""

import numpy as np

from tests.mini_tf.synthetic import classes, numbers

STEPS = 60


def linear_regression(tf):
    xs = numbers(STEPS)
    x, y = tf.placeholder("float"), tf.placeholder("float")
    w, b = tf.Variable(0.3, name="weight"), tf.Variable(-0.7, name="bias")
    loss = tf.reduce_sum(tf.pow(tf.add(tf.multiply(x, w), b) - y, 2)) / (2 * len(xs))
    step = tf.train.GradientDescentOptimizer(0.2).minimize(loss)
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        feeds = {x: xs, y: 2 * xs + 1 + 0.1 * numbers(STEPS, seed=3)}
        return [session.run([step, loss], feed_dict=feeds)[1] for _ in range(STEPS)]


def softmax_regression(tf):
    images, labels = classes(200, 20, 5)
    x, y_ = tf.placeholder(tf.float32, [None, 20]), tf.placeholder(tf.float32, [None, 5])
    w, b = tf.Variable(tf.zeros([20, 5])), tf.Variable(tf.zeros([5]))
    y = tf.nn.softmax(tf.matmul(x, w) + b)
    loss = tf.reduce_mean(-tf.reduce_sum(y_ * tf.log(y), reduction_indices=[1]))
    step = tf.train.MomentumOptimizer(0.1, 0.9).minimize(loss)
    accuracy = tf.reduce_mean(tf.cast(tf.equal(tf.argmax(y, 1), tf.argmax(y_, 1)), "float"))
    session = tf.InteractiveSession()
    tf.global_variables_initializer().run()
    curve = []
    for number in range(STEPS):
        rows = slice(number % 4 * 50, number % 4 * 50 + 50)
        feeds = {x: images[rows], y_: np.eye(5)[labels[rows]]}
        step.run(feeds)
        curve.append(loss.eval(feeds))
    curve.append(accuracy.eval(feeds))
    session.close()
    return curve


def multilayer_perceptron(tf):
    images, labels = classes(200, 20, 5)
    x, y = tf.placeholder(tf.float32, [None, 20]), tf.placeholder(tf.int64, [None])
    keep_prob = tf.placeholder(tf.float32)
    hidden = tf.nn.dropout(x, keep_prob)
    for seed, (units, activation) in enumerate([(32, tf.nn.relu), (16, tf.tanh), (5, None)], 4):
        start = tf.constant_initializer(0.3 * numbers(int(hidden.shape[1]), units, seed=seed))
        hidden = tf.layers.dense(hidden, units, activation, kernel_initializer=start)
    loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels=y, logits=hidden))
    step = tf.train.AdamOptimizer(0.01).minimize(loss)
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        feeds = {x: images, y: labels, keep_prob: 1.0}
        return [session.run({"loss": loss, "step": step}, feeds)["loss"] for _ in range(STEPS)]


def optimizer_settings(tf):
    rate, count = tf.placeholder(tf.float32, []), tf.Variable(0, trainable=False)
    optimizers = [
        tf.train.GradientDescentOptimizer(rate),
        tf.train.MomentumOptimizer(rate, 0.5, use_nesterov=True),
        tf.train.AdamOptimizer(rate, 0.5, 0.8, 0.1),
    ]
    variables = [tf.Variable(numbers(3)) for _ in optimizers]
    loss = tf.add_n([tf.nn.l2_loss(v - 2) for v in variables])
    steps = [o.minimize(loss, var_list=[v]) for o, v in zip(optimizers, variables, strict=True)]
    clipped = [(tf.clip_by_value(g, -1, 1), v) for g, v in optimizers[0].compute_gradients(loss)]
    counted = optimizers[0].apply_gradients(clipped, global_step=count)
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        for number in range(5):
            session.run(steps, {rate: 0.3 / (number + 1)})
        session.run(counted, {rate: 0.1})
        return [*np.ravel(session.run(variables)), session.run(count)]


def order_of_updates(tf):
    """Only cases in which TensorFlow does not race."""
    v = tf.Variable(1.0)
    w = tf.Variable(v.initialized_value() * 3)
    bump, loss = tf.assign_add(v, 1), v * v
    step = tf.train.GradientDescentOptimizer(0.1).minimize(loss)
    with tf.control_dependencies([bump]):
        later, copy = v * 10, tf.assign(w, v)
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        seen = [session.run(w), *session.run([v, bump, bump]), session.run([step, v])[1]]
        seen += [session.run(later), session.run(copy), session.run(bump + v)]
        return [*seen, session.run(loss, {v: 7}), session.run(w)]


CURVES = [
    linear_regression,
    softmax_regression,
    multilayer_perceptron,
    optimizer_settings,
    order_of_updates,
]

# `x` holds zeros and ties with `y`, where libraries disagree about gradients.
FEEDS = {
    "x": np.float32([[0, -1.5, 2.5], [0.5, 1, -0.25]]),
    "y": np.float32([[0.75, -1.5, 2], [-3, 1, 0.5]]),
    "p": np.float32([[0.25, 0.25, 0.5], [0.125, 0.75, 0.125]]),
    "i": np.int32([[-7, 2, 4], [3, -1, -9]]),
    "m": numbers(1, 5, 4, 2).round(1),
    "k": np.int32([2, 0]),
}
_UNARY = "abs ceil cos exp floor identity is_nan negative round sigmoid sign sin square tanh"
_BINARY = (
    "add div divide equal greater greater_equal less less_equal maximum minimum multiply "
    "not_equal squared_difference subtract"
)
_OPERATORS = "+ - * / < <= > >="
_REDUCTIONS = "max mean min prod sum"
_ACTIVATIONS = "elu l2_loss leaky_relu log_softmax relu relu6 sigmoid softmax softplus tanh"
EXPRESSIONS = [
    *(f"tf.{name}(x)" for name in _UNARY.split()),
    *(f"tf.{name}(p)" for name in ("log", "log1p", "reciprocal", "rsqrt", "sqrt")),
    *(f"tf.{name}(x, y)" for name in _BINARY.split()),
    *(f"x {sign} 2" for sign in _OPERATORS.split()),
    *(f"np.float32([1, 2, 3]) {sign} y" for sign in _OPERATORS.split()),
    *(f"tf.reduce_{name}(y, 1)" for name in _REDUCTIONS.split()),
    *(f"tf.reduce_{name}(i)" for name in _REDUCTIONS.split()),
    *(f"tf.nn.{name}(x)" for name in _ACTIVATIONS.split()),
    *"""
    -x; abs(x); x ** 2; 2 ** x; tf.pow(p, y); x // 2; 7 // i; x % 2; 7 % i; i / 2; 1 - i
    tf.div(i, 2); tf.floordiv(i, -2); tf.mod(i, 3); tf.add_n([x, y, x])
    (x > 0) & (y > 0); True & (x > 0); (x > 0) | (y > 0); (x > 0) ^ (y > 0); ~(x > 0)
    tf.logical_and(x > 0, y > 0); tf.logical_or(x > 0, False); tf.logical_not(x > 0)
    x @ tf.transpose(y); np.float32([[1, 2]]) @ x; tf.matmul(x, y, transpose_a=True)
    tf.matmul(tf.stack([x, y]), tf.stack([y, p]), False, True)
    x[0]; x[-1, 1]; x[:, ::-1]; x[1:, :2]; x[..., tf.newaxis]; x[None, :, 1]; x[k[1]]; x[:5]
    tf.reduce_sum(x, [0, -1], True); tf.reduce_mean(x, axis=0, keep_dims=True); tf.reduce_sum(x, [])
    tf.reduce_mean([x, y]); tf.reduce_all(x > -1, 1); tf.reduce_any(x > 2, 0)
    tf.reduce_max(tf.stack([x, y]), 0); tf.argmax(y); tf.argmin(y, dimension=1)
    tf.cast(y, tf.int32); tf.cast(x, "bool"); tf.cast(i, "float"); tf.shape(x)
    tf.reshape(x, [-1]); tf.reshape(x, [3, 2]); tf.reshape(x, [-1, 2, 3]); tf.transpose(x, [1, 0])
    tf.expand_dims(x, -1); tf.squeeze(x[:, :1], 1); tf.squeeze(tf.ones([1, 2, 1]))
    tf.concat([x, y], 1); tf.concat([x, [[1, 2, 3]]], 0); tf.stack([x, y], -1)
    tf.gather(x, k, axis=1); tf.gather(x, [1, 1, 0]); tf.nn.embedding_lookup(x, [[1], [0]])
    tf.where(x > 0, x, y); tf.where(k > 0, x, y); tf.clip_by_value(x, 0, 1)
    tf.one_hot(k, 3); tf.one_hot(i, 3, axis=0); tf.one_hot(k, 3, 5, -1)
    tf.zeros([2]); tf.ones([1, 2], tf.int32); tf.zeros([2], tf.bool); tf.fill([2], 1.5)
    tf.zeros_like(x); tf.ones_like(x, tf.int32); tf.stop_gradient(x) * x
    tf.constant(1); tf.constant([1, 2.0]); tf.constant(True)
    tf.constant([1, 2], tf.float32, [2, 2])
    tf.constant(np.uint8([1])) * 2; tf.convert_to_tensor([x[0, 0], 1])
    tf.nn.softmax(x, 0); tf.nn.leaky_relu(x, 0.1); tf.nn.bias_add(x, y[0]); tf.nn.dropout(x, rate=0)
    tf.nn.softmax_cross_entropy_with_logits(labels=p, logits=50 * x)
    tf.nn.softmax_cross_entropy_with_logits_v2(p, x)
    tf.nn.sparse_softmax_cross_entropy_with_logits(labels=k, logits=x)
    tf.nn.sigmoid_cross_entropy_with_logits(labels=p, logits=x)
    tf.losses.mean_squared_error(i, x); tf.losses.mean_squared_error(y, x, [[0], [3]])
    tf.gradients(x * y * y, y, p)[0]; tf.gradients(tf.sin(x) * x, x)[0]
    x ** tf.round(4 * p); 0 * tf.sqrt(x * x); x // 0.1; x[-k[0]]; tf.nn.embedding_lookup([x], [1])
    tf.arg_max(tf.sqrt(y), 1); tf.arg_min(tf.sqrt(y), 1, tf.int32); tf.argmax(tf.sqrt(-p), 1)
    tf.nn.conv2d(m, numbers(2, 3, 2, 2), [1, 2, 1, 1], "SAME"); tf.layers.flatten(m)
    tf.nn.conv2d(m, tf.reshape(y, [3, 1, 2, 1]), 2, "VALID"); tf.layers.flatten(x[0])
    tf.nn.max_pool(m, [1, 2, 3, 1], [1, 2, 2, 1], "SAME")
    tf.nn.max_pool(m - tf.stop_gradient(m), 2, 2, "SAME"); tf.layers.max_pooling2d(m, [3, 2], 2)
    tf.nn.avg_pool(m, [1, 3, 2, 1], [1, 2, 1, 1], "SAME"); tf.nn.avg_pool(m, 2, 2, "VALID")
    tf.layers.dropout(x); tf.layers.dropout(x, 0.9, training=k[0] < 0)
    tf.zeros(tf.shape(x)); tf.ones([2 * tf.shape(x)[0], 1]); tf.fill(tf.shape(m)[1:3], x[0, 1])
    tf.reshape(x, [tf.shape(x)[0], -1]); tf.reshape(x, tf.stack([-1, tf.shape(x)[0]]))
    tf.reshape(x, tf.concat([[-1, 1], tf.shape(y)[1:]], 0)); tf.one_hot(k, tf.shape(x)[0], axis=0)
    x[:, : tf.shape(x)[0]]; x[:, -tf.shape(x)[0] :]; x[0, tf.shape(x)[0]]; x[tf.shape(x)[0] - 1]
    """.strip()
    .replace("\n    ", "; ")
    .split("; "),
]


def expressions(tf):
    """Each expression's static shape, dtype, value, and gradients for each float feed."""
    names = {
        name: tf.placeholder(value.dtype, [None, *value.shape[1:]]) for name, value in FEEDS.items()
    }
    shapes, fetches = {}, {}
    for text in EXPRESSIONS:
        result = eval(text, {"tf": tf, "np": np, "numbers": numbers, **names})
        shapes[text], fetches[text] = result.get_shape().as_list(), {"value": result}
        if "float32" in str(result.dtype):
            slopes = tf.gradients(tf.sin(result), [names[name] for name in "xypm"])
            for name, slope in zip("xypm", slopes, strict=True):
                if slope is not None:
                    fetches[text][name] = tf.convert_to_tensor(slope)
    with tf.Session() as session:
        values = session.run(fetches, {names[name]: value for name, value in FEEDS.items()})
    return {
        text: {
            "shape": shapes[text],
            "dtype": str(found["value"].dtype),
            "arrays": {name: array.tolist() for name, array in found.items()},
        }
        for text, found in values.items()
    }


def wide_values(tf):
    """Results that 32 bits would change, as text, so that every digit counts."""
    n, x, one = tf.placeholder(tf.int64), tf.placeholder(tf.float64), tf.placeholder(tf.float64)
    v, count = tf.Variable(np.float64([1, 2])), tf.Variable(2**31, dtype=tf.int64)
    step = tf.train.GradientDescentOptimizer(1e-9).minimize(tf.nn.l2_loss(v), count)
    tensors = [
        tf.square(n),
        tf.reduce_sum([n * n, 1]),
        (one + x) - one,  # fed, since a compiler may or may not cancel constants
        tf.constant(2**40),
        (n * n + 1) / 2,
    ]
    tensors += [tf.constant(1) / 3, tf.cast(1e10, tf.int64), tf.reduce_mean([2**30] * 4)]
    tensors += [tf.gradients(x * x + x, x)[0], v, count]
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        session.run(step)
        values = session.run(tensors, {n: 100_000, x: 1e-9, one: 1})
    return [f"{value.dtype} {value.tolist()}" for value in values]


def default_starts(tf):
    """The least and the greatest value that each kind of variable starts with."""
    tf.set_random_seed(0)
    layer = tf.layers.Dense(100)
    layer(tf.ones([1, 50]))
    tf.layers.conv2d(tf.ones([1, 3, 3, 20]), 30, 3)
    tf.get_variable("vector", [3000])
    tf.get_variable("integers", [2], tf.int32)
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        values = session.run(layer.weights + tf.trainable_variables("conv.*/|vec|int"))
    return [[value.min(), value.max()] for value in values]


def default_names(tf):
    x, v = tf.placeholder(tf.float32, [None, 3]), tf.Variable(1.0)
    tensors = [x, v, x + x, x + x, tf.add(x, x), x - x, x * x, x / x, x < x, -x, x[0], v.assign(2)]
    tensors += [tf.reduce_mean(x), tf.nn.relu(x), tf.layers.dense(x, 2), tf.layers.dense(x, 2)]
    with tf.name_scope("a"), tf.variable_scope("b"):
        tensors += [tf.Variable(1.0, name="c"), tf.get_variable("d", [1]), tf.exp(x, name="e")]
        tensors.append(tf.layers.dense(x, 2))
    for _ in range(2):
        images = tf.layers.conv2d(x[:, None, None], 1, 1, activation=tf.nn.relu)
        tensors += [images, tf.layers.max_pooling2d(images, 1, 1), tf.layers.flatten(images)]
    tensors += [tf.nn.conv2d(images, [[[[1]]]], 1, "SAME"), tf.nn.avg_pool(images, 1, 1, "SAME")]
    tensors.append(tf.train.AdamOptimizer().minimize(v * v))
    tensors.append(tf.train.AdagradOptimizer(1).minimize(v * v))
    tensors.append(tf.train.RMSPropOptimizer(1, centered=True).minimize(v * v))
    names = [tensor.name.removesuffix(":0") for tensor in tensors + tf.global_variables()]
    return [*names[: len(tensors)], *sorted(names[len(tensors) :])]
