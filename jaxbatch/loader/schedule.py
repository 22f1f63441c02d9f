"""Says which rows make up each step. It is pure, and reads no data."""

import numpy as np
from jaxtyping import Int32

from jaxbatch.loader.orders import Order
from jaxbatch.permutation import Use, fold, make_key

MAX_STEP = 2**63 - 1

# For each slot of each step: its row, or -1 for filler, and the two words of its random key.
Plan = Int32[np.ndarray, "steps batch 3"]


class Schedule:
    """Cuts each epoch's order into steps of `batch_size` slots."""

    def __init__(
        self, order: Order, rows: int, batch_size: int, seed: int, drop_last: bool
    ) -> None:
        if drop_last and rows < batch_size:
            raise ValueError(
                f"drop_last=True leaves no batch of {batch_size:,}, since the source has only "
                f"{rows:,} rows. Lower batch_size, or keep the last batch."
            )
        self._order, self._rows, self._batch_size, self._seed = order, rows, batch_size, seed
        self.steps_per_epoch = rows // batch_size if drop_last else -(-rows // batch_size)
        self.settings = {
            "rows": rows,
            "batch_size": batch_size,
            "seed": seed,
            "order": order.name,
            "drop_last": drop_last,
        }

    def plan(self, step: int, most: int) -> Plan:
        """Plans up to `most` steps from `step` on, stopping at the end of its epoch."""
        epoch, first = divmod(step, self.steps_per_epoch)
        steps = min(most, self.steps_per_epoch - first)
        start, stop = first * self._batch_size, (first + steps) * self._batch_size
        positions = np.arange(start, min(stop, self._rows))
        rows = self._order.rows(epoch, positions)
        # Repeats of a row get keys of their own, or they would all be augmented alike.
        examples = positions if self._order.repeats else rows
        keys = fold(make_key(self._seed, Use.ROW_KEYS, epoch), examples)
        plan = np.zeros((stop - start, 3), np.int32)
        plan[len(rows) :, 0] = -1
        for column, values in enumerate((rows, keys[0].view(np.int32), keys[1].view(np.int32))):
            plan[: len(rows), column] = values
        return plan.reshape(steps, self._batch_size, 3)
