"""Gives token files, plain text and chats the same fields, so that they can be joined."""

import dataclasses

import numpy as np

from jaxbatch.columns.ragged import Packed
from jaxbatch.sources.core.base import BaseSource, DerivedSource, fetch_rows, original_of
from jaxbatch.sources.core.description import Description, with_time_axes
from jaxbatch.sources.core.probing import probe, runs_of
from jaxbatch.sources.core.protocol import Fields, Request

IDS, LOSS_MASK = "input_ids", "loss_mask"
_FLAT, _COUNT = "tokens", "token_count"


def with_token_fields_alike(parts: list[BaseSource]) -> list[BaseSource]:
    """Returns the sources, of which some are adapted if any has `input_ids`."""
    if any(IDS in part.description.time_axes for part in parts):
        parts = [_AsSequences(p) if _FLAT in p.description.counted_by else p for p in parts]
    if any(LOSS_MASK in part.description.time_axes for part in parts):
        parts = [_AllLearned(p) if [*p.description.time_axes] == [IDS] else p for p in parts]
    return parts


class _Adapted(DerivedSource):
    def __init__(self, inner: BaseSource) -> None:
        self._inner, self._original = inner, original_of(inner)


class _AsSequences(_Adapted):
    """A `TokenFile`'s rows as `input_ids`, without the token that each shares with the next."""

    def __init__(self, inner: BaseSource) -> None:
        super().__init__(inner)
        self._width = int(probe(inner).shapes[_FLAT][0] or 0)

    def fetch(self, request: Request) -> Fields:
        wanted = request.fields and request.fields | {_FLAT, _COUNT}
        fields = dict(fetch_rows(self._inner, request._replace(fields=wanted)))
        tokens, counts = fields.pop(_FLAT), fields.pop(_COUNT).astype(np.int64)
        starts, lengths = np.arange(len(tokens)) * self._width, np.minimum(counts, self._width - 1)
        return {IDS: Packed.within(tokens.reshape(-1), starts, lengths, (None,))} | fields

    def describe(self) -> Description:
        inner, (values, counts) = self._inner.description, runs_of(self._inner, _COUNT)
        lengths = np.minimum(values, self._width - 1).astype(np.int32).repeat(counts)
        plain = dataclasses.replace(inner, counted_by={})
        return with_time_axes(plain, {IDS: 0}, lengths, None, None)


class _AllLearned(_Adapted):
    """Adds a `loss_mask` that is true throughout."""

    def fetch(self, request: Request) -> Fields:
        fields = fetch_rows(
            self._inner, request._replace(fields=request.fields and request.fields | {IDS})
        )
        lengths = fields[IDS].lengths
        return fields | {LOSS_MASK: Packed.end_to_end(np.ones(lengths.sum(), bool), lengths)}

    def describe(self) -> Description:
        inner = self._inner.description
        lengths, width = inner.lengths and inner.lengths[IDS], inner.width
        width = width[IDS] if isinstance(width, dict) else width
        return with_time_axes(inner, {IDS: 0, LOSS_MASK: 0}, lengths, width, inner.fill)
