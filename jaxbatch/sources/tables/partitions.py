"""Finds the columns that Hive's folders, such as `year=2024`, stand for."""

import os
import re
import urllib.parse
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from jaxbatch.formats.csv_header import CsvOptions
from jaxbatch.formats.csv_values import are_codes
from jaxbatch.storage.stored_file import StoredFile
from jaxbatch.storage.urls import is_url

_NULL = "__HIVE_DEFAULT_PARTITION__"


def partitions(
    files: Sequence[StoredFile], given: Sequence[str], options: CsvOptions
) -> list[dict[str, Any]]:
    """Returns each file's values, without those of folders that the `given` paths spell out."""
    named = {n for path in given for n in _names(path if is_url(path) else os.path.abspath(path))}
    found: list[dict[str, Any]] = []
    for file in files:
        folders = [name for name in _names(file.path)[:-1] if "=" in name and name not in named]
        pairs = (map(urllib.parse.unquote, name.split("=", 1)) for name in folders)
        found.append({key: None if value == _NULL else value for key, value in pairs})
    for key in {key for own in found for key in own}.difference(options.texts):
        filled = [own for own in found if own.get(key) is not None]
        texts = [own[key] for own in filled]
        if all(re.fullmatch(r"-?\d{1,18}", text) for text in texts) and (
            key in options.numbers or not are_codes(pa.array(texts, pa.string()))
        ):
            for own in filled:
                own[key] = int(own[key])
    return found


def _names(path: str) -> list[str]:
    return path.replace(os.sep, "/").split("/")
