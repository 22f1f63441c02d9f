"""Says which rows make up each step. It is pure, and reads no data."""

from typing import Any, NamedTuple, Protocol

import numpy as np
from jaxtyping import Int32, Int64

from jaxbatch.permutation import Use, fold, make_key
from jaxbatch.plan.buckets import Bucketed
from jaxbatch.plan.orders import InTurn, Order
from jaxbatch.plan.packing import Packed
from jaxbatch.plan.shapes import Sizing
from jaxbatch.sources.protocol import Rows

MAX_STEP = 2**63 - 1

# For each slot: its row (several if packed), with -1 for none, and the two words of its key.
Tags = Int32[np.ndarray, "slots segments+2"]


class Plan(NamedTuple):
    """Some consecutive steps. The width of a fixed-size source is 0."""

    tags: Int32[np.ndarray, "steps slots segments+2"]
    widths: list[int]


class _Grouping(Protocol):
    """Arranges an epoch's draws, which the order turns into rows, at `size` positions."""

    size: int

    def deal(
        self, epoch: int, steps: Rows, positions: Rows
    ) -> tuple[Int64[np.ndarray, "n ..."], list[int]]:
        """Returns the draws at some positions of these consecutive steps, and the steps' widths."""


class Schedule:
    """Cuts each epoch into steps of `batch_size` slots.

    Attributes:
        order: Turns a draw into a row.
        size: The slots that an epoch fills, unless its last batch is dropped.
        segments: The most source rows in one slot.
    """

    def __init__(
        self, order: Order, sizing: Sizing, rows: int, batch_size: int, seed: int, drop_last: bool
    ) -> None:
        self._batch_size, self._seed, self._sizing = batch_size, seed, sizing
        self._settings = {
            "rows": rows,
            "batch_size": batch_size,
            "seed": seed,
            "order": order.name,
            "drop_last": drop_last,
        }
        self.order, self.segments, in_turn = order, 1, isinstance(order, InTurn)
        self._grouping: _Grouping
        if sizing.packed:
            if order.repeats or sizing.lengths is None:
                raise ValueError(
                    "pack plans for every row once an epoch, so it cannot take a Balanced order. "
                    "To weight data sets, use jb.mix."
                )
            self._grouping = packed = Packed(
                sizing.lengths, sizing.widths[0], None if in_turn else seed, sizing.max_segments
            )
            self.order, self.segments = InTurn(), packed.segments
        elif len(sizing.widths) > 1 and not in_turn:
            self.order = order if order.repeats else InTurn()  # the buckets shuffle by themselves
            size = rows - rows % batch_size if drop_last and rows >= batch_size else rows
            self._grouping = Bucketed(
                self.order, sizing.bucket_of(), sizing.widths, size, batch_size, seed
            )
        else:
            self._grouping = _AsDrawn(sizing, rows, batch_size)
        self.size = size = self._grouping.size
        if drop_last and size < batch_size:
            raise ValueError(
                f"drop_last=True leaves no batch of {batch_size:,}, since the source has only "
                f"{size:,} rows{' when packed' * sizing.packed}. Lower batch_size, or keep the "
                "last batch."
            )
        self.steps_per_epoch = size // batch_size if drop_last else -(-size // batch_size)

    def settings(self) -> dict[str, Any]:
        """Returns all that decides the plans, as a saved state holds it."""
        return self._settings | self._sizing.settings()

    def plan(self, step: int, most: int, slots: Rows) -> Plan:
        """Plans these rising slots of up to `most` steps, stopping at the end of the epoch."""
        epoch, first = divmod(step, self.steps_per_epoch)
        steps = np.arange(first, min(first + most, self.steps_per_epoch))
        positions = (steps[:, None] * self._batch_size + slots).reshape(-1)
        tags = np.zeros((len(positions), self.segments + 2), np.int32)
        count = int(np.searchsorted(positions, self.size))
        tags[count:, :-2] = -1
        draws, widths = self._grouping.deal(epoch, steps, positions[:count])
        tags[:count, :-2] = self.order.rows(epoch, draws).reshape(count, self.segments)
        # Repeats of a row get keys of their own, or they would all be augmented alike.
        examples = draws if self.order.repeats else tags[:count, 0]
        high, low = fold(make_key(self._seed, Use.ROW_KEYS, epoch), examples)
        tags[:count, -2], tags[:count, -1] = high.view(np.int32), low.view(np.int32)
        return Plan(tags.reshape(len(steps), len(slots), -1), widths)


class _AsDrawn:
    """Keeps the order. With several widths, which it has only in turn, a step takes the least."""

    def __init__(self, sizing: Sizing, rows: int, batch_size: int) -> None:
        self.size, self._widths = rows, np.array(sizing.widths or [0])
        self._buckets = None
        if len(self._widths) > 1:
            self._buckets = np.maximum.reduceat(sizing.bucket_of(), np.arange(0, rows, batch_size))

    def deal(self, epoch: int, steps: Rows, positions: Rows) -> tuple[Rows, list[int]]:
        buckets = 0 * steps if self._buckets is None else self._buckets[steps]
        return positions, self._widths[buckets].tolist()
