"""The cores and the memory that this process may use.

In a container or a batch job, the machine's own figures are too large: Linux enforces smaller ones
through the process's cgroup, and kills a process that takes more memory.
"""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

_MEMBERSHIPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_ASSUMED_MEMORY = 8 * 2**30  # where the system does not say, as on Windows


@functools.cache
def usable_memory() -> int:
    """Returns the machine's memory in bytes, or the cgroup's limit if that is lower."""
    limits = [_ASSUMED_MEMORY]
    with contextlib.suppress(AttributeError, ValueError):
        limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _cgroup_folders("memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            limits += _numbers(folder / name)
    return min(limits)


def usable_cores() -> int:
    """Returns the cores that the process may run on, or the cgroup's quota if that is lower."""
    has_affinity = hasattr(os, "sched_getaffinity")
    return min([len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1, *_quotas()])


@functools.cache
def _quotas() -> tuple[int, ...]:
    """Returns each limit on CPU time, as whole cores."""
    quotas = []
    for folder in _cgroup_folders("cpu"):
        version_1 = _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        for limit in (_numbers(folder / "cpu.max"), version_1):
            if len(limit) == 2:
                quotas.append(math.ceil(limit[0] / limit[1]))
    return tuple(quotas)


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """Yields the process's cgroup and each one above it, since all of their limits apply."""
    with contextlib.suppress(OSError):
        for line in _MEMBERSHIPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):  # version 2, or version 1
                own = Path(path.lstrip("/"))
                yield from (_CGROUPS / controllers / one for one in (own, *own.parents))


def _numbers(path: Path) -> list[int]:
    """Returns the positive numbers in a file. No limit is written as "max" or as -1."""
    try:
        return [int(word) for word in path.read_text().split() if word.isdecimal() and int(word)]
    except OSError:
        return []
