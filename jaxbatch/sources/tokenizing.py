"""Reads some of a source's rows, and turns their text or messages into token ids."""

import functools
import hashlib
import json
import operator
import os
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxbatch.errors import DataError
from jaxbatch.formats.text import examples
from jaxbatch.formats.text.chat_template import load_chat_template, named_tokens
from jaxbatch.formats.text.nesting import values_of
from jaxbatch.formats.text.tokenizer import Tokenizer, load_tokenizer
from jaxbatch.sources.core import passes
from jaxbatch.sources.core.base import BaseSource, fetch_rows
from jaxbatch.sources.core.fingerprints import digest
from jaxbatch.sources.core.probing import first_results, probe_rows
from jaxbatch.sources.core.protocol import Fields, Request, Rows
from jaxbatch.sources.derived.row_map import RowMap
from jaxbatch.sources.files import Files, check_documents_of_one_split
from jaxbatch.sources.table import Table, steps_by_field
from jaxbatch.storage.sharing import Piece

_CALL_CHARACTERS, _ROW_CHARACTERS = 2**21, 2**11  # a row counts for the second, besides its text


class Tokenizing:
    """The work of `tokenize`, whose arguments it takes, for any piece of the source.

    Attributes:
        others: The source's fields that are passed on.
        dtypes: The type of each field that it makes.
        key: All that the tokens depend on, besides the text.
        version: Stands for the text, if the source can tell without reading it.
    """

    def __init__(self, source: BaseSource, given: Any, field: Any, eos: Any, template: Any) -> None:
        self.source, known = source, passes.field_names(source)
        dropped = _dropped_by_joins(source)
        self.outputs = outputs = examples.outputs_for(field, [*known, *dropped])
        inputs = [own.field for own in outputs] + [examples.PROMPT] * any(
            o.has_prompt for o in outputs
        )
        if lost := [n for n in dropped if n.partition("/")[0] in (*inputs, examples.TOOLS)]:
            raise ValueError(
                f"Only some of the joined sources have the field {lost[0]!r}, so their join lacks "
                "it. Tokenize each source, and join those."
            )
        self._read = passes.check_fields(source, inputs)
        for own_files in (own for own in sources_in(source) if isinstance(own, Files)):
            check_documents_of_one_split(own_files)
        tables = [own for own in sources_in(source) if isinstance(own, Table)]
        self._steps = {name: way for own in tables for name, way in steps_by_field(own).items()}
        is_chat = {name: self._holds_messages(name) for name in inputs}
        tokenizer = load_tokenizer(given)
        self.name = str(given) if isinstance(given, str | os.PathLike) else "tokenize's tokenizer"
        self.hashes, self.vocab_size = tokenizer.hashes, tokenizer.vocab_size
        self._encoders, self.dtypes = [], dict[str, np.dtype]()
        for output in outputs:
            is_pair = output.has_prompt and (template is not None or is_chat[examples.PROMPT])
            if is_chat[output.field] or is_pair:
                ending, own = [], load_chat_template(given, tokenizer, template)
            else:
                ending, own = _ending(given, tokenizer, eos), None
            self._encoders.append(examples.ExampleEncoder(tokenizer, ending, own))
            self.dtypes[output.name] = tokenizer.dtype
            if own or output.has_prompt:
                self.dtypes[output.mask] = np.dtype(bool)
        chats = [encoder.template is not None for encoder in self._encoders]
        if template is not None and not any(chats):
            raise ValueError(f"chat_template is for messages, but {inputs[0]!r} holds plain text.")
        if eos is not None and all(chats):
            raise ValueError("eos is for plain text. A chat ends as its template says.")
        if any(chats) and examples.SYSTEM in known:
            raise ValueError(
                "The field 'system' would not be part of the chats. Put it into the messages with "
                "jb.map_rows, or leave it out of the source, as with fields=[...]."
            )
        self._has_tools = any(chats) and any(n.partition("/")[0] == examples.TOOLS for n in known)
        self._read += passes.check_fields(source, [examples.TOOLS] * self._has_tools)
        self.others = [name for name in known if name not in self._read]
        _check_others(source, self.others, self.dtypes)
        self.key = digest([outputs, sorted(self._read), *(own.key for own in self._encoders)])
        self.version = passes.version_of(source)

    def hash_of(self, rows: Rows) -> str:
        """Returns a hash of these rows' text."""
        return self._hash(passes.sound_rows(self.source, rows, self._read, {}))

    def tokens(self, rows: Rows) -> tuple[dict[str, np.ndarray], Piece]:
        """Returns each field's values end to end, and the index. A bad row has no tokens."""
        faults: dict[int, str] = {}
        parts: dict[str, list[np.ndarray]] = {n: [np.zeros(0, d)] for n, d in self.dtypes.items()}
        index = {f"lengths {own.name}": np.zeros(len(rows), np.int32) for own in self.outputs}
        runs = [*passes.sound_rows(self.source, rows, self._read, faults)]
        for sound, columns in runs:
            encode = functools.partial(self._encode, columns, sound[0])
            for call in _calls(sound, columns):
                for good, found in passes.halved(encode, call, faults, self.source):
                    for output, (ids, lengths, mask) in zip(self.outputs, found, strict=True):
                        index[f"lengths {output.name}"][good - rows[0]] = lengths
                        parts[output.name].append(ids)
                        if mask is not None:
                            parts[output.mask].append(mask)
        blocks, checksum = {name: np.concatenate(own) for name, own in parts.items()}, 0
        for array in (*blocks.values(), *index.values()):
            checksum = zlib.crc32(array.view(np.uint8).data, checksum)
        reasons = np.frombuffer(json.dumps([*faults.items()]).encode(), np.uint8)
        text = np.frombuffer((self.version or self._hash(runs)).encode(), np.uint8)
        return blocks, index | {"checksum": np.array(checksum), "faults": reasons, "text": text}

    def _hash(self, runs: Iterable[tuple[Rows, Fields]]) -> str:
        hasher = hashlib.sha256()
        for own, columns in runs:
            values = [own.tolist(), *(list(columns[name]) for name in self._read)]
            hasher.update(json.dumps(values, default=_plain).encode())
        return hasher.hexdigest()

    def _encode(self, columns: Fields, first: int, rows: Rows) -> list[examples.Encoded]:
        """Returns each output, given the `columns` of the rows from `first` on."""
        some = {name: own[rows[0] - first : rows[-1] + 1 - first] for name, own in columns.items()}
        values = functools.cache(lambda field: values_of(field, some, self._steps))
        found, fields = [], [output.field for output in self.outputs]
        for output, encoder in zip(self.outputs, self._encoders, strict=True):
            try:
                prompts = values(examples.PROMPT) if output.has_prompt else None
                tools = values(examples.TOOLS) if self._has_tools else None
                rivals = (
                    values(rival)
                    if (rival := examples.RIVALS.get(output.field)) in fields
                    else None
                )
                found.append(encoder.encode(values(output.field), prompts, tools, rivals))
            except DataError as error:
                row = _name_of(self.source, int(rows[0]))
                raise DataError(f"{output.field!r} in {row} cannot be used: {error}") from error
        return found

    def _holds_messages(self, field: str) -> bool:
        """Goes by the first row that can be read. One of the other kind is a bad row."""
        if field in examples.CHATS or passes.check_fields(self.source, [field]) != [field]:
            return True

        def read(row: int) -> bool:
            request = Request.of(np.array([row]), [field])._replace(once=True)
            if (
                value := values_of(field, fetch_rows(self.source, request), self._steps)[0]
            ) is None:
                raise DataError(f"{field!r} has no value in {_name_of(self.source, row)}.")
            return not isinstance(value, str | bytes)

        return first_results(read, probe_rows(self.source), 1)[0]


def sources_in(source: Any) -> Iterator[Any]:
    """Yields a source, and then those that it is made of."""
    yield source
    for inner in source._parts if isinstance(source, RowMap) else [getattr(source, "_inner", None)]:
        yield from sources_in(inner) if inner is not None else ()


def _dropped_by_joins(source: BaseSource) -> list[str]:
    """Returns the host fields that `concat` left out, since not all of its sources have them."""
    if not isinstance(source, RowMap):
        return []
    own, parts = passes.field_names(source), source._parts
    inner = (n for part in parts for n in (*passes.field_names(part), *_dropped_by_joins(part)))
    return [name for name in inner if name not in own]


def _calls(rows: Rows, columns: Fields) -> list[Rows]:
    """Cuts rows into calls of the tokenizer, which takes many times their text in memory."""
    texts = [own for own in columns.values() if isinstance(own[0], str | bytes)]
    sizes = sum(np.fromiter(map(operator.length_hint, own), np.int64) for own in texts)
    calls = np.cumsum(sizes + np.full(len(rows), _ROW_CHARACTERS)) // _CALL_CHARACTERS
    return np.split(rows, np.flatnonzero(np.diff(calls)) + 1)


def _ending(given: Any, tokenizer: Tokenizer, eos: Any) -> list[int]:
    if not isinstance(eos, str | bool | None):
        raise TypeError(f'eos must be a token, such as "</s>", or False, but it is {eos!r:.80}.')
    if eos is False:
        return []
    return [
        tokenizer.end_of_text(eos if isinstance(eos, str) else named_tokens(given).get("eos_token"))
    ]


def _check_others(source: BaseSource, others: list[str], made: Collection[str]) -> None:
    description = source.description
    for name in others:
        if name in made or (name in description.time_axes and description.lengths is None):
            cause = "tokenize makes one of that name" if name in made else "it has only a width"
            raise ValueError(
                f"The field {name!r} cannot be passed on, since {cause}. Leave it out of the "
                "source, as with fields=[...]."
            )


def _name_of(source: BaseSource, row: int) -> str:
    """Names a row by its file and line, if it is a table's."""
    if isinstance(source, RowMap):
        part, own = source.locate(row)
        return _name_of(source._parts[part], own)
    if isinstance(source, Table):
        return source._reader.row_name(row)
    return source.description.name_of(row).replace("Row", "row", 1)


def _plain(value: Any) -> Any:
    """Returns what JSON can hold, for a hash."""
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else repr(value)
