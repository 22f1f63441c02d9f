"""Accepts whatever a user may pass as a source."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from jaxbatch.sources.access import row_count
from jaxbatch.sources.arrays import Arrays
from jaxbatch.sources.base import BaseSource
from jaxbatch.sources.custom import CustomSource
from jaxbatch.sources.protocol import Source

SourceLike = Source | Mapping[str, Any]


def as_source(source: SourceLike) -> BaseSource:
    """Wraps a dict of arrays or a user's own source, and refuses anything that is not usable."""
    if not isinstance(source, Source):
        if not isinstance(source, Mapping):
            raise TypeError(f"A {type(source).__name__} is not a source. {_remedy(source)}")
        # Another kind of mapping, such as an open .npz file, may read a value at each access.
        values = tuple(source.values()) if isinstance(source, dict) else (source,)
        source = Arrays(source)
        source._dict_values = values
    row_count(source)
    if isinstance(source, BaseSource) and getattr(source.read, "__func__", None) is BaseSource.read:
        return source
    return CustomSource(source)


def as_sources(function: str, sources: Iterable[SourceLike]) -> list[BaseSource]:
    """Does the same for each of a list."""
    if isinstance(sources, Mapping | Source | set) or not isinstance(sources, Iterable):
        kind = type(sources).__name__
        raise TypeError(f"{function} takes a list of sources, but it got a {kind}.")
    if not (parts := [as_source(source) for source in sources]):
        raise ValueError(f"{function} needs at least one source.")
    return parts


def _remedy(value: object) -> str:
    if isinstance(value, str | os.PathLike):
        return (
            "Use jb.Arrays(path) for an array file, jb.Table(path) for Parquet or CSV, and "
            "jb.Images, jb.Audio or jb.FileBlocks for a folder."
        )
    if hasattr(value, "columns") or hasattr(value, "column_names"):
        return "Wrap it in jb.Table(...)."
    if hasattr(value, "shape") or isinstance(value, tuple):
        return 'Give each array a name, as in {"x": array}.'
    if hasattr(value, "__getitem__"):
        return "Wrap it in jb.Records(...)."
    return "A source has __len__() and read(rows)."
