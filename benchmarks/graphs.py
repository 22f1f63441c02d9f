"""mini_tf's `Session.run` against hand-written jit and TensorFlow, and very deep graphs.

TensorFlow runs in a process of its own: under the interpreter that `TENSORFLOW_PYTHON` names, or
else under this one if it has TensorFlow.
"""

import contextlib
import importlib.util
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

import jax
import numpy as np

import jaxbatch.mini_tf as tf
from benchmarks import graph_model
from benchmarks.timing import Missing, Result, Settings, Target, race
from jaxbatch.graph.node import run_order

SESSION, JIT = "mini_tf", "hand-written jit"
RUNS = 200  # in a call, so that a message to TensorFlow's process is a small part of its time
CHAIN = 10_000


def run(settings: Settings) -> Iterator[Result]:
    yield from _dense_layers(settings)
    yield from _deep_graphs(settings)


def _dense_layers(settings: Settings) -> Iterator[Result]:
    """Every contender takes a NumPy batch, holds its own weights, and returns a NumPy result."""
    runs = max(round(RUNS * settings.scale), 1)
    batch, layers = graph_model.data()
    weights = jax.device_put(layers)

    @jax.jit
    def forward(weights, x):
        for kernel, bias in weights:
            x = jax.nn.relu(x @ kernel + bias[None])
        return x

    calls = {
        SESSION: graph_model.runner(tf, batch, layers),
        JIT: lambda: np.asarray(forward(weights, batch)),
        # Sessions return arrays that can be written to, which for JAX takes a copy.
        f"{JIT}, writable result": lambda: np.array(forward(weights, batch)),
    }
    contenders = {
        name: lambda call=call: graph_model.repeat(call, runs) for name, call in calls.items()
    }
    outputs = dict(calls)
    with contextlib.ExitStack() as stack:
        peers = []
        try:
            for name in graph_model.THREADS:
                ask = stack.enter_context(_tensorflow(name))
                contenders[name] = lambda ask=ask: ask(runs)
                outputs[name] = lambda ask=ask: np.float32(ask(0))
                peers.append(name)
        except OSError as error:
            yield Missing("TensorFlow", str(error))
        title = "8 dense layers of 64, batch 32"
        result = race(
            title, SESSION, contenders, settings, outputs=outputs, batches=runs, tolerance=1e-4
        )
    yield result
    yield Target("Session.run over hand-written jit", 1 / result.ratio(JIT), "x", most=1.3)
    if peers:
        default, best = result.ratio(peers[0]), min(map(result.ratio, peers))
        yield Target("Session.run against TensorFlow's defaults", default, "x", least=2)
        yield Target("Session.run against TensorFlow's best threading", best, "x", least=2)


@contextlib.contextmanager
def _tensorflow(setting: str) -> Iterator[Callable[[int], object]]:
    """Yields a function that has TensorFlow run so many times, or for 0 send its output."""
    python = os.environ.get("TENSORFLOW_PYTHON")
    if not python and importlib.util.find_spec("tensorflow") is None:
        raise OSError("set TENSORFLOW_PYTHON to a Python that has tensorflow-cpu")
    command = [python or sys.executable, "-P", graph_model.__file__, setting]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, text=True, **pipes) as worker:

        def ask(runs: int) -> object:
            print(runs, file=worker.stdin, flush=True)
            return json.loads(worker.stdout.readline())

        if worker.stdout.readline() != "ready\n":
            raise OSError(f"{command[0]} could not run tensorflow.compat.v1")
        yield ask


def _deep_graphs(settings: Settings) -> Iterator[Result]:
    """A linear cost is the same for each op of a chain, whatever its length. A square gives 10."""
    long = max(round(CHAIN * settings.scale), 10)
    short = long // 10
    builds = {f"{n:,} ops": lambda n=n: _build_chains(n, long // n) for n in (short, long)}
    subject, other = builds
    result = race("Building chains, for each op", subject, builds, settings, batches=long)
    yield result
    yield Target(f"Build time an op, {other} over {subject}", result.ratio(other), "x", most=2)
    first = {length: _first_run(length, lambda y: y + 1, 1 + length) for length in (short, long)}
    growth = first[long] / long / (first[short] / short)
    yield Target(f"First run's time an op, {other} over {subject}", growth, "x", most=2)
    yield Target(f"First run of {other}", first[long], " s", most=30)
    yield Target(
        "First run of 60 doublings", _first_run(60, lambda y: y + y, 2.0**60), " s", most=1
    )


def _chain(length: int, step: Callable) -> tuple[tf.Tensor, tf.Tensor]:
    with tf.Graph().as_default():
        x = y = tf.placeholder(tf.float32, [None])
        for _ in range(length):
            y = step(y)
    return x, y


def _build_chains(length: int, count: int) -> int:
    """Returns the number of additions made."""
    ends = (_chain(length, lambda y: y + 1)[1] for _ in range(count))
    return sum(node.op == "add" for end in ends for node in run_order([end]))


def _first_run(length: int, step: Callable, expected: float) -> float:
    """The seconds to trace, compile and run a chain."""
    x, y = _chain(length, step)
    began = time.perf_counter()
    with tf.Session(graph=y.graph) as session:
        if session.run(y, {x: [1]}) != expected:
            raise RuntimeError(f"A chain of {length:,} ops gives a wrong result.")
    return time.perf_counter() - began
