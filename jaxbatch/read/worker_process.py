"""What a worker process runs. It gets the reader once, and then answers tasks until it is ended."""

import contextlib
import os
import pickle
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection

import cloudpickle

from jaxbatch.errors import WorkerError
from jaxbatch.read import shared_memory
from jaxbatch.read.reader import Read
from jaxbatch.sources import seeding
from jaxbatch.storage.cache import share_between

_POLL_SECONDS = 0.2


def main(pipe_descriptor: int, memory: int, parent: int, peers: int) -> None:
    """Takes two inherited descriptors, the parent's process id, and the number of workers."""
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
            pipe.send_bytes(shared_memory.dumps(read, memory))


def _portable(error: Exception) -> Exception:
    """Returns the error with its traceback as a note, or a stand-in if it cannot be pickled."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    error.add_note(f"In the worker process:\n{frames.rstrip()}")
    with contextlib.suppress(Exception):
        if str(pickle.loads(cloudpickle.dumps(error))) == str(error):
            return error
    return WorkerError("".join(traceback.format_exception_only(error)).rstrip())


def _end_with(parent: int) -> None:
    """A worker that is busy would not notice that its parent has been killed."""
    while os.getppid() == parent:
        time.sleep(_POLL_SECONDS)
    os._exit(1)
