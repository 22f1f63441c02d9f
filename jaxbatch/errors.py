"""jaxbatch's errors and warnings."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator


class DataError(ValueError):
    """A file or a row cannot be used. The message names it, the cause and the remedy."""


class SourceError(DataError):
    """A fault in all of a source's rows at once, which is therefore never masked."""


class WorkerError(RuntimeError):
    """A worker process died, or failed in a way that cannot be sent to its parent."""


def warn(message: str) -> None:
    """Gives a warning that points at the user's line, however deep in jaxbatch it arises."""
    frame, level, package = sys._getframe(), 1, os.path.join(os.path.dirname(__file__), "")
    while frame.f_back is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


@contextlib.contextmanager
def extra(name: str, user: str) -> Iterator[None]:
    """Wraps the imports of an extra's packages. `user` says what needs them."""
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"{user} needs the extra {name!r} ({error}). Install it with "
            f'pip install ".[{name}]" in a clone of jaxbatch.'
        ) from error
