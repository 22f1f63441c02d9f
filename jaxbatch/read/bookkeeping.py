"""A batch's step, keys and row numbers, which travel as the columns of one `int32` array.

Each array that a batch holds adds to the cost of its transfer and of every call that takes it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Int32

from jaxbatch.permutation import MAX_SIZE
from jaxbatch.plan.slots import Slots

Bookkeeping = Int32[Any, "*batch columns"]

STEP, KEY, ROWS = 0, slice(1, 3), slice(3, None)


def pack(slots: Slots, steps: Sequence[int]) -> Int32[np.ndarray, "steps slots columns"]:
    """Lays out the slots of some steps that have equally many."""
    columns = np.empty((len(slots.rows), ROWS.start + slots.rows.shape[1]), np.int32)
    # As one 64-bit item, a key is copied several times as fast.
    columns[:, KEY].view(np.int64)[...] = np.ascontiguousarray(slots.own_keys()).view(np.int64)
    columns[:, ROWS] = slots.rows
    by_step = columns.reshape(len(steps), -1, columns.shape[1])
    by_step[:, :, STEP] = np.array([step if step <= MAX_SIZE else -1 for step in steps])[:, None]
    return by_step
