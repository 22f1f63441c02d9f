"""Worker processes: how their parent runs them, what they do, and how a read comes back.

They are started as plain subprocesses, since `multiprocessing` would run the user's script again
in each, and with it start JAX.
"""

import contextlib
import functools
import json
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import weakref
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from jaxbatch.errors import WorkerError
from jaxbatch.plan.slots import Steps
from jaxbatch.read.reader import Read, Reader
from jaxbatch.sources.core import seeding
from jaxbatch.storage.buffers import aligned_empty, bytes_in
from jaxbatch.storage.memory import share_between
from jaxbatch.threads import POLL_SECONDS, check_cancelled, wait_for

_PARENT_POLL_SECONDS = 0.2
_LARGE_BYTES = 2**14  # a smaller array is quicker through the pipe than through shared memory
_PIECE_BYTES = 2**30  # macOS refuses to read or write 2 GiB in one call
_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from jaxbatch.read.processes import main; main(*map(int, sys.argv[2:]))"
)


class Processes:
    """Runs tasks in processes, which start when needed and last until `close`."""

    def __init__(self, reader: Reader, count: int) -> None:
        if os.name != "posix":
            raise ValueError("processes=True needs Linux or macOS. Use workers=, which is threads.")
        self._reader, self._workers = reader, [_Worker(count) for _ in range(count)]
        self._idle, self._returned = list(range(count)), threading.Condition()
        self._pickling = threading.Lock()  # so that there is one copy of the source at a time
        self._pid, self._close = os.getpid(), weakref.finalize(self, _end_all, self._workers)

    @property
    def closed(self) -> bool:
        """Whether it can run no more tasks, as in a forked child, whose parent still uses them."""
        return not self._close.alive or os.getpid() != self._pid

    def read(self, steps: Steps, number: int | None = None) -> Read:
        """Runs `Reader.read` in the process of that number, or in any. Any thread may call this."""

        def is_idle() -> bool:
            return bool(self._idle) if number is None else number in self._idle

        with self._returned:
            wait_for(functools.partial(self._returned.wait_for, is_idle))
            self._idle.remove(number := self._idle[0] if number is None else number)
        worker = self._workers[number]
        try:
            if self.closed:  # or a task that was waiting would start a new process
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
            with self._returned:
                self._idle.append(number)
                self._returned.notify_all()

    def close(self) -> None:
        """Ends the processes."""
        self._close()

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
        self._peers, self._reply_due = peers, False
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
        self._reply_due = False
        return True

    def send(self, message: bytes) -> None:
        self._pipe.send_bytes(message)

    def run(self, steps: Steps) -> Read:
        if self._reply_due:  # to a task whose loop was abandoned
            self._receive()
        self.send(pickle.dumps(steps))
        self._reply_due = True
        return _loads(self._receive(), self._memory.fileno())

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
        while not self._pipe.poll(POLL_SECONDS):
            check_cancelled()
            # A child of the worker could keep the pipe open after the worker has died.
            if (process := self._process) is None or process.poll() is not None:
                raise EOFError
        message, self._reply_due = self._pipe.recv_bytes(), False
        return message


def _end_all(workers: list[_Worker]) -> None:
    for worker in workers:
        worker.end()


def main(pipe_descriptor: int, memory: int, parent: int, peers: int) -> None:
    """Runs in a worker process: gets the reader once, and then answers tasks until it is ended.

    It takes two inherited descriptors, the parent's process id, and the number of workers.
    """
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()
    seeding.enable()
    share_between(peers)
    with contextlib.suppress(EOFError, ConnectionError), Connection(pipe_descriptor) as pipe:
        message, reader = pipe.recv_bytes(), None
        while True:
            steps = pipe.recv()
            try:
                if reader is None:
                    reader, message = pickle.loads(message), b""
            except Exception as error:
                error.add_note("This happened as a worker process unpickled the source.")
                read = Read([], 0, error)
            else:
                read = reader.read(steps)
            if read.error is not None:
                read = read._replace(error=_portable(read.error))
            sys.stdout and sys.stdout.flush()  # it will be killed, with no chance to do so
            pipe.send_bytes(_dumps(read, memory))


def _portable(error: Exception) -> Exception:
    """Returns the error with its traceback as a note, or a stand-in if it cannot be pickled."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    error.add_note(f"In the worker process:\n{frames.rstrip()}")
    with contextlib.suppress(Exception):
        if str(pickle.loads(cloudpickle.dumps(error))) == str(error):
            return error
    return WorkerError("".join(traceback.format_exception_only(error)).rstrip())


def _end_with(parent: int) -> None:
    """Exits once the parent has been killed, which a busy worker would not notice."""
    while os.getppid() == parent:
        time.sleep(_PARENT_POLL_SECONDS)
    os._exit(1)


class _SharedArray(NamedTuple):
    """Where an array lies in the memory that a worker shares with its parent."""

    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype


def _dumps(read: Read, memory: int) -> bytes:
    """Overwrites the descriptor `memory` with a read's large arrays, and pickles the rest."""
    end = 0

    def store(array: Any) -> Any:
        nonlocal end
        if array.nbytes < _LARGE_BYTES:
            return array
        start, data = end, bytes_in(array).data
        while data:
            count = os.pwrite(memory, data[:_PIECE_BYTES], end)
            data, end = data[count:], end + count
        return _SharedArray(start, array.shape, array.dtype)

    batches = [
        batch._replace(
            fields={name: store(array) for name, array in batch.fields.items()},
            bookkeeping=store(batch.bookkeeping),
        )
        for batch in read.batches
    ]
    return cloudpickle.dumps(read._replace(batches=batches), protocol=5)


def _loads(message: bytes, memory: int) -> Read:
    """Undoes `_dumps`. The arrays are copied out, so `memory` can be used again."""
    read = pickle.loads(message)
    for at, batch in enumerate(read.batches):
        fields = {name: _load(sent, memory) for name, sent in batch.fields.items()}
        read.batches[at] = batch._replace(
            fields=fields, bookkeeping=_load(batch.bookkeeping, memory)
        )
    return read


def _load(sent: np.ndarray | _SharedArray, memory: int) -> np.ndarray:
    """Returns an array that a worker sent."""
    if isinstance(sent, np.ndarray):
        return sent
    out = aligned_empty(sent.shape, sent.dtype)
    room, offset = bytes_in(out).data, sent.offset
    while room:
        if not (count := os.preadv(memory, [room[:_PIECE_BYTES]], offset)):
            raise EOFError
        room, offset = room[count:], offset + count
    return out
