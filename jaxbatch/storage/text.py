"""Opens text as people save it: with any line ends, in any form of Unicode, gzipped or not."""

import codecs
import contextlib
import gzip
import io
import os
import zlib
from collections.abc import Iterator
from typing import IO

from jaxbatch.errors import DataError
from jaxbatch.storage.listing import StrPath

_MARKS = {  # UTF-32 first, since its mark begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_SNIFF_BYTES = 64
_PIECE = 2**16


@contextlib.contextmanager
def open_text(path: StrPath) -> Iterator[IO[str]]:
    """Yields a stream whose lines end in "\\n", without a leading byte-order mark.

    Text is UTF-8 unless it is plainly UTF-16 or UTF-32. A byte that is not valid UTF-8 comes as a
    lone surrogate, so that the caller can blame its line or try another encoding.
    """
    try:
        with contextlib.ExitStack() as stack:
            file: io.BufferedReader | gzip.GzipFile = stack.enter_context(open(path, "rb"))
            if file.peek(2).startswith(b"\x1f\x8b"):
                file = stack.enter_context(gzip.GzipFile(fileobj=file))
            encoding = _encoding(file.peek(_SNIFF_BYTES)[:_SNIFF_BYTES])
            yield stack.enter_context(_Text(file, encoding, "surrogateescape"))
    except (OSError, EOFError, UnicodeDecodeError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise DataError(
            f"{os.fspath(path)!r} cannot be read: {cause}. Check the path, or save the file again."
        ) from error


class _Text(io.TextIOWrapper):
    def read(self, size: int | None = -1, /) -> str:
        """Reads in pieces, since Python sets aside all of `size`, however short the file is."""
        if size is None or size < 0:
            return super().read()
        pieces = []
        while piece := super().read(min(size, _PIECE)):
            pieces.append(piece)
            size -= len(piece)
        return "".join(pieces)


def _encoding(start: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows by the zero that goes with each ASCII character.
    even, odd = start[::2].count(0), start[1::2].count(0)
    if 4 * abs(even - odd) > len(start):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8-sig"
