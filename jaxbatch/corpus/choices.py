"""A record's random choices, which no worker, rank or other record can change."""

import random
from collections.abc import Iterable, Sequence
from typing import TypeVar

Item = TypeVar("Item")


class RandomChoices:
    """Choices that depend only on `key`.

    They are all made from `random()`, whose values Python promises to keep from release to
    release. It makes no such promise for `choice` or `sample`, nor does NumPy for its generators.
    """

    def __init__(self, *key: object) -> None:
        self.random = random.Random("/".join(map(str, key))).random

    def one(self, items: Sequence[Item]) -> Item:
        return items[int(self.random() * len(items))]

    def some(self, items: Iterable[Item], count: int) -> list[Item]:
        """Returns `count` different items, or all if there are fewer, in a random order."""
        pool, draw = list(items), self.random
        for place in range(min(count, len(pool))):
            other = place + int(draw() * (len(pool) - place))
            pool[place], pool[other] = pool[other], pool[place]
        return pool[:count]
