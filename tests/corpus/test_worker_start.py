import multiprocessing
import os
import signal

from jaxbatch.corpus.writing import pool


def test_a_worker_outlives_a_ctrl_c_that_comes_as_it_starts():
    others = set(multiprocessing.active_children())
    with pool(None, 2) as workers:
        answer = workers.submit(os.getpid)
        [worker] = set(multiprocessing.active_children()) - others
        os.kill(worker.pid, signal.SIGINT)
        assert answer.result(timeout=60) == worker.pid
    assert signal.SIGINT not in signal.pthread_sigmask(signal.SIG_BLOCK, [])
