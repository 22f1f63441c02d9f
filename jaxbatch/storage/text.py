"""Opens text as people save it: with any line ends, in any form of Unicode, compressed or not."""

import contextlib
import gzip
import io
import json
import os
import re
import sys
import zlib
from collections.abc import Iterator
from typing import IO, Any

from jaxbatch.errors import DataError, extra
from jaxbatch.storage.listing import StorageOptions, StrPath, find_file
from jaxbatch.storage.stored_file import StoredFile
from jaxbatch.storage.urls import is_url

TextFile = StrPath | StoredFile

ENCODING_ADVICE = 'Save it as UTF-8, or name its encoding, such as encoding="cp1252"'

_WITH_A_MARK = ("utf-8-sig", "utf-16", "utf-32")
_SURROGATE = re.compile("[\ud800-\udfff]")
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
    damage: tuple[type[Exception], ...] = OSError, EOFError, zlib.error
    try:
        with contextlib.ExitStack() as stack:
            file: Any = stack.enter_context(_open(source))
            if file.peek(2).startswith(b"\x1f\x8b"):
                file = stack.enter_context(gzip.GzipFile(fileobj=file))
            elif file.peek(4).startswith((b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")):
                zstd = _zstd(path)  # `pzstd` begins with a frame that is to be skipped.
                damage += (zstd.ZstdError,)
                # The usual limit on the window would refuse the files of `zstd --long=31`.
                options = {zstd.DecompressionParameter.window_log_max: 31}
                file = stack.enter_context(zstd.ZstdFile(file, options=options))
            unicode = json.detect_encoding(file.peek(4))
            encoding = unicode if encoding is None or unicode in _WITH_A_MARK else encoding
            yield stack.enter_context(io.TextIOWrapper(file, encoding, errors))
    except UnicodeError as error:
        raise DataError(
            f"{path!r} cannot be read as {encoding} ({error}). {ENCODING_ADVICE}."
        ) from error
    except damage as error:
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


def without_surrogates(text: str) -> str:
    """Puts U+FFFD for each half of a character, which JSON can spell but UTF-8 cannot."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def _zstd(path: str) -> Any:
    with extra("tables", f"Reading {path!r}"):
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd
    return zstd


def _open(source: TextFile) -> io.BufferedReader:
    if not isinstance(source, StoredFile):
        return open(source, "rb")
    most = _REMOTE_BUFFER if source.is_remote else _LOCAL_BUFFER
    return source.open(buffer_size=min(source.size + 1, most))
