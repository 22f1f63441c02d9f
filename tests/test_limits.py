import os

import pytest

from jaxbatch import limits

GIB = 2**30


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """Takes the lines of /proc/self/cgroup, and the files below /sys/fs/cgroup."""

    def lay_out(memberships, files):
        for name, text in {"memberships": memberships, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return limits.usable_memory(), limits.usable_cores()

    monkeypatch.setattr(limits, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 2**24, "SC_PAGE_SIZE": 4096}.get)
    for function in (limits.usable_memory, limits._quotas):
        function.cache_clear()
    yield lay_out
    for function in (limits.usable_memory, limits._quotas):
        function.cache_clear()


@pytest.mark.parametrize(
    ("memberships", "files", "expected"),
    [
        ("0::/", {}, (64 * GIB, 64)),
        ("0::/", {"memory.max": "max", "cpu.max": "max 100000"}, (64 * GIB, 64)),
        ("0::/", {"memory.max": GIB, "cpu.max": "250000 100000"}, (GIB, 3)),
        (
            "0::/job/step",
            {"job/memory.max": 3 * GIB, "job/step/memory.max": "max", "other/memory.max": GIB},
            (3 * GIB, 64),
        ),
        (
            "4:memory:/docker/1\n3:cpu,cpuacct:/docker/1",  # which the container sees as its root
            {
                "memory/memory.limit_in_bytes": 2 * GIB,
                "cpu,cpuacct/cpu.cfs_quota_us": 50_000,
                "cpu,cpuacct/cpu.cfs_period_us": 100_000,
            },
            (2 * GIB, 1),
        ),
        (
            "4:memory:/\n3:cpu:/",
            {
                "memory/memory.limit_in_bytes": 2**63 - 4096,
                "cpu/cpu.cfs_quota_us": -1,
                "cpu/cpu.cfs_period_us": 100_000,
            },
            (64 * GIB, 64),
        ),
    ],
)
def test_the_lowest_limit_counts(cgroups, memberships, files, expected):
    assert cgroups(memberships, files) == expected
