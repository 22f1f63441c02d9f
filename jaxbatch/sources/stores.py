"""A field that lies whole in memory, so that a CPU can gather its rows inside the jitted call."""

from typing import NamedTuple

import numpy as np


class Store(NamedTuple):
    """All of a field's rows.

    Attributes:
        entries: The rows or, for a list of varying length, the values of one row after another.
        spare: How many values follow the last such row's.
    """

    entries: np.ndarray
    spare: int = 0
