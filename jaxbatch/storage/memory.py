"""Bounds the memory that caches take: each by its `cache_bytes`, or else all of them together."""

import collections
import functools
import gc
import threading
import time
import weakref
from collections.abc import Hashable
from typing import Any

from jaxbatch.limits import usable_memory

_DEFAULT_SHARE = 4  # of the memory that the process may use, caches take one part in this many
# What is pinned stays for good, so a share of the default budget is left for other sources' blocks.
_PINNED_SHARE = 0.75

_processes = 1


def share_between(processes: int) -> None:
    """Gives this worker process its share of each budget that it goes on to make."""
    global _processes
    _processes = processes


class Account:
    """What one cache holds. Its memory is free again as soon as nothing refers to it.

    Attributes:
        entries: The values that may be evicted, by key.
    """

    def __init__(self, budget: "MemoryBudget") -> None:
        self.entries: dict[Hashable, Any] = {}
        self.owner = budget.register(self)


class MemoryBudget:
    """Counts the bytes of some accounts, and evicts the entries that were used longest ago.

    Attributes:
        size: The most that they hold together.
    """

    def __init__(self, size: int, pinned_share: float = 1) -> None:
        self.size = size // _processes
        self._most_pinned = self.size if pinned_share == 1 else int(self.size * pinned_share)
        self._lock = threading.Lock()
        self._sizes: collections.OrderedDict[tuple[Owner, Hashable], int]
        self._sizes = collections.OrderedDict()  # of the entries, with the latest last
        self._pins: dict[Owner, int] = {}
        self._entry_bytes = self._pinned_bytes = 0
        # The garbage collector adds to this at any point, even while the lock is held.
        self._dropped: list[Owner] = []
        self._has_new_accounts, self._next_collection = False, 0.0

    def register(self, account: Account) -> "Owner":
        """Returns the reference by which the budget knows an account."""
        owner = weakref.ref(account, self._dropped.append)
        with self._lock:
            self._settle()
            self._pins[owner], self._has_new_accounts = 0, True
        return owner

    @property
    def used(self) -> int:
        """The bytes that all accounts hold."""
        with self._lock:
            self._settle()
            return self._entry_bytes + self._pinned_bytes

    @property
    def pinnable(self) -> int:
        """The most bytes that `pin` would grant."""
        with self._lock:
            self._settle()
            return self._most_pinned - self._pinned_bytes

    @property
    def unpinned(self) -> int:
        """The bytes that entries may take."""
        return self.size - self._pinned_bytes

    def pin(self, account: Account, size: int) -> bool:
        """Sets bytes aside until the account goes, if they fit. A negative size gives them back."""
        if self.pinnable < size <= self._most_pinned - self._pins[account.owner]:
            self._collect_garbage()
        with self._lock:
            self._settle()
            if self._pinned_bytes + size > self._most_pinned:
                return False
            self._pins[account.owner] += size
            self._pinned_bytes += size
            self._evict()
            return True

    def keep(self, account: Account, key: Hashable, value: Any, size: int, evict: bool) -> None:
        """Adds an entry if there is room, or if `evict` can make room."""
        with self._lock:
            self._settle()
            room = self.size - self._pinned_bytes - (0 if evict else self._entry_bytes)
            if key not in account.entries and size <= room:
                account.entries[key], self._sizes[account.owner, key] = value, size
                self._entry_bytes += size
                self._evict()

    def recall(self, account: Account, key: Hashable) -> Any:
        """Returns an entry and notes its use, or returns `None`."""
        if (value := account.entries.get(key)) is not None:
            with self._lock:
                if key in account.entries:  # it may just have been evicted
                    self._sizes.move_to_end((account.owner, key))
        return value

    def retire(self, account: Account, keys: list[Any]) -> None:
        """Makes these entries the next to be evicted."""
        with self._lock:
            for key in filter(account.entries.__contains__, keys):
                self._sizes.move_to_end((account.owner, key), last=False)

    def _collect_garbage(self) -> None:
        """Frees the room of sources that were replaced, which refer to themselves and so linger."""
        start, before = time.monotonic(), self.pinnable
        if self._has_new_accounts and start >= self._next_collection:
            self._has_new_accounts = False
            gc.collect()
            if self.pinnable <= before:  # so that such vain tries take a hundredth of the time
                self._next_collection = start + 100 * (time.monotonic() - start)

    def _evict(self) -> None:
        while self._sizes and self._entry_bytes + self._pinned_bytes > self.size:
            (owner, key), size = self._sizes.popitem(last=False)
            self._entry_bytes -= size
            if (account := owner()) is not None:
                del account.entries[key]

    def _settle(self) -> None:
        """Takes back the bytes of the accounts that have gone."""
        if not self._dropped:
            return
        while self._dropped:
            self._pinned_bytes -= self._pins.pop(self._dropped.pop())
        for entry in [entry for entry in self._sizes if entry[0]() is None]:
            self._entry_bytes -= self._sizes.pop(entry)


Owner = weakref.ref[Account]


@functools.cache
def default_budget() -> MemoryBudget:
    """Returns the budget that all sources without a `cache_bytes` share."""
    return MemoryBudget(usable_memory() // _DEFAULT_SHARE, _PINNED_SHARE)
