"""The model that `graphs.py` times. As a script, it runs on TensorFlow when asked, with no JAX."""

import json
import sys

import numpy as np

# Threads between ops and within an op. 0 leaves it to TensorFlow, and -1 is the caller's thread.
THREADS = {
    "TensorFlow, defaults": (0, 0),
    "TensorFlow, 1 thread": (1, 1),
    "TensorFlow, caller's thread": (-1, 1),
}


def data():
    rng = np.random.default_rng(0)

    def normal(*shape, scale=1.0):
        return rng.normal(0, scale, shape).astype(np.float32)

    return normal(32, 64), [(normal(64, 64, scale=0.18), normal(64, scale=0.1)) for _ in range(8)]


def runner(tf, batch, layers, **options):
    """Returns a call of `Session.run` on the same code for either library."""
    with tf.Graph().as_default():
        x = y = tf.placeholder(tf.float32, [None, 64])
        for kernel, bias in layers:
            y = tf.nn.relu(tf.nn.bias_add(tf.matmul(y, tf.Variable(kernel)), tf.Variable(bias)))
        session = tf.Session(**options)
        session.run(tf.global_variables_initializer())
    return lambda: session.run(y, {x: batch})


def repeat(call, runs):
    for _ in range(runs):
        call()


def serve(setting):
    import tensorflow.compat.v1 as tf

    tf.disable_v2_behavior()
    between, within = THREADS[setting]
    config = tf.ConfigProto(
        inter_op_parallelism_threads=between, intra_op_parallelism_threads=within
    )
    call = runner(tf, *data(), config=config)
    print("ready", flush=True)
    for runs in map(int, sys.stdin):
        print(json.dumps(repeat(call, runs) if runs else call().tolist()), flush=True)


if __name__ == "__main__":
    serve(sys.argv[1])
