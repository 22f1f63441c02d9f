"""Prints text that holds names from files, which must not be able to steer the terminal."""

import os
from collections.abc import Iterable
from typing import TextIO


def show(lines: Iterable[str], stream: TextIO) -> None:
    """Prints each as one line, whatever it holds and whatever the stream's encoding."""
    text = "".join(escaped(line) + "\n" for line in lines)
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except BrokenPipeError:  # as after `| head`. Python would try the flush again on exit.
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def escaped(text: str) -> str:
    r"""Spells control characters as Python does.

    >>> print(escaped("café\n\x1b[2J"))
    café\n\x1b[2J
    """
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
