import _thread
import threading
from concurrent.futures import Future

import pytest

from jaxbatch.threads import result_of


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
