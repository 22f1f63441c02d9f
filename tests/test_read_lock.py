import threading
import types

import pytest

from jaxbatch import read_lock


@pytest.fixture
def read(monkeypatch):
    """Does 16 reads, which are quick if they take under 80 µs, by a false clock.

    Returns whether they shut other threads out.
    """
    clock, lock = types.SimpleNamespace(worked=0.0, now=0.0), threading.Lock()
    clock.thread_time, clock.perf_counter = lambda: clock.worked, lambda: clock.now
    monkeypatch.setattr(read_lock, "time", clock)
    monkeypatch.setattr(
        read_lock, "threading", types.SimpleNamespace(Lock=lambda: lock, get_ident=int)
    )
    monkeypatch.setattr(read_lock, "_thread", threading.local())
    shared = read_lock.ReadLock(5e-6)

    def read(work, wait=0, error=None):
        with shared.held_for(16):
            clock.worked, clock.now = clock.worked + work / 1e6, clock.now + (work + wait) / 1e6
            if error:
                raise error
            return lock.locked()

    read.clock = clock
    return read


def test_quick_reads_take_turns_and_long_ones_never_do(read):
    assert not any(read(700) for _ in range(50))
    assert [read(20) for _ in range(50)] == [False] + [True] * 49


@pytest.mark.parametrize(("work", "wait"), [(120, 0), (20, 2000)])
def test_reads_that_wait_or_are_slower_seldom_take_one(read, work, wait):
    assert 5 < sum(read(work, wait) for _ in range(1000)) < 30
    for _ in range(10_000):
        read(20)
    assert read(20)


def test_the_wait_for_a_turn_is_no_working_time(read, monkeypatch):
    def after_a_wait(lock):
        read.clock.now += 5
        return lock

    monkeypatch.setattr(read_lock, "holding", after_a_wait)
    began = read_lock.working_time()
    assert [read(20, wait=10) for _ in range(3)] == [False, True, True]
    assert read_lock.working_time() - began == pytest.approx(90e-6)


def test_a_read_that_fails_ends_its_turn(read):
    read(20)
    with pytest.raises(KeyError):
        read(20, error=KeyError())
    assert [read(700), read(700)] == [True, False]
