"""Opens text as people save it: with any line ends, in any form of Unicode, gzipped or not."""

import contextlib
import gzip
import io
import json
import os
import zlib
from collections.abc import Iterator
from typing import IO, Any

from jaxbatch.errors import DataError
from jaxbatch.storage.listing import StorageOptions, StrPath, find_file
from jaxbatch.storage.stored_file import StoredFile
from jaxbatch.storage.urls import is_url

TextFile = StrPath | StoredFile

ENCODING_ADVICE = 'Save it as UTF-8, or name its encoding, such as encoding="cp1252"'

_WITH_A_MARK = ("utf-8-sig", "utf-16", "utf-32")
_LOCAL_BUFFER, _REMOTE_BUFFER = 2**16, 2**22


@contextlib.contextmanager
def open_text(
    source: TextFile, encoding: str | None = None, errors: str = "strict"
) -> Iterator[IO[str]]:
    """Yields a stream whose lines end in "\\n", without a leading byte-order mark.

    Args:
        encoding: That of a file without a byte-order mark. By default, Unicode.
        errors: As for `open`.
    """
    path = path_of(source)
    try:
        with contextlib.ExitStack() as stack:
            file: io.BufferedReader | gzip.GzipFile = stack.enter_context(_open(source))
            if file.peek(2).startswith(b"\x1f\x8b"):
                file = stack.enter_context(gzip.GzipFile(fileobj=file))
            unicode = json.detect_encoding(file.peek(4))
            encoding = unicode if encoding is None or unicode in _WITH_A_MARK else encoding
            yield stack.enter_context(io.TextIOWrapper(file, encoding, errors))
    except UnicodeError as error:
        raise DataError(
            f"{path!r} cannot be read as {encoding} ({error}). {ENCODING_ADVICE}."
        ) from error
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise DataError(
            f"{path!r} cannot be read: {cause}. Check the path, or save the file again."
        ) from error


def checked_encoding(encoding: Any) -> str | None:
    """Returns a user's `encoding` argument, if it is `None` or names a text encoding."""
    try:
        io.TextIOWrapper(io.BytesIO(), "utf-8" if encoding is None else encoding)
    except (LookupError, TypeError):
        raise ValueError(
            f"Unknown encoding {encoding!r}. Use one of Python's, such as 'cp1252' or 'shift_jis'."
        ) from None
    return encoding


def text_file(path: StrPath, options: StorageOptions) -> TextFile:
    """Returns what `open_text` takes for a user's path, which may be a URL."""
    return find_file(path, options) if is_url(str(path)) else path


def path_of(source: TextFile) -> str:
    """Returns what a message should call the file."""
    return source.path if isinstance(source, StoredFile) else os.fspath(source)


def _open(source: TextFile) -> io.BufferedReader:
    if not isinstance(source, StoredFile):
        return open(source, "rb")
    most = _REMOTE_BUFFER if source.is_remote else _LOCAL_BUFFER
    return source.open(buffer_size=min(source.size + 1, most))
