"""Accepts whatever a user may pass as a source."""

import os
from collections.abc import Mapping
from typing import Any

from jaxbatch.sources.access import row_count
from jaxbatch.sources.arrays import Arrays
from jaxbatch.sources.protocol import Source

SourceLike = Source | Mapping[str, Any]


def as_source(source: SourceLike) -> Source:
    """Wraps a dict of arrays, and refuses anything else that is not a usable source."""
    if not isinstance(source, Source):
        if not isinstance(source, Mapping):
            raise TypeError(f"A {type(source).__name__} is not a source. {_remedy(source)}")
        source = Arrays(source)
    row_count(source)
    return source


def _remedy(value: object) -> str:
    if isinstance(value, str | os.PathLike):
        return "Use jb.Arrays(path) for an array file, or jb.FileBlocks(path) for a folder."
    if hasattr(value, "shape") or isinstance(value, tuple):
        return 'Give each array a name, as in {"x": array}.'
    if hasattr(value, "__getitem__"):
        return "Wrap it in jb.Records(...)."
    return "A source has __len__() and read(rows)."
