"""Reads a record as a table, in the web or the Wikipedia form, or as text."""

import contextlib
import json
import reprlib
from typing import Any, NamedTuple

from jaxbatch import arguments
from jaxbatch.corpus.text_formats import MAX_CHARACTERS, Record
from jaxbatch.errors import DataError
from jaxbatch.storage.text import ENCODING_ADVICE

# Numbers stay as they were written, and NaN is how pandas writes a missing cell.
_DECODER = json.JSONDecoder(
    parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False
)


class RecordColumn(NamedTuple):
    """A column of a table, without its empty cells."""

    name: str
    type: str
    values: list[str]


class RecordTable(NamedTuple):
    """A table, and the sentences on either side of it."""

    uuid: str
    columns: list[RecordColumn]
    before: list[str]
    after: list[str]


def parse(record: Record, column: str = "text") -> RecordTable | str:
    """Returns a record's table or text.

    A `DataError` gives only the cause, and the caller adds the file and the line.
    """
    if not record.is_json:
        return _checked(record)
    entry = _decoded(_checked(record))
    if isinstance(entry, dict):
        if column in entry and not _is_table(entry):
            return _text(column, entry[column])
        if "table" in entry or "header" in entry:
            return _table(entry)
    raise DataError(
        f"it is not an object with 'table', 'header' or {column!r}: {reprlib.repr(entry)}. "
        "Put one on each line."
    )


def parse_text(record: Record, column: str) -> str:
    """Like `parse`, for a record that must be text, which keeps its spaces."""
    if not record.is_json:
        return _checked(record)
    entry = _decoded(_checked(record))
    if not isinstance(entry, dict):
        raise DataError(
            f"it is not an object with {column!r}: {reprlib.repr(entry)}. Put one on each line."
        )
    if column not in entry:
        raise DataError(f"it has no {column!r}. Set column to one of {arguments.listed(entry)}.")
    return entry[column] if isinstance(entry[column], str) else _text(column, entry[column])


def content_of(record: Record, column: str) -> str:
    """Returns what the dev split hashes: a record's text in any format, or else its line."""
    with contextlib.suppress(DataError):
        entry = _decoded(record.text) if record.is_json and record.text else None
        if isinstance(entry, dict) and isinstance(entry.get(column), str) and not _is_table(entry):
            return entry[column]
    return record.text or ""


def _is_table(entry: dict[str, Any]) -> bool:
    """Whether an entry with a text is a table: its "header" or "table" may be only a name."""
    return isinstance(entry.get("table"), dict) or isinstance(entry.get("header"), list)


def _checked(record: Record) -> str:
    text = record.text
    if text is None:
        raise DataError(record.fault or f"it has over {MAX_CHARACTERS:,} characters. Split it.")
    if not _is_unicode(text):
        raise DataError(
            f"it has bytes that are not text in the file's encoding. {ENCODING_ADVICE}."
        )
    if "\0" in text:
        raise DataError("it holds a zero byte, as binary or damaged files do. Remove it.")
    return text


def _decoded(text: str) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise DataError(
            f"it is not JSON ({error.msg}: column {error.colno:,}). Put one object on each line."
        ) from None
    except RecursionError:
        raise DataError("its JSON is nested too deeply.") from None


def _table(entry: dict[str, Any]) -> RecordTable:
    uuid, body = _text("uuid", entry.get("uuid")), entry.get("table", entry)
    if not isinstance(body, dict):
        raise DataError(f"table must be an object, but it is {reprlib.repr(body)}.")
    header = [_heading(heading) for heading in _list("header", body.get("header"))]
    if not header:
        raise DataError("the table's header has no columns.")
    rows = [
        [cell.strip() if type(cell) is str else _cell(cell) for cell in _list("a row", row)]
        for row in _list("data", body.get("data"))
    ]
    if body is entry and rows and ("wiki" in uuid or rows[0] == [name for name, _, _ in header]):
        del rows[0]  # the Wikipedia form repeats its header
    columns = [RecordColumn(name, kind, []) for name, kind, _ in header]
    for row in rows:
        if any(row[len(header) :]):
            raise DataError(f"a row has {len(row):,} cells, but the header has {len(header):,}.")
        for column, cell in zip(columns, row, strict=False):
            if cell:
                column.values.append(cell)
    for column, (_, _, sample) in zip(columns, header, strict=True):
        if sample and not column.values:
            column.values.append(sample)
    before, caption, after = (
        _sentences(key, entry.get(key)) for key in ("context_before", "caption", "context_after")
    )
    return RecordTable(uuid, columns, before + caption, after)


def _heading(heading: Any) -> tuple[str, str, str]:
    """Returns a column's name, type and sample value."""
    if not isinstance(heading, dict):
        return _cell(heading), "text", ""
    if "name" not in heading:
        raise DataError(f"a header entry has no 'name': {reprlib.repr(heading)}.")
    kind = _text("type", heading.get("type")).lower() or "text"
    if kind not in ("text", "real"):
        raise DataError(f"a column's type must be 'text' or 'real', but it is {kind[:40]!r}.")
    sample = heading.get("sample_value")
    value = sample.get("value") if isinstance(sample, dict) else sample
    return _text("name", heading["name"]), kind, _text("sample_value", value)


def _cell(cell: Any) -> str:
    tagged = isinstance(cell, list) and len(cell) == 2
    return _text("a cell", cell[1] if tagged else cell)


def _sentences(name: str, value: Any) -> list[str]:
    """Flattens a sentence, a list of them, or a list of paragraphs."""
    paragraphs = value if isinstance(value, list) else [value]
    parts = (part for p in paragraphs for part in (p if isinstance(p, list) else [p]))
    return [sentence for part in parts if (sentence := _text(f"a sentence of {name}", part))]


def _text(name: str, value: Any) -> str:
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, list | dict):
        raise DataError(f"{name} must be text, a number or null, but it is {reprlib.repr(value)}.")
    return "" if value is None else json.dumps(value)


def _list(name: str, value: Any) -> list[Any]:
    if isinstance(value, list) or value is None:
        return value or []
    raise DataError(f"{name} must be a list, but it is {reprlib.repr(value)}.")


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
