"""Builds masked-LM instances: `[CLS] context [SEP] name | type | value [SEP] ...`, or text."""

import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from jaxbatch.corpus.parsing import RecordColumn, RecordTable
from jaxbatch.corpus.recipe import Recipe
from jaxbatch.formats.text.tokenizer import Tokenizer

Item = TypeVar("Item")
Instance = dict[str, Any]  # the arguments of `ShardWriter.add`
Sentence = TypeVar("Sentence")
Token = TypeVar("Token")


class _Cell(NamedTuple):
    name: list[int]
    type: list[int]
    value: list[int]


class InstanceBuilder:
    """Makes the instances of one record at a time."""

    def __init__(self, tokenizer: Tokenizer, recipe: Recipe) -> None:
        self._tokenizer, self._recipe = tokenizer, recipe
        self._cls, self._sep = tokenizer.required("cls"), tokenizer.required("sep")
        self._mask = tokenizer.required("mask") if recipe.masks else -1
        self._bar, text, real = tokenizer.encode(["|", "text", "real"])
        self._types = {"text": text, "real": real}

    def build(self, item: RecordTable | str, choices: "RandomChoices") -> list[Instance]:
        """Returns an instance for each context of a table, or for each piece of a text."""
        recipe, encode = self._recipe, self._tokenizer.encode
        if isinstance(item, str):
            parts = _pieces(encode([item])[0], recipe.max_length - 2)
            return [self._instance(part, [], choices) for part in parts]
        assert recipe.max_context is not None
        found = choose_contexts(
            recipe.context, item.before, item.after, recipe.max_context, choices, encode
        )
        return self.with_contexts(item.columns, found, choices)

    def with_contexts(
        self, columns: Sequence[RecordColumn], found: Sequence[list[int]], choices: "RandomChoices"
    ) -> list[Instance]:
        """Makes an instance for each context, each with values of its own."""
        columns = columns[: self._recipe.max_length // 4]  # a cell has 4 tokens or more
        # All values are drawn before any mask, so they are the same with and without masks.
        values = [choices.one(c.values) if c.values else "" for _ in found for c in columns]
        texts = list(dict.fromkeys(text for text in [c.name for c in columns] + values if text))
        ids = dict(zip(texts, self._tokenizer.encode(texts), strict=True))
        ids[""] = []
        drawn, most = iter(values), self._recipe.max_cell
        return [
            self._instance(
                context,
                [_Cell(ids[c.name], self._types[c.type], ids[next(drawn)][:most]) for c in columns],
                choices,
            )
            for context in found
        ]

    def _instance(
        self, context: list[int], cells: list[_Cell], choices: "RandomChoices"
    ) -> Instance:
        tokens, bar = [self._cls, *context, self._sep], self._bar
        headings: list[list[int]] = []  # the places of each column's name and type
        for name, kind, value in cells:
            start, room = len(tokens), self._recipe.max_length - len(tokens) - 1
            if not headings:  # the first cell is cut to fit, so that no table is left without one
                name = name[: max(room - 2 * len(bar) - len(kind) - len(value), 1)]
            cell = [*name, *bar, *kind, *bar, *value]
            if headings and len(cell) > room:
                break
            tokens += cell[:room]
            kind_start = start + len(name) + len(bar)
            kind_stop = min(kind_start + len(kind), len(tokens))
            headings.append([*range(start, start + len(name)), *range(kind_start, kind_stop)])
            tokens.append(self._sep)
        positions = self._targets(len(context), headings, choices) if self._recipe.masks else []
        labels = [tokens[place] for place in positions]
        for place in positions:
            chance = choices.random()
            if chance < 0.8:
                tokens[place] = self._mask
            elif chance < 0.9:
                tokens[place] = choices.one(self._tokenizer.ordinary)
        return {
            "token_ids": tokens,
            "segment_a_length": len(context) + 2,
            "masked_lm_positions": positions,
            "masked_lm_label_ids": labels,
        }

    def _targets(
        self, context_length: int, headings: list[list[int]], choices: "RandomChoices"
    ) -> list[int]:
        """Chooses the positions to mask. Columns come first, but leave the context one target."""
        recipe, cap = self._recipe, self._recipe.max_predictions
        # Rounded first, or 0.2 x 15 would be a little over 3.
        count = max(1, math.ceil(round(recipe.column_mask_rate * len(headings), 9)))
        places = [place for heading in choices.some(headings, count) for place in heading]
        del places[max(cap - (context_length > 0), 1) :]
        count = min(max(1, round(recipe.mask_rate * context_length)), cap - len(places))
        return sorted(places + choices.some(range(1, context_length + 1), count))


def choose_contexts(
    strategy: str,
    before: Sequence[Sentence],
    after: Sequence[Sentence],
    most: int,
    choices: "RandomChoices",
    encode: Callable[[Sequence[Sentence]], Sequence[list[Token]]],
) -> list[list[Token]]:
    """Returns one or more contexts of at most `most` tokens. Only the side in use is encoded."""
    if strategy == "windows":
        return _windows(encode([*before, *after]), most)
    join = itertools.chain.from_iterable
    if before and (not after or choices.random() < 0.5):
        return [list(join(encode(before)))[-most:]]
    return [list(join(encode(after)))[:most]]


def _pieces(tokens: list[Token], most: int) -> Iterator[list[Token]]:
    return (tokens[start : start + most] for start in range(0, len(tokens), most))


def _windows(sentences: Sequence[list[Token]], most: int) -> list[list[Token]]:
    """Fills contexts with whole sentences in turn, and cuts only a sentence that fits in none."""
    found: list[list[Token]] = [[]]
    for sentence in sentences:
        for part in _pieces(sentence, most):
            if len(found[-1]) + len(part) > most:
                found.append([])
            found[-1] += part
    return found


class RandomChoices:
    """Random choices that depend only on `key`, so that no worker or rank can change them.

    They are all made from `random()`, whose values Python promises to keep from release to
    release. It makes no such promise for `choice` or `sample`, nor does NumPy for its generators.
    """

    def __init__(self, *key: object) -> None:
        self.random = random.Random("/".join(map(str, key))).random

    def one(self, items: Sequence[Item]) -> Item:
        """Returns one of the items."""
        return items[int(self.random() * len(items))]

    def some(self, items: Iterable[Item], count: int) -> list[Item]:
        """Returns `count` different items, or all if there are fewer, in a random order."""
        pool, draw = list(items), self.random
        for place in range(min(count, len(pool))):
            other = place + int(draw() * (len(pool) - place))
            pool[place], pool[other] = pool[other], pool[place]
        return pool[:count]


def with_token_text(instance: Instance, tokenizer: Tokenizer) -> Instance:
    """Returns an instance with its tokens and labels also as text, for a sample file."""
    tokens = [tokenizer.tokens[number] for number in instance["token_ids"]]
    labels = [tokenizer.tokens[number] for number in instance["masked_lm_label_ids"]]
    return {"tokens": tokens, "masked_lm_labels": labels, **instance}
