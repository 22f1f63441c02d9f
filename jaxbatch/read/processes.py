"""Worker processes, as their parent sees them. `worker_process.py` is what they run.

They are started as plain subprocesses, since `multiprocessing` would run the user's script again
in each, and with it start JAX.
"""

import contextlib
import functools
import json
import multiprocessing
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable

import cloudpickle

from jaxbatch.errors import WorkerError
from jaxbatch.plan.slots import Steps
from jaxbatch.read import shared_memory
from jaxbatch.read.reader import Read, Reader
from jaxbatch.threads import check_cancelled

_POLL_SECONDS = 0.1
_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from jaxbatch.read.worker_process import main; main(*map(int, sys.argv[2:]))"
)


class Processes:
    """Lends each task to an idle process. They start when needed, and last until `close`."""

    def __init__(self, reader: Reader, count: int) -> None:
        if os.name != "posix":
            raise ValueError("processes=True needs Linux or macOS. Use workers=, which is threads.")
        self._reader, self._workers = reader, [_Worker(count) for _ in range(count)]
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._pickling = threading.Lock()  # so that there is one copy of the source at a time
        self._closings = 0
        weakref.finalize(self, _end_all, self._workers)

    def runner(self) -> Callable[[Steps], Read]:
        """Returns a function by which any thread runs a task and waits for it, until `close`."""
        return functools.partial(self._read, self._closings)

    def _read(self, closings: int, steps: Steps) -> Read:
        worker = self._idle.get()
        try:
            if closings != self._closings:  # or a task that was waiting would start a new process
                raise WorkerError("The loader was closed.")
            if worker.start():
                with self._pickling:
                    worker.send(self._pickled_reader())
            return worker.run(steps)
        except (EOFError, OSError) as error:
            check_cancelled()
            raise WorkerError(
                f"A worker process {worker.end(wait=True)} while step {steps.first} was being "
                "read. No batch is lost: loader.stream() goes on from there, with a new process."
            ) from error
        except TypeError:
            worker.end()
            raise
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        """Ends the processes. Later loops start new ones."""
        self._closings += 1
        _end_all(self._workers)

    def _pickled_reader(self) -> bytes:
        try:
            return cloudpickle.dumps(self._reader)
        except Exception as error:
            raise TypeError(
                f"With processes=True each worker gets a copy of the source, but it cannot be "
                f"pickled: {error}. Open files and connections on first use, and leave them out "
                "in __getstate__, or use threads."
            ) from error


class _Worker:
    """One process, used by one thread at a time. Any thread may end it."""

    def __init__(self, peers: int) -> None:
        self._peers, self._owed = peers, False
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> bool:
        """Starts a process unless there is one, and says whether it did."""
        if self._process is not None:
            return False
        self._pipe, theirs = multiprocessing.Pipe()
        # It has no name, so nothing is left behind after a kill.
        self._memory = (
            open(os.memfd_create("jaxbatch"), "r+b", buffering=0)  # noqa: SIM115
            if hasattr(os, "memfd_create")
            else tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        )
        shared = theirs.fileno(), self._memory.fileno()
        numbers = map(str, (*shared, os.getpid(), self._peers))
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, json.dumps(list(map(str, sys.path))), *numbers],
                stdin=subprocess.DEVNULL,
                pass_fds=shared,
                start_new_session=True,  # Ctrl-C is the parent's to answer
                # Even if the source's own code uses JAX, it must not take an accelerator's memory.
                env={"OMP_NUM_THREADS": "1", **os.environ, "JAX_PLATFORMS": "cpu"},
            )
        self._owed = False
        return True

    def send(self, message: bytes) -> None:
        self._pipe.send_bytes(message)

    def run(self, steps: Steps) -> Read:
        if self._owed:  # by a task whose loop was abandoned
            self._receive()
        self.send(pickle.dumps(steps))
        self._owed = True
        return shared_memory.loads(self._receive(), self._memory.fileno())

    def end(self, wait: bool = False) -> str:
        """Ends the process, and says how it ended. With `wait`, it may first do so by itself."""
        process, self._process = self._process, None
        if process is None:
            return "was ended by loader.close()"
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(1 if wait else 0)
        process.kill()
        code = process.wait()
        self._pipe.close()
        self._memory.close()
        if code >= 0:
            return f"exited with status {code}"
        cause = ", as happens when memory runs out," * (code == -signal.SIGKILL)
        return f"died of signal {-code} ({signal.strsignal(-code)}){cause}"

    def _receive(self) -> bytes:
        while not self._pipe.poll(_POLL_SECONDS):
            check_cancelled()
            # A child of the worker could keep the pipe open after the worker has died.
            if (process := self._process) is None or process.poll() is not None:
                raise EOFError
        message, self._owed = self._pipe.recv_bytes(), False
        return message


def _end_all(workers: list[_Worker]) -> None:
    for worker in workers:
        worker.end()
