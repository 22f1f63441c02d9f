"""A mixture's order again, for a traced epoch, in arithmetic that needs no 64-bit integers."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32, Integer, UInt32

from jaxbatch.device.traced_orders import UNTRACEABLE, traced_permute
from jaxbatch.permutation import MAX_SIZE, Key, Use, fold, grid, seed_key
from jaxbatch.plan.block_shuffle import BlockOrder
from jaxbatch.plan.mixture.interleave import Interleave
from jaxbatch.plan.mixture.queues import round_keys
from jaxbatch.plan.mixture.stages import InterleavedSchedule
from jaxbatch.plan.orders import Shuffle
from jaxbatch.plan.timeline import BaseSchedule

_TURNS_AT_A_TIME = 2**16


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TracedMixture:
    """The first stage of a run, whose sources' turns repeat after `sum(rates)` positions.

    Attributes:
        turns: For each of those positions, its source and how many of them that has had before.
        sources: A table with a value for each source in each column.
        rows: The rows that each source keeps, end to end.
        size: The positions in an epoch.
    """

    turns: UInt32[Any, "2 turns"]
    sources: dict[str, UInt32[Any, " sources"]]
    rows: Int32[Any, " members"]
    size: int = dataclasses.field(metadata={"static": True})
    shuffled: bool = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, schedule: BaseSchedule) -> "TracedMixture":
        """Makes the tables, on the host."""
        assert isinstance(schedule, InterleavedSchedule)
        queues, rates = schedule.queues.values(), [schedule.stage.rates[n] for n in schedule.queues]
        if any(isinstance(queue.order, BlockOrder) for queue in queues):
            raise ValueError(UNTRACEABLE)
        if (total := sum(rates)) > MAX_SIZE:
            raise ValueError(
                f"resident() takes a mixture of at most {MAX_SIZE:,} rows an epoch, and this "
                f"one has {total:,}. Loop over the loader on the host."
            )
        turns, interleave = np.empty((2, total), np.uint32), Interleave(schedule.stage.rates)
        columns = {number: column for column, number in enumerate(schedule.queues)}
        for start in range(0, total, _TURNS_AT_A_TIME):
            offsets = np.arange(min(_TURNS_AT_A_TIME, total - start))
            for number, places, first, more in interleave.turns(start, offsets):
                turns[0, start + places], turns[1, start + places] = columns[number], first + more
        sizes = np.array([queue.size for queue in queues])
        table: dict[str, Any] = {"rate": rates, "size": sizes, "start": sizes.cumsum() - sizes}
        table["first"] = [queue.first for queue in queues]
        table["height"], table["width"] = grid(sizes)
        for use in Use.ORDER, Use.ROW_KEYS:
            keys = np.hstack([seed_key(queue.seed, use) for queue in queues])
            table[f"{use.name} high"], table[f"{use.name} low"] = keys
        rows: Any = np.concatenate([own.members.rows(0, np.arange(own.size)) for own in queues])
        table = {name: np.asarray(values, np.uint32) for name, values in table.items()}
        shuffled = all(isinstance(queue.order, Shuffle) for queue in queues)
        return cls(turns, table, rows.astype(np.int32), schedule.positions(0), shuffled)

    def draw(self, epoch: Integer[Array, ""], positions: UInt32[Array, " n"]) -> tuple[Array, Key]:
        """Returns the row at each position, and its key."""
        total = np.uint32(self.turns.shape[1])
        periods, places = _divided(epoch[None], np.uint32(self.size), positions, total)
        source, before = self.turns[:, places]
        own = {name: values[source] for name, values in self.sources.items()}
        rounds, members = _divided(periods, own["rate"], before, own["size"])

        def key(use: Use) -> Key:
            return round_keys((own[f"{use.name} high"], own[f"{use.name} low"]), rounds)

        if self.shuffled:
            sides = own["height"], own["width"]
            members = traced_permute(members, own["size"], sides, key(Use.ORDER))
        rows = self.rows[own["start"] + members]
        return rows + own["first"].astype(jnp.int32), fold(key(Use.ROW_KEYS), rows)


def _divided(count: Array, times: Any, plus: Array, by: Any) -> tuple[Array, UInt32[Array, " n"]]:
    """Returns `divmod(count * times + plus, by)` bit by bit. The quotient may wrap around."""
    bits = 8 * count.dtype.itemsize
    count = count.astype(f"uint{bits}")

    def carry(quotient: Array, rest: Array) -> tuple[Array, Array]:
        return quotient + (rest // by).astype(count.dtype), rest % by

    def next_bit(done: Any, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        quotient, rest = carry(2 * sums[0], 2 * sums[1])
        is_set = (count >> jnp.asarray(bits - 1 - done, count.dtype)) & 1 == 1
        return carry(quotient, rest + jnp.where(is_set, times, np.uint32(0)))

    zeros = jnp.zeros_like(plus, count.dtype), jnp.zeros_like(plus)
    quotient, rest = jax.lax.fori_loop(0, bits, next_bit, zeros)
    return carry(quotient, rest + plus)
