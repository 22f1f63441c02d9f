"""Settles what rows or files are usually like, so that an odd one is the one blamed."""

import collections
from collections.abc import Hashable, Iterable
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T", bound=Hashable)


class Vote(NamedTuple, Generic[T]):
    """The commonest value and the next commonest, with their counts."""

    winner: T
    votes: int
    rival: T | None
    rival_votes: int
    has_majority: bool


def vote(values: Iterable[T]) -> Vote[T]:
    """Counts one or more values. Of those that tie, the first one wins.

    >>> vote("abac")
    Vote(winner='a', votes=2, rival='b', rival_votes=1, has_majority=False)
    """
    tally = collections.Counter(values)
    (winner, votes), *others = tally.most_common(2)
    rival, rival_votes = others[0] if others else (None, 0)
    return Vote(winner, votes, rival, rival_votes, 2 * votes > tally.total())
