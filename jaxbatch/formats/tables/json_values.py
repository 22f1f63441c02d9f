"""Turns JSON objects into Arrow columns, with no guesses: text stays text, even if it is a date.

Python's parser decides what a line means. Arrow's is several times as fast and releases the GIL, so
it gets the lines that are sound and have the types of earlier ones.

Columns would change a chat's calls of tools: their keys' order, their numbers' types, and which
keys they have. So each message or tool stays whole, as the bytes that `marshal` makes of it.
"""

import contextlib
import itertools
import json
import marshal
import reprlib
from collections.abc import Sequence
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.json

from jaxbatch.errors import DataError
from jaxbatch.formats.tables.arrow_columns import is_wanted, leaves_of
from jaxbatch.offsets import Numbers
from jaxbatch.storage.text import ENCODING_ADVICE, without_surrogates

DECODER = json.JSONDecoder(strict=False)  # which allows a tab in a string
TOOLS, MARSHAL_VERSION = "tools", 4
_HEAD_LINES, _MOST_KEYS, _MOST_DEPTH = 64, 1000, 32
_KINDS = {
    str: "text",
    int: "a number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}
_ONE_TYPE = "Give it one type, or leave it out of fields."


class Lines(NamedTuple):
    """Whole lines, where each line break is, and the number of the first line."""

    data: bytes
    ends: Numbers
    first: int


class JsonRows(NamedTuple):
    """Some of a file's rows.

    Attributes:
        table: The wanted columns. A broken row has nulls.
        unit, places: What a row is, and the number of each in the file.
        faults: The reason for each broken row.
        keys: The names of columns, wanted or not, to suggest in an error.
    """

    table: Any
    unit: str
    places: Numbers
    faults: dict[int, str]
    keys: dict[str, None]


class _Broken(NamedTuple):
    cause: str


def head_of(lines: Lines) -> Lines:
    """Returns the first few lines."""
    if len(lines.ends) <= _HEAD_LINES:
        return lines
    return Lines(lines.data[: lines.ends[_HEAD_LINES - 1] + 1], lines.ends[:_HEAD_LINES], 1)


def from_lines(lines: Lines, like: Any, name: str, fields: Sequence[str] | None) -> JsonRows:
    """Parses lines of the file `name`, which may well have the schema `like`."""
    if like and (table := _by_arrow(lines, like, fields)) is not None:
        keys = dict.fromkeys(DECODER.decode(lines.data.partition(b"\n")[0].decode()))
        return JsonRows(table, "line", np.arange(len(table)) + lines.first, {}, keys)
    # Files that were joined end to end keep their byte-order marks.
    each = (line.removeprefix(b"\xef\xbb\xbf").strip() for line in lines.data.split(b"\n"))
    values = {number: _parsed(line) for number, line in enumerate(each, lines.first) if line}
    return _rows([*values.values()], "line", np.fromiter(values, np.int64), name, fields)


def from_items(items: list[Any], first: int, name: str, fields: Sequence[str] | None) -> JsonRows:
    """Takes some items of the array in the file `name`."""
    return _rows(items, "item", np.arange(len(items)) + first, name, fields)


def united(earlier: Any, schema: Any, name: str, where: str) -> Any:
    """Returns a schema that holds the values of both. `where` in `name` the second comes from."""
    try:
        whole = pa.unify_schemas([earlier, schema], promote_options="permissive")
    except pa.ArrowException as error:
        raise DataError(
            f"A column of {name} has another type in {where} than in earlier rows ({error}). "
            f"{_ONE_TYPE}"
        ) from None
    if whole != earlier and len(leaves_of(whole)) > _MOST_KEYS:
        raise _too_many_keys(name)
    return whole


def _by_arrow(lines: Lines, like: Any, fields: Sequence[str] | None) -> Any:
    """Returns `None` unless Python's parser would give the same."""
    data, ends = np.frombuffer(lines.data, np.uint8), lines.ends
    ends = ends if lines.data.endswith(b"\n") else np.append(ends, len(data))
    firsts, lasts = np.append(0, ends[:-1] + 1), ends - 1 - (data[ends - 1] == ord("\r"))
    # Arrow takes no notice of line breaks. With these checks, each line is one object or more.
    if (data[firsts] != ord("{")).any() or (data[lasts] != ord("}")).any():
        return None
    leaves = leaves_of(like)
    if any(leaf.kind == "nulls" and leaf.depth for leaf in leaves):  # which Arrow miscounts
        return None
    if any(leaf.kind == "bytes" for leaf in leaves):
        return None
    is_closed = fields is not None and {leaf.name for leaf in leaves} == {*fields}
    parsing = pyarrow.json.ParseOptions(like, False, "ignore" if is_closed else "infer")
    reading = pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1)
    with contextlib.suppress(pa.ArrowException):
        buffers = [None, pa.py_buffer(np.array([0, len(data)])), pa.py_buffer(lines.data)]
        pa.Array.from_buffers(pa.large_string(), 1, buffers).validate(full=True)
        table = pyarrow.json.read_json(pa.BufferReader(lines.data), reading, parsing)
        table = table.select([name for name in table.column_names if is_wanted(name, fields)])
        table.validate(full=True)
        if len(table) == len(ends) and table.schema == like:
            return table
    return None


def _parsed(line: bytes) -> Any:
    try:
        return DECODER.decode(line.decode())
    except UnicodeError:
        return _Broken(f"has bytes that are not text. {ENCODING_ADVICE}")
    except json.JSONDecodeError as error:
        return _Broken(f"is not JSON ({error.msg}: column {error.colno:,})")
    except (ValueError, RecursionError) as error:
        return _Broken(f"cannot be parsed ({error!s:.80})")


def _rows(
    values: list[Any], unit: str, places: Numbers, name: str, fields: Sequence[str] | None
) -> JsonRows:
    def where(place: int) -> str:
        return f"{unit} {place:,} of {name}"

    def column(values: list[Any], places: Numbers, path: tuple[str, ...]) -> Any:
        """Takes the values at one path, and the row that each came from."""
        kinds, field = set(map(type, values)) - {NoneType}, "/".join(path)
        if len({_KINDS[kind] for kind in kinds}) > 1:
            firsts = {_KINDS.get(type(v)): at for at, v in reversed([*enumerate(values)])}
            (one, a), (two, b), *_ = sorted((at, k) for k, at in firsts.items() if k)
            raise DataError(
                f"Column {field!r} holds {a} in {unit} {places[one]:,}, but {b} in "
                f"{where(places[two])}. {_ONE_TYPE}"
            )
        if not kinds & {dict, list}:
            return _plain(values, field, name)
        if len(path) > _MOST_DEPTH:
            raise DataError(f"Column {path[0]!r} of {name} is nested too deeply. Leave it out.")
        nulls = pa.array([value is None for value in values])
        if list in kinds:
            lengths = np.array([len(value or ()) for value in values])
            inner = [*itertools.chain.from_iterable(filter(None, values))]
            if _stay_whole(inner, field, fields):
                items = pa.array([marshal.dumps(own, MARSHAL_VERSION) for own in inner])
            else:
                items = column(inner, places.repeat(lengths), path)
            return pa.ListArray.from_arrays(np.append(0, lengths.cumsum()), items, mask=nulls)
        found = members(values, places, path)
        if not found:
            return pa.nulls(len(values))
        return pa.StructArray.from_arrays([*found.values()], [*found], mask=nulls)

    def members(objects: list[Any], places: Numbers, path: tuple[str, ...]) -> dict[str, Any]:
        keys = [k for k in _keys(objects) if is_wanted("/".join((*path, k)), fields)]
        if len(keys) > _MOST_KEYS:
            raise _too_many_keys(name)
        return {
            without_surrogates(key): column(
                [own.get(key) if own else None for own in objects], places, (*path, key)
            )
            for key in keys
        }

    faults = {}
    for row in [row for row, value in enumerate(values) if type(value) is not dict]:
        value, values[row] = values[row], None
        cause = getattr(value, "cause", None) or f"is not an object, but {reprlib.repr(value)}"
        faults[row] = f"{where(places[row])[0].upper()}{where(places[row])[1:]} {cause}."
    try:
        table = pa.table(members(values, places, ()))
    except RecursionError:
        raise DataError(f"{name} has lists that are nested too deeply. Leave them out.") from None
    return JsonRows(table, unit, places, faults, _keys(values[:_HEAD_LINES]))


def _stay_whole(items: list[Any], field: str, fields: Sequence[str] | None) -> bool:
    """Whether these items of lists are messages or tools, of which `fields` names no member."""
    if any(own.startswith(f"{field}/") for own in fields or ()):
        return False
    objects = (own for own in items if type(own) is dict)
    messages = (own for own in objects if "content" in own or "tool_calls" in own)
    return any(objects) if field == TOOLS else any("role" in own for own in messages)


def _plain(values: list[Any], field: str, name: str) -> Any:
    try:
        return pa.array(values)
    except UnicodeError:
        return pa.array([text and without_surrogates(text) for text in values])
    except (OverflowError, pa.ArrowInvalid):
        if float in set(map(type, values)):  # beside integers that have no exact float
            return pa.array([None if value is None else float(value) for value in values])
        raise DataError(
            f"Column {field!r} of {name} has an integer that does not fit int64. Save it as text, "
            "or leave it out of fields."
        ) from None


def _keys(objects: list[Any]) -> dict[str, None]:
    return dict.fromkeys(itertools.chain.from_iterable(filter(None, objects)))


def _too_many_keys(name: str) -> DataError:
    return DataError(
        f"{name} has over {_MOST_KEYS:,} different keys, which is the limit, since each becomes a "
        "column. Choose some with fields."
    )
