"""Runs a job in a process of its own, and settles and measures a process's memory."""

import contextlib
import ctypes
import multiprocessing
import resource
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any


def in_new_process(job: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(job, *args).result()


def settle_allocator() -> None:
    """Stops glibc from giving large arrays back to the system, for all contenders alike.

    jaxbatch keeps its own host buffers, but the peers would pay for page faults by chance, in a way
    that depends on what the process happened to do earlier.
    """
    with contextlib.suppress(AttributeError, OSError, TypeError):  # where there is no glibc
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        for option, size in {trim_threshold: 2**30, top_pad: 2**26, mmap_threshold: 2**25}.items():
            ctypes.CDLL(None).mallopt(option, size)


def peak_bytes() -> int:
    if sys.platform == "linux":  # where getrusage would include the parent's peak
        return status_bytes("VmHWM")
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def status_bytes(name: str) -> int:
    return int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0]) * 1024
