import _thread
import os
import threading
from concurrent.futures import Future

import pytest

import jaxbatch as jb
from jaxbatch import threads
from jaxbatch.threads import (
    Cancelled,
    Pool,
    end_idle_threads,
    holding,
    pause,
    result_of,
    thread_map,
)
from tests.helpers import Counting, run_python


@pytest.fixture(autouse=True)
def patient_idle_threads(monkeypatch):
    """Idle threads outlast a test, however slow the machine is."""
    end_idle_threads()
    monkeypatch.setattr(threads, "_IDLE_SECONDS", 600)
    yield
    end_idle_threads()


def threads_of_a_map(count):
    """Maps over items that each need a thread of their own, and returns those threads."""
    barrier = threading.Barrier(count, timeout=60)

    def meet(item):
        barrier.wait()
        return threading.current_thread()

    return set(thread_map(meet, range(count)))


def all_end(some_threads):
    for thread in some_threads:
        thread.join(60)
    return not any(thread.is_alive() for thread in some_threads)


@pytest.mark.parametrize(("count", "most"), [(0, 4), (1, 4), (50, 1), (50, 4), (3, 32)])
def test_a_map_keeps_its_order_and_its_limit(count, most):
    results = thread_map(lambda item: (item, threading.current_thread()), range(count), most)
    assert [item for item, _ in results] == list(range(count))
    used = {thread for _, thread in results}
    assert len(used) <= most
    assert (used <= {threading.current_thread()}) == (count < 2 or most == 1)


def test_maps_can_be_nested():
    def row(i):
        return thread_map(lambda j: sum(thread_map(int, [i, j], 2)), range(5), 3)

    assert thread_map(row, range(40), 4) == [[i + j for j in range(5)] for i in range(40)]


def test_idle_threads_are_used_again_until_they_are_ended():
    first = threads_of_a_map(4)
    assert threads_of_a_map(4) == first
    end_idle_threads()
    assert all_end(first)


def test_idle_threads_end_by_themselves_and_lose_no_work_in_doing_so(monkeypatch):
    monkeypatch.setattr(threads, "_IDLE_SECONDS", 1e-4)
    assert all_end([thread for _ in range(200) for thread in threads_of_a_map(3)])


def test_the_first_error_cancels_the_other_calls_and_no_later_ones():
    barrier, used = threading.Barrier(3, timeout=60), []

    def call(item):
        used.append(threading.current_thread())
        barrier.wait()
        if item == 1:
            raise KeyError(item)
        pause(600)

    with pytest.raises(KeyError):
        thread_map(call, range(100), 3)
    assert all_end(used)
    assert len(used) == len(threads_of_a_map(3)) == 3


@pytest.mark.parametrize("wait", ["pause", "lock", "future"])
def test_a_cancelled_caller_cancels_the_work_that_it_started(wait):
    barrier, lock, used = threading.Barrier(5, timeout=60), threading.Lock(), []
    waits = {
        "pause": lambda: pause(600),
        "lock": lambda: holding(lock).__enter__(),
        "future": lambda: result_of(Future()),
    }

    def leaf(item):
        used.append(threading.current_thread())
        barrier.wait()
        waits[wait]()

    with lock:
        with Pool(1) as pool:
            future = pool.submit(thread_map, lambda item: thread_map(leaf, "ab"), "ab")
            barrier.wait()
        assert isinstance(future.exception(60), Cancelled)
        assert all_end(used)


def test_a_stuck_call_hangs_neither_ctrl_c_nor_the_exit():
    code = """
        import _thread, threading
        from jaxbatch import threads

        def stuck(item):
            if item:
                _thread.interrupt_main()
            threading.Event().wait()

        threads._JOIN_SECONDS = 0.1
        try:
            threads.thread_map(stuck, [0, 1])
        except KeyboardInterrupt:
            print("interrupted")
    """
    assert run_python(code) == "interrupted\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_does_not_wait_for_its_parents_threads():
    code = """
        import os, signal
        from jaxbatch import threads

        with threads.Pool(1) as pool:
            future = pool.submit(threads.pause, 600)
            threads.thread_map(abs, range(4))
            if os.fork():
                os.wait()
            else:
                signal.alarm(60)
                print(threads.thread_map(abs, [-1, -2]))
                try:
                    pool.result(future)
                except RuntimeError as error:
                    print(error)
    """
    assert run_python(code).startswith("[1, 2]\nThis loop began before the process was forked")


def test_a_task_that_timed_out_is_not_taken_for_one_that_is_running():
    future = Future()
    threading.Timer(0.15, future.set_exception, [TimeoutError("the store's own")]).start()
    with pytest.raises(TimeoutError, match="the store's own"):
        result_of(future)


def test_ctrl_c_ends_a_wait_that_no_signal_wakes():
    """`interrupt_main` only sets Python's flag, which is all that Ctrl-C does on Windows."""
    future = Future()
    rescue = threading.Timer(20, future.set_result, [None])
    rescue.start()
    threading.Timer(0.05, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        result_of(future)
    rescue.cancel()
    assert not future.done()


def test_the_threads_that_fetched_for_a_loop_end_with_it():
    used = set()

    class Fetching(Counting):
        def read(self, rows):
            used.update(thread_map(lambda row: threading.current_thread(), rows))
            return super().read(rows)

    assert len(list(jb.Loader(Fetching(40), 4))) == 10
    assert {thread for thread in used if thread.is_alive()} <= {threading.current_thread()}
    assert len(used) > 1
