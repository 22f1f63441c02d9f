"""Replaces a file in one step, so that a reader finds the whole old one or the whole new one."""

import contextlib
import errno
import os
import stat
import time
from collections.abc import Iterator

from jaxbatch.storage.listing import StrPath

_NAME_BYTES = 200  # leaves room for the rest within the usual limit of 255
_ON_WINDOWS = os.name == "nt"
_BUSY_SECONDS, _RETRY_SECONDS = 2.0, 0.05


@contextlib.contextmanager
def replacing(path: StrPath) -> Iterator[str]:
    """Yields the path of an empty file, which is synced and renamed to `path` if all goes well.

    Close the file before the block ends. A link at `path` is kept and its target replaced, and
    so are the old file's permissions. A killed process leaves `.NAME.RANDOM.tmp` behind, which no
    source reads, since it is hidden.
    """
    target = os.path.realpath(os.fsdecode(path))
    folder, name = os.path.split(target)
    mode = _mode(target)
    short = name
    while len(os.fsencode(short)) > _NAME_BYTES:  # macOS refuses a name with half a character
        short = short[:-1]
    temporary = os.path.join(folder, f".{short}.{os.urandom(6).hex()}.tmp")
    try:
        os.close(
            os.open(temporary, os.O_CREAT | os.O_EXCL, 0o666 if mode is None else mode | 0o600)
        )
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    try:
        yield temporary
        _sync(temporary, os.O_RDWR)
        if mode is not None:
            os.chmod(temporary, mode)
        _replace(temporary, target)
    except BaseException:
        with contextlib.suppress(OSError):
            if _ON_WINDOWS:  # which removes no read-only file
                os.chmod(temporary, 0o600)
            os.unlink(temporary)
        raise
    with contextlib.suppress(OSError):  # not every system can sync a folder
        _sync(folder, os.O_RDONLY)


def _replace(temporary: str, target: str) -> None:
    """Windows refuses while either file is open, as it briefly is in a virus scanner or a peer."""
    end = time.monotonic() + _BUSY_SECONDS
    while True:
        try:
            return os.replace(temporary, target)
        except PermissionError as error:
            if not _ON_WINDOWS:
                raise
            if time.monotonic() >= end:
                remedy = "The file is open or read-only. Close what uses it, or make it writable"
                raise PermissionError(error.errno, remedy, target) from error
        time.sleep(_RETRY_SECONDS)


def _mode(target: str) -> int | None:
    try:
        mode = os.stat(target).st_mode
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(mode):
        code = errno.EISDIR if stat.S_ISDIR(mode) else errno.EINVAL
        raise OSError(code, "Not a regular file, so it cannot be replaced", target)
    return stat.S_IMODE(mode)


def _sync(path: str, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
