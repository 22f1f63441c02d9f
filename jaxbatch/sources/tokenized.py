"""A source of another's text or chats as token ids, which one pass makes and the cache keeps."""

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxbatch.columns.blocks import BlockColumn, Blocks
from jaxbatch.columns.column import Column, ListColumn
from jaxbatch.errors import DataError, SourceError
from jaxbatch.offsets import Offsets
from jaxbatch.sources.core import passes
from jaxbatch.sources.core.base import BaseSource, check_rows, fetch_rows, original_of
from jaxbatch.sources.core.description import Description, with_time_axes
from jaxbatch.sources.core.fingerprints import digest, fingerprint_of
from jaxbatch.sources.core.protocol import Fields, Request
from jaxbatch.sources.custom import SourceLike, as_source
from jaxbatch.sources.tokenizing import Tokenizing, sources_in
from jaxbatch.storage.cache import Cache, CacheDir, Key
from jaxbatch.storage.sharing import Piece, shared_map


def tokenize(
    source: SourceLike,
    tokenizer: Any,
    *,
    field: str | Sequence[str] | None = None,
    eos: str | bool | None = None,
    chat_template: Any = None,
    cache_bytes: int | None = None,
    cache_dir: CacheDir = None,
) -> "Tokenized":
    """Returns a source with `input_ids` in place of the text, and the source's other fields.

    It tokenizes all rows now, on all cores, and keeps the ids in the cache's folder. So a killed
    run goes on, processes that share the folder share the work, and a later run starts at once.

    Args:
        source: Any source.
        tokenizer: A name on the Hugging Face Hub, a `tokenizer.json` or its folder, or a tokenizer
            of `tokenizers` or `transformers`.
        field: It holds text or messages, which may be in ShareGPT's form. By default `text`,
            `messages`, `conversations`, `completion`, both `chosen` and `rejected`, or else the
            `data` of `Files` or a lone field. A completion or an answer follows the field
            `prompt`, if there is one. They and messages add a `loss_mask`. With a list, each field
            keeps its name, and its mask is `NAME_loss_mask`.
        eos: The token after a plain text, by default the tokenizer's `eos_token`. `False`
            adds none.
        chat_template: Jinja or its file, by default the tokenizer's own. If it is given, a prompt
            and an answer in plain text become a chat too.
        cache_bytes, cache_dir: The memory and the folder that keep the ids. By default, the folder
            is the source's own.

    Notes:
        - A text or a message that spells a special token stays text, but for `<think>` and
          `</think>` in a reply. Half of a surrogate pair becomes U+FFFD, and in a message so do
          U+FDD0 to U+FDD2, U+FFFE and U+FFFF. Otherwise a chat's ids are those of transformers'
          `apply_chat_template`. The tokenizer's padding, truncation and dropout are turned off.
        - A tokenizer that names no `eos_token` gives its end-of-text token. That is always
          `prepare`'s default, so to mix the two, give both one `eos`.
        - A row that cannot be read, a chat that the template refuses and one with no token to learn
          are bad rows, which the result's `faults` lists. Its `vocab_size` is the largest id plus
          1.
        - A template's `generation` tags mark the replies. Without them, a reply runs from the end
          of its header to the first special token after its body, or else to the end of that line.
          It is learned as the whole chat renders it, so a thought that the template drops is not.
        - A chat's field `system`, and a reply whose `weight` is 0, are refused, since neither
          would be obeyed. So is a folder of `Files` that mixes splits: list the files to read.
        - An answer may repeat its prompt, and the messages that `chosen` and `rejected` begin with
          alike are not learned.
        - A field `tools` goes to the template, or to the one named `tool_use`. It and `messages`
          may be JSON text. Parquet and Arrow store one order of keys for all rows, and a null there
          counts as a missing key.
        - Templates run in Jinja's sandbox, where `strftime_now` gives 26 July 2024, and on one core
          at a time. For many chats, start several processes.
        - Ids are kept under the tokenizer, its release, the template, the options and the text. The
          files' versions stand for the text of a `Table` of Parquet, Arrow or JSON. Any other
          source is read and hashed at each start. Ids that the cache has lost are made again when
          read.
    """
    inner = as_source(_with_chats(source))
    if inner.description.shares is not None:
        raise ValueError("A mixture cannot be tokenized. Tokenize each source, and mix those.")
    cache = Cache(cache_bytes, _folder_of(inner) if cache_dir is None else cache_dir)
    return Tokenized(Tokenizing(inner, tokenizer, field, eos, chat_template), cache)


class Tokenized(BaseSource):
    """Token ids with known lengths. `tokenize` makes these.

    Attributes:
        fields: The name of each field.
        vocab_size: The largest id, plus 1.
    """

    def __init__(self, work: Tokenizing, cache: Cache) -> None:
        self._inner, self._work, self._cache = work.source, work, cache
        self.vocab_size, self._pieces = work.vocab_size, passes.pieces_of(work.source)
        # A piece is named by all that its tokens depend on: its files' versions, or its text.
        edges = self._pieces.edges.tolist()
        self._texts = (
            [work.version] * (len(edges) - 1)
            if work.version
            else passes.each_piece(self._inner, work.hash_of, "Reading")
        )
        self._keys = [
            digest([work.key, *own]) for own in zip(self._texts, edges, edges[1:], strict=False)
        ]
        indexes = shared_map(
            self._index,
            [("token index", key) for key in self._keys],
            cache,
            threads=passes.threads_for(self._inner),
            title="Tokenizing",
            sizes=self._pieces.counts.tolist(),
        )
        self._checksums = [index["checksum"] for index in indexes]
        self._faults = dict(pair for own in indexes for pair in json.loads(own["faults"].tobytes()))
        if len(self._faults) == len(self._inner):
            raise DataError(f"None of the {len(self._inner):,} rows can be used. {self._faults[0]}")
        columns = {}
        for output in work.outputs:
            lengths = np.concatenate([index[f"lengths {output.name}"] for index in indexes])
            starts = Offsets(lengths).edges
            for name in filter(work.dtypes.__contains__, (output.name, output.mask)):
                columns[name] = self._column(name, lengths, starts)
        self.fields = (*columns, *work.others)
        super().__init__(columns)

    @property
    def source(self) -> Any:
        """The source of the text."""
        return original_of(self._inner)

    def fetch(self, request: Request) -> Fields:
        check_rows(self._faults, request.rows)
        if not (others := frozenset(filter(request.wants, self._work.others))):
            return super().fetch(request)
        found = fetch_rows(self._inner, request._replace(fields=others))
        return super().fetch(request) | {name: own for name, own in found.items() if name in others}

    def describe(self) -> Description:
        """Keeps what the source says of its other fields."""
        inner, others = self._inner.description, self._work.others
        axes = {name: axis for name, axis in inner.time_axes.items() if name in others}
        lengths = {name: (inner.lengths or {})[name] for name in axes}
        lengths |= {name: column.lengths for name, column in self._columns.items()}  # type: ignore[misc]
        description = dataclasses.replace(
            inner,
            kind="Tokenized",
            runs=lambda key: None if key in self._columns else inner.runs(key),
            fingerprint=lambda: digest([fingerprint_of(inner), *lengths.values()]),
            tokenizers={self._work.name: self._work.hashes},
            faults=dict(sorted({**inner.faults, **self._faults}.items())),
            block_rows=self._pieces.counts,
            loads=None,  # which would fetch the text
            bottleneck=inner.bottleneck if others else "memory",
            serial=False,
        )
        axes |= dict.fromkeys(self._columns, 0)
        fill = {name: value for name, value in inner.fill.items() if name in others}
        return with_time_axes(description, axes, lengths, None, fill)

    def _index(self, piece: int) -> Piece:
        """Tokenizes a piece and keeps its blocks, if it has the text that its key names."""
        blocks, index = self._work.tokens(np.arange(*self._pieces.edges[piece : piece + 2]))
        if index.pop("text").tobytes().decode() != self._texts[piece]:
            raise self._changed(piece, index, "first read")
        for name, block in blocks.items():
            self._cache.put_aside(self._block_key(name, piece), block)
        return index

    def _block_key(self, name: str, piece: int) -> Key:
        return "tokens", self._keys[piece], name

    def _block(self, name: str, piece: int) -> np.ndarray:
        """Makes a block again that the cache has lost."""
        blocks, index = self._work.tokens(np.arange(*self._pieces.edges[piece : piece + 2]))
        if index["checksum"] != self._checksums[piece]:
            raise self._changed(piece, index, "tokenized")
        return blocks[name]

    def _changed(self, piece: int, index: Piece, since: str) -> SourceError:
        faults = [f" {reason}" for _, reason in json.loads(index["faults"].tobytes())]
        return SourceError(
            f"The text from row {self._pieces.edges[piece]:,} on has changed since it was {since}, "
            f"or a read failed only once. Restore it, or call tokenize again.{''.join(faults[:1])}"
        )

    def _column(self, name: str, lengths: np.ndarray, starts: np.ndarray) -> Column:
        key, load = functools.partial(self._block_key, name), functools.partial(self._block, name)
        sizes, blocks = np.diff(starts[self._pieces.edges]), _NamedBlocks(self._cache, key, load)
        values = BlockColumn((int(starts[-1]),), self._work.dtypes[name], sizes, blocks)
        return ListColumn(values, lengths, starts)


class _NamedBlocks(Blocks):
    """Blocks with keys of their own, so that a piece that is unchanged is found again."""

    def __init__(
        self, cache: Cache, key: Callable[[int], Key], load_block: Callable[[int], np.ndarray]
    ) -> None:
        super().__init__(cache, (), ("tokens",), load_block)
        self._key = key

    def key(self, block: int) -> Key:
        return self._key(block)


def _folder_of(source: Any) -> CacheDir:
    """Returns the `cache_dir` of the first source that this one is made of."""
    caches = (getattr(own, "_cache", None) for own in sources_in(source))
    return next((own.folder_root or False for own in caches if isinstance(own, Cache)), None)


def _with_chats(source: SourceLike) -> SourceLike:
    """Keeps a dict's lists of messages as objects, since they are no array."""

    def kept(rows: Any) -> Any:
        lists = (row for row in rows if isinstance(row, list)) if isinstance(rows, list) else ()
        has_objects = any(row and isinstance(row[0], Mapping) for row in lists)
        return np.fromiter(rows, object, len(rows)) if has_objects else rows

    return (
        {name: kept(rows) for name, rows in source.items()} if isinstance(source, dict) else source
    )
