"""Programs in the style of TensorFlow 1's tutorials, recorded and run as `programs.py` is."""

import tempfile

import numpy as np

from tests.mini_tf.synthetic import classes, numbers


def conv_net(tf):
    images, labels = classes(16, 64, 3)
    x, y = tf.placeholder(tf.float32, [None, 64]), tf.placeholder(tf.float32, [None, 3])
    kernel = tf.Variable(0.5 * numbers(3, 3, 1, 4, seed=4))
    hidden = tf.nn.conv2d(tf.reshape(x, [-1, 8, 8, 1]), kernel, [1, 1, 1, 1], padding="SAME")
    hidden = tf.nn.max_pool(tf.nn.relu(hidden), [1, 2, 2, 1], [1, 2, 2, 1], "SAME")
    start = tf.constant_initializer(0.3 * numbers(2, 2, 4, 5, seed=5))
    hidden = tf.layers.conv2d(hidden, 5, 2, activation=tf.tanh, kernel_initializer=start)
    hidden = tf.layers.flatten(tf.layers.max_pooling2d(hidden, 2, 1))
    start = tf.constant_initializer(0.3 * numbers(20, 3, seed=6))
    logits = tf.layers.dense(inputs=hidden, units=3, kernel_initializer=start)
    loss = tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits(labels=y, logits=logits))
    step = tf.train.AdagradOptimizer(0.1).minimize(loss)
    right = tf.equal(tf.arg_max(logits, 1), tf.arg_max(y, 1))
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        feeds = {x: images, y: np.eye(3)[labels]}
        curve = [session.run([step, loss], feeds)[1] for _ in range(20)]
        return [*curve, session.run(right, feeds).mean()]


def autoencoder(tf):
    x = tf.placeholder("float", [None, 4, 3])
    flat = tf.reshape(x, [tf.shape(x)[0], 12])
    noisy = flat + tf.random_normal(tf.shape(flat), stddev=0)
    start = tf.constant_initializer(numbers(12, 5, seed=1))
    code = tf.layers.dense(noisy, 5, tf.sigmoid, kernel_initializer=start)
    decoded = tf.reshape(tf.matmul(code, tf.Variable(numbers(5, 12, seed=2))), tf.shape(x))
    loss = tf.reduce_mean(tf.pow(x - decoded, 2))
    step = tf.train.RMSPropOptimizer(0.02).minimize(loss)
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        batches = [numbers(8, 4, 3), numbers(5, 4, 3, seed=3)] * 15
        return [session.run([step, loss], {x: batch})[1] for batch in batches]


def k_means(tf):
    """NumPy's own `float64` all the way."""
    data = numbers(60, 2).astype(np.float64)
    points, centres = tf.constant(data), tf.Variable(data[:3])
    distances = tf.reduce_sum(tf.square(points[:, None] - tf.expand_dims(centres, 0)), 2)
    members = tf.one_hot(tf.arg_min(distances, 1), tf.shape(centres)[0], dtype=tf.float64)
    sums = tf.matmul(members, points, transpose_a=True)
    update = tf.assign(centres, sums / tf.reduce_sum(members, 0)[:, None])
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        return np.ravel([session.run(update) for _ in range(4)]).tolist()


def save_and_restore(tf):
    count, w = tf.Variable(0, trainable=False, dtype=tf.int64), tf.Variable(numbers(3))
    loss = tf.nn.l2_loss(w - 2)
    step = tf.train.AdamOptimizer(0.1).minimize(loss, global_step=count)
    saver = tf.train.Saver()
    with tempfile.TemporaryDirectory() as folder:
        seen = [tf.train.latest_checkpoint(folder) is None]
        seen.append(tf.train.get_checkpoint_state(folder) is None)
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            for _ in range(3):
                session.run(step)
                path = saver.save(session, f"{folder}/new/model.ckpt", global_step=count)
        seen.append(path == f"{folder}/new/model.ckpt-3")
        seen.append(path == tf.train.get_checkpoint_state(f"{folder}/new").model_checkpoint_path)
        with tf.Session() as session:
            saver.restore(session, tf.train.latest_checkpoint(f"{folder}/new"))
            session.run(step)
            return [*map(float, seen), *session.run([count, loss])]


def layers_dropout(tf):
    """The least and the greatest value, which do not depend on the random numbers."""
    x, training = tf.ones([1000]), tf.placeholder(tf.bool)
    dropped = [tf.layers.dropout(x, 0.75, training=flag) for flag in (training, True, False)]
    with tf.Session() as session:
        runs = [session.run(dropped, {training: flag}) for flag in (True, False)]
        return [extreme(values) for run in runs for values in run for extreme in (min, max)]


def by_name(tf):
    """Programs that find their tensors by name, as text."""
    x = tf.placeholder(tf.float32, name="x")
    w, other = tf.Variable(2.0, name="w"), tf.Variable(5.0, name="w")
    tf.multiply(x, w, name="y")
    update, greeting = tf.assign(w, other, name="update"), tf.constant("Grüße")
    graph = tf.get_default_graph()
    with tf.Session() as session:
        tf.initialize_all_variables().run()
        seen = [session.run("y:0", {"x:0": 3}), graph.get_tensor_by_name("y:0").eval({x.name: 4})]
        seen += [update.op.run(), w.eval(), graph.get_operation_by_name("update").name]
        seen += [[v.op.name for v in tf.trainable_variables(scope)] for scope in ("w", "w:0")]
        seen += [session.run(greeting), greeting.eval(), *session.run([greeting, w])]
    return [*map(str, seen)]


CURVES = [conv_net, autoencoder, k_means, save_and_restore, layers_dropout]
