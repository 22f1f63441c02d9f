"""Makes a table of a file of JSON lines, or of one JSON array, in one pass.

JSON has no index, and a compressed file no way in but its start. So the pass keeps the wanted
columns in the cache, as a block in Arrow's format for each group of rows.
"""

import contextlib
import functools
import itertools
import json
import re
import threading
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np
import pyarrow as pa

from jaxbatch.errors import DataError
from jaxbatch.formats.tables import json_values
from jaxbatch.formats.tables.arrow_columns import Leaf
from jaxbatch.formats.tables.json_values import JsonRows
from jaxbatch.formats.tables.parts import PIECE_ROWS, Part
from jaxbatch.limits import usable_cores
from jaxbatch.offsets import part_of
from jaxbatch.storage.cache import Cache, Key
from jaxbatch.storage.sharing import Piece, shared_map
from jaxbatch.storage.stored_file import StoredFile
from jaxbatch.storage.text import open_text
from jaxbatch.threads import check_cancelled, holding, thread_map

SUFFIXES = tuple(
    kind + packed for kind in (".jsonl", ".ndjson", ".json") for packed in ("", ".gz", ".zst")
)
# This decides the groups, and with them a `BlockShuffle`'s order, so it may never change.
_CHUNK_BYTES = 2**22
_MOST_ROW_BYTES, _MOST_BROKEN, _MOST_THREADS = 2**28, 10_000, 8
_ONE_DOCUMENT = re.compile(r"\.json(\.gz|\.zst)?$", re.IGNORECASE)
_SPACE = re.compile(r"\s*")
_AS_ROWS = 'Save an object for each row, in a list or one a line (orient="records" in pandas).'

_held = threading.local()  # Within `fetched`, its `tables` has the thread's group, once opened.


class JsonPart(Part):
    """A JSON file. It has no rows until `open_all` has indexed it.

    Args:
        fields: The columns to keep, or `None` for all.
    """

    def __init__(
        self, file: StoredFile, fields: Sequence[str] | None, encoding: str | None, cache: Cache
    ) -> None:
        self.file: StoredFile = file
        self.path, self.name = file.path, repr(file.path)
        self._fields, self._encoding = fields and sorted(fields), encoding
        self._cache, self._name = cache, ("json groups", self.key, ascii(self._fields))

    @property
    def key(self) -> str:
        return f"{self.file.key} {self._encoding}"

    def leaves(self) -> list[Leaf]:
        """JSON has no bytes, so those are the objects that stay whole. A chat may lack tools."""
        return [
            leaf._replace(
                kind="objects" if leaf.kind == "bytes" else leaf.kind,
                optional=leaf.optional or leaf.path == (json_values.TOOLS,),
            )
            for leaf in super().leaves()
        ]

    def arrays(self, group: int, leaf: Leaf) -> Iterator[Any]:
        table, name = self._table(group), leaf.path[0]
        kind = self.schema.field(name).type
        # A group knows only the keys and types of its own rows.
        at = table.schema.get_field_index(name)
        column = table.column(at) if at >= 0 else pa.nulls(self.groups[group])
        column = column.cast(kind, safe=False)  # which lets a large integer become a float
        return iter(getattr(column, "chunks", [column]))

    @contextlib.contextmanager
    def fetched(self, group: int, leaves: Sequence[Leaf]) -> Iterator[None]:
        """Reads a group's block only once, since it holds all the columns."""
        outer = getattr(_held, "tables", None)
        _held.tables = {} if outer is None else outer
        try:
            yield
        finally:
            _held.tables = outer

    def row_name(self, row: int) -> str:
        run = part_of(self._runs[0], np.array(row))
        return f"{self._unit} {row + int(self._runs[1, run]):,} of {self.name}"

    def chunks(self, threads: int = 1) -> Iterator[JsonRows]:
        """Yields the file's rows, a few MB at a time."""
        with open_text(self.file, self._encoding, "surrogateescape") as text:
            is_array = text.read(2**12).lstrip().startswith("[")
            text.seek(0)
            if is_array:
                for first, items in _items(text, self.name):
                    yield json_values.from_items(items, first, self.name, self._fields)
                return
            chunks, like = _lines(text, self.name), None
            parse = functools.partial(json_values.from_lines, name=self.name, fields=self._fields)
            while some := list(itertools.islice(chunks, threads)):
                like = like or parse(json_values.head_of(some[0]), None).table.schema
                parsed = thread_map(functools.partial(parse, like=like), some, threads)
                like = parsed[-1].table.schema
                yield from parsed

    def _key(self, group: int | str) -> Key:
        return (*self._name, group)

    def _table(self, group: int) -> Any:
        key, held = self._key(group), getattr(_held, "tables", None)
        tables = {} if held is None else held
        if key not in tables:
            if (block := self._cache.peek(key)) is None:
                block = self._parse_again(group)
            tables.clear()
            tables[key] = pa.ipc.open_stream(pa.py_buffer(block)).read_all()
        return tables[key]

    def _parse_again(self, group: int) -> np.ndarray:
        """Returns a block that the cache has lost, and keeps the file's others too."""
        with holding(self._cache.lock(self._name)):
            if (found := self._cache.peek(self._key(group))) is None:
                blocks = (block for rows in self.chunks() for _, block in _blocks_of(rows))
                for at, block in enumerate(blocks):
                    found = block if at == group else found
                    if not self._cache.has(self._key(at)) or at == group:
                        self._cache.put_aside(self._key(at), block)
                    if at >= group and not self._cache.has_folder:  # They would evict each other.
                        break
        return found

    def _scan(self, threads: int) -> Piece:
        """Keeps each group's block, and returns the index."""
        schema, unit, places, groups = pa.schema([]), "", [], list[int]()
        faults, keys = dict[int, str](), dict[str, None]()
        for rows in self.chunks(threads):
            check_cancelled()
            faults |= {sum(groups) + row: reason for row, reason in rows.faults.items()}
            if len(faults) > _MOST_BROKEN:
                break
            where = f"{rows.unit} {rows.places[0]:,} or a later one" if len(rows.places) else ""
            schema = json_values.united(schema, rows.table.schema, self.name, where)
            unit, keys = rows.unit, keys | rows.keys
            # Rows and lines go in step but for blank lines, so only the changes are kept.
            shifts = rows.places - np.arange(len(rows.places)) - sum(groups)
            changes = np.flatnonzero(np.diff(shifts, prepend=0))
            places.append(np.stack([changes + sum(groups), shifts[changes]]))
            for count, block in _blocks_of(rows):
                self._cache.put_aside(self._key(len(groups)), block)
                groups.append(count)
        self._check_has_rows(unit, sum(groups), faults)
        about = json.dumps([unit, [*faults.items()], [*keys]]).encode()
        return {
            "about": np.frombuffer(about, np.uint8),
            "schema": np.frombuffer(schema.serialize(), np.uint8),
            "groups": np.array(groups, np.int64),
            "runs": np.concatenate([np.zeros((2, 0), np.int64), *places], axis=1),
        }

    def _check_has_rows(self, unit: str, rows: int, faults: dict[int, str]) -> None:
        if unit == "line" and _ONE_DOCUMENT.search(self.file.path):
            if rows == 1 and not faults:
                raise DataError(
                    f"{self.name} holds one object. {_AS_ROWS} If it is one row, call the file "
                    ".jsonl. If it is no data, leave it out."
                )
            if 0 in faults and 2 * len(faults) > rows:  # as for an object over many lines
                rows = len(faults)
        if len(faults) > _MOST_BROKEN or len(faults) == rows > 0:
            raise DataError(
                f"{self.name} is not a JSON table. {next(iter(faults.values()))} {_AS_ROWS}"
            )

    def _take_index(self, index: Piece) -> None:
        self._unit, faults, self.columns = json.loads(index["about"].tobytes())
        self.faults, self._runs = dict(faults), index["runs"]
        self.schema = pa.ipc.read_schema(pa.py_buffer(index["schema"]))
        self.groups = index["groups"]


def open_all(parts: Sequence[JsonPart], cache: Cache) -> None:
    """Indexes the files, and gives each the columns of all: a key that a row lacks is a null."""
    cores = min(usable_cores(), _MOST_THREADS)
    indexes = shared_map(
        lambda at: parts[at]._scan(max(cores // len(parts), 1)),
        [part._key("index") for part in parts],
        cache,
        threads=_MOST_THREADS if parts[0].file.is_remote else cores,
        title="Reading JSON",
        sizes=[part.file.size for part in parts],
    )
    schema, columns = pa.schema([]), dict[str, None]()
    for part, index in zip(parts, indexes, strict=True):
        part._take_index(index)
        schema = json_values.united(schema, part.schema, part.name, "its rows")
        columns |= dict.fromkeys(part.columns)
    for part in parts:
        part.schema, part.columns = schema, [*columns]


def _blocks_of(rows: JsonRows) -> Iterator[tuple[int, np.ndarray]]:
    """Cuts rows into groups. Yields each one's count of rows, and its bytes."""
    for start in range(0, len(rows.places), PIECE_ROWS):
        table = rows.table.slice(start, PIECE_ROWS).combine_chunks()
        counter = pa.MockOutputStream()
        _write(table, counter)
        block = np.empty(counter.size(), np.uint8)
        _write(table, pa.FixedSizeBufferWriter(pa.py_buffer(block)))
        yield min(PIECE_ROWS, len(rows.places) - start), block


def _write(table: Any, sink: Any) -> None:
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)


def _lines(text: Any, name: str) -> Iterator[json_values.Lines]:
    """Yields whole lines in UTF-8, with the number of the first."""
    stream, first = text.buffer if text.encoding.startswith("utf-8") else text, 1
    while data := stream.read(_CHUNK_BYTES):
        rest = stream.readline(_MOST_ROW_BYTES)
        data += rest
        data = data if isinstance(data, bytes) else data.encode(errors="surrogatepass")
        ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))
        if len(rest) == _MOST_ROW_BYTES:
            raise _too_long(f"Line {first + len(ends):,} of {name}")
        yield json_values.Lines(data, ends, first)
        first += len(ends)


def _items(text: IO[str], name: str) -> Iterator[tuple[int, list[Any]]]:
    """Yields the items of one array, some at a time, with the number of the first."""
    rest, first, is_over = text.read(_CHUNK_BYTES).lstrip()[1:], 1, False
    if rest.strip() == "]":
        return
    while not is_over:
        items, at, error = [], 0, None
        while not is_over:
            try:
                item, end = json_values.DECODER.raw_decode(rest, _skip(rest, at))
                mark = rest[(end := _skip(rest, end)) : end + 1]
                if mark not in (",", "]"):
                    raise ValueError("Expecting ',' or ']'")
            except (ValueError, RecursionError) as failure:  # or the rest has not been read yet
                error = getattr(failure, "msg", failure)
                break
            items.append(item)
            at, is_over = end + 1, mark == "]"
        yield first, items
        first, rest = first + len(items), rest[at:]
        where = f"Item {first:,} of {name}"
        if len(rest) > _MOST_ROW_BYTES:
            raise _too_long(f"{where} is not JSON ({error}), or")
        more = text.read(max(_CHUNK_BYTES, len(rest)))
        if not (is_over or more):
            raise DataError(f"{where} is cut off or not JSON ({error}). Mend the file.")
        rest += more
    if rest.strip():
        raise DataError(f"{name} goes on after its array. {_AS_ROWS}")


def _skip(text: str, at: int) -> int:
    return _SPACE.match(text, at).end()  # type: ignore[union-attr]


def _too_long(what: str) -> DataError:
    return DataError(f"{what} has over {_MOST_ROW_BYTES:,} bytes, which is the limit. {_AS_ROWS}")
