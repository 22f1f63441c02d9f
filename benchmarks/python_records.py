"""A data set for worker processes, which import this module and so need no JAX."""

import numpy as np


class Hashes:
    """Each record takes about half a millisecond of Python that holds the interpreter's lock."""

    def __init__(self, rows: int) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, row: int) -> np.ndarray:
        values, state = [], row
        for _ in range(4096):
            state = (state * 1103515245 + 12345) % 2**31
            values.append(state >> 16)
        return np.array(values, np.int32)
