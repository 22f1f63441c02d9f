"""Chooses the text that goes with a table."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from jaxbatch.corpus.choices import RandomChoices

Sentence = TypeVar("Sentence")
Token = TypeVar("Token")


def choose(
    strategy: str,
    before: Sequence[Sentence],
    after: Sequence[Sentence],
    most: int,
    choices: RandomChoices,
    encode: Callable[[Sequence[Sentence]], Sequence[list[Token]]],
) -> list[list[Token]]:
    """Returns one or more contexts of at most `most` tokens. Only the side in use is encoded."""
    if strategy == "windows":
        return _windows(encode([*before, *after]), most)
    join = itertools.chain.from_iterable
    if before and (not after or choices.random() < 0.5):
        return [list(join(encode(before)))[-most:]]
    return [list(join(encode(after)))[:most]]


def pieces(tokens: list[Token], most: int) -> Iterator[list[Token]]:
    return (tokens[start : start + most] for start in range(0, len(tokens), most))


def _windows(sentences: Sequence[list[Token]], most: int) -> list[list[Token]]:
    """Fills contexts with whole sentences in turn, and cuts only a sentence that fits in none."""
    found: list[list[Token]] = [[]]
    for sentence in sentences:
        for part in pieces(sentence, most):
            if len(found[-1]) + len(part) > most:
                found.append([])
            found[-1] += part
    return found
