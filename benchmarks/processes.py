"""Runs a job in a process of its own, and measures a process's memory."""

import multiprocessing
import os
import resource
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any


def in_new_process(job: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(job, *args).result()


def forking_with(*modules: str) -> multiprocessing.context.BaseContext:
    """Starts a server that imports the modules, for PyTorch's workers to be forked from.

    They then start about as quickly as with its plain fork, which is unsafe once JAX runs.
    """
    context, main = multiprocessing.get_context("forkserver"), sys.modules["__main__"].__spec__
    context.set_forkserver_preload([*modules, *([main.name] if main else [])])
    first = context.Process(target=os.getpid)
    first.start()
    first.join()
    return context


def peak_bytes() -> int:
    if sys.platform == "linux":  # where getrusage would include the parent's peak
        return status_bytes("VmHWM")
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def peak_own_bytes() -> int:
    """Leaves out the pages of files that are still mapped, which are the system's cache."""
    return peak_bytes() - (status_bytes("RssFile") if sys.platform == "linux" else 0)


def status_bytes(name: str) -> int:
    return int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0]) * 1024
