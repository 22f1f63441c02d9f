"""Starts real processes that JAX joins on 127.0.0.1.

Run as a script, it keeps JAX's collectives on that address too, and then runs another script.
"""

import contextlib
import faulthandler
import functools
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path


@contextlib.contextmanager
def started(script, *args, processes=1, devices=1):
    """Yields the processes. The first one's output is a pipe, and each has its `errors` file."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    root = Path(__file__).parents[2]
    paths = os.pathsep.join([str(root), str(root / "examples")])  # which import each other
    env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    env |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices), "PYTHONPATH": paths}
    if script.startswith("tests/"):  # such a script spends its time compiling tiny programs
        env["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    with contextlib.ExitStack() as stack:
        running = []
        for number in range(processes):
            join = ["--join", address, processes, number] if processes > 1 else []
            command = list(map(str, [sys.executable, __file__, root / script, *args, *join]))
            errors = stack.enter_context(tempfile.TemporaryFile("w+"))
            output = errors if number else subprocess.PIPE
            process = subprocess.Popen(command, env=env, stdout=output, stderr=errors, text=True)
            process.errors = errors
            stack.enter_context(process)
            stack.callback(process.kill)
            running.append(process)
        yield running


def run(script, *args, **sizes):
    """Returns what the first process printed, once all have ended well."""
    with started(script, *args, **sizes) as processes:
        try:
            outputs = [process.communicate(timeout=240)[0] for process in processes]
        except subprocess.TimeoutExpired:
            for process in processes:  # which then print where each of their threads is
                process.send_signal(signal.SIGABRT)
            outputs = [process.communicate(timeout=30)[0] for process in processes]
        for process in processes:
            process.errors.seek(0)
        errors = "".join(process.errors.read()[-8000:] for process in processes)
        assert not any(process.returncode for process in processes), errors
    return outputs[0]


def join(flag=None, address=None, processes=1, number=0):
    """Joins the other processes, given the last arguments that `started` passes to a script."""
    import jax

    if flag:
        options = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
        jax.distributed.initialize(address, int(processes), int(number), **options)


if __name__ == "__main__":
    # JAX has no setting for this, and would listen on whatever address the host's name has.
    from jaxlib import _jax

    gloo = _jax.make_gloo_tcp_collectives
    _jax.make_gloo_tcp_collectives = functools.partial(gloo, hostname="127.0.0.1")
    faulthandler.enable()
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
