"""Updates through `gather`, recorded and run as `programs.py` is."""

import numpy as np

from tests.mini_tf.synthetic import numbers

OPTIMIZERS = [
    "GradientDescentOptimizer(0.1)",
    "MomentumOptimizer(0.1, 0.9)",
    "MomentumOptimizer(0.1, 0.9, use_nesterov=True)",
    "AdamOptimizer(0.1)",
    "AdagradOptimizer(0.1, 0.5)",
    "RMSPropOptimizer(0.1)",
    "RMSPropOptimizer(0.1, 0.8, 0.5, 0.01, centered=True)",
]
LOOKUP = "tf.nn.embedding_lookup(v, ids)"
# Ways from a table `v` to the loss, of which some keep its gradient sparse and some do not.
LOOKUPS = [
    "0 * tf.gather(v, ids) + tf.gather(v, ids * 0)",
    "tf.gather(v, ids) + tf.reduce_sum(v)",
    "tf.gather(v, ids[0, 0])",
    "tf.gather(v, ids, axis=-2)",
    "tf.gather(v, ids % 2, axis=1)",
    "v[ids[0, 0]]",
    "tf.gather(tf.gather(v, ids[0]), [1])",
    "tf.gather(tf.concat([c[:1], v], 0), ids)",
    "tf.gather(tf.concat([v[:1], v], 0), ids)",
    "tf.gather(tf.concat([tf.gather(c, ids[0, :1]), v, c], 0), ids)",
    "tf.gather(tf.concat([c, v, c], -1), ids)",
    "tf.gather(1 - tf.identity(-v), ids)",
    "tf.gather(tf.nn.bias_add(tf.add_n([c, v + c]), c[0]), ids)",
    "tf.gather(tf.cast(tf.nn.dropout(v % 2, 1.0), tf.float64), ids)",
    "tf.gather(2 * v, ids)",
    "tf.gather(v + tf.gather(c, ids[0, :1]), ids)",
]
CHANGES = ["tf.clip_by_value(g, -0.5, 0.5)", "-tf.identity(tf.stop_gradient(g))", "tf.div(g, 2)"]
# Each is an optimizer, a lookup, and what is done to the gradient `g` before it is applied.
CASES = [
    *((optimizer, way, "g") for optimizer in OPTIMIZERS for way in (LOOKUP, "v")),
    *((OPTIMIZERS[1], way, "g") for way in LOOKUPS),
    *((OPTIMIZERS[1], LOOKUP, change) for change in CHANGES),
]


def sparse_updates(tf):
    """Each case's table after three steps, with ids that repeat and rows that are left out."""
    ids, c = tf.placeholder(tf.int64, [1, None]), tf.constant(numbers(4, 2, seed=1))
    tables, steps = {}, []
    for case in CASES:
        v = tables["; ".join(case)] = tf.Variable(numbers(4, 2))
        optimizer = eval(f"tf.train.{case[0]}")
        found = eval(case[1], {"tf": tf, "v": v, "c": c, "ids": ids})
        ((g, _),) = optimizer.compute_gradients(tf.nn.l2_loss(found - 1), [v])
        steps.append(optimizer.apply_gradients([(eval(case[2], {"tf": tf, "g": g}), v)]))
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        for batch in ([0, 1, 1], [3, 2, 3], [1, 3, 0]):
            session.run(steps, {ids: [batch]})
        return {text: np.ravel(table).tolist() for text, table in session.run(tables).items()}
