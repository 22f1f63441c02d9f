"""Finds the row at each position of an epoch inside `jit`, for a `Resident`.

Each class must give exactly what its counterpart in `plan/` gives. They share the host's shuffle,
and use tables where the host uses 64-bit integers, which a device may lack.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32, Integer, UInt32

from jaxbatch.permutation import MAX_SIZE, Key, Use, feistel, fold, grid, salts, seed_key
from jaxbatch.plan.block_shuffle import BlockOrder
from jaxbatch.plan.mixture.queues import round_keys
from jaxbatch.plan.mixture.stages import Interleave, InterleavedSchedule
from jaxbatch.plan.mixture.version_2 import RepeatedMembers
from jaxbatch.plan.orders import Members, Sequential, Shuffle
from jaxbatch.plan.sampling import WeightedOrder
from jaxbatch.plan.schedule import Schedule
from jaxbatch.plan.timeline import BaseSchedule
from jaxbatch.sources.core.protocol import Rows

_TURNS_AT_A_TIME = 2**16
_STRAY = np.uint32(2**31)
_UNTRACEABLE = (
    "resident() cannot follow a BlockShuffle, which data on the device has no need of, or "
    "per_class. Use another order, or loop over the loader on the host."
)


class Strays(NamedTuple):
    """Bounds on a batch's stray cells: those of a shuffle's `grid` that lie past its size.

    Attributes:
        each: The most in one shuffle: at most about twice the square root of its size, or 15.
        total: The most in all the shuffles that one batch draws on.
    """

    each: int
    total: int

    @classmethod
    def of(
        cls, sizes: Integer[np.ndarray, " n"], batch_size: int, repeats: Rows | int = 1
    ) -> "Strays":
        """Bounds them for a batch that draws on up to `repeats` shuffles of each of the sizes."""
        height, width = grid(sizes)
        counts = np.sort(np.repeat(height.astype(np.int64) * width - sizes, repeats))
        return cls(int(counts[-1]), int(counts[-batch_size:].sum()))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TracedMembers:
    """Maps the shuffled numbers to source rows, with drops and repeats, as `Members.rows` does.

    Attributes:
        rows_at: Each member's row, but for the extra draws of a mixture of version 2.
        turns: For each source that has extra draws: the first of them, their marks, and its rows
            in the order that they take turns in.
    """

    rows_at: Int32[Any, " members"]
    turns: list[tuple[Any, Any, Any]]
    repeats: bool = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, members: Members) -> "TracedMembers | None":
        """Makes the tables on the host. Returns `None` if no row is dropped or repeated."""
        if members.is_source:
            return None
        turns, end = [], 0
        for quota in members.quotas if isinstance(members, RepeatedMembers) else ():
            end += quota.draws
            tables = quota.marks(np.arange(quota.extra)), quota.row_in_turn(np.arange(quota.size))
            if quota.extra:
                turns.append((np.int32(end - quota.extra), *(t.astype(np.int32) for t in tables)))
        rows: Any = members.rows(0, np.arange(members.size)).astype(np.int32)
        return cls(rows, turns, members.repeats)  # type: ignore[arg-type]

    def rows(self, epoch: Integer[Array, ""], members: Int32[Array, " n"]) -> Int32[Array, " n"]:
        """Returns each member's row."""
        rows = self.rows_at[members]
        for first, marks, ranked in self.turns:
            moved, extras = (epoch % len(ranked)).astype(jnp.int32), members - first
            nearest = (extras + jnp.searchsorted(marks, moved)) % len(marks)
            in_turn = ranked[(marks[nearest] - moved) % len(ranked)]
            rows = jnp.where((extras >= 0) & (extras < len(marks)), in_turn, rows)
        return rows


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TracedOrder:
    """The order of one source. The seed is an array in it, so all seeds share one program."""

    keys: UInt32[Any, "uses 2"]
    groups: dict[str, Any] | None  # the tables of a weighted order
    members: TracedMembers | None
    size: int = dataclasses.field(metadata={"static": True})
    shuffled: bool = dataclasses.field(metadata={"static": True})
    strays: Strays = dataclasses.field(metadata={"static": True})  # of the groups' shuffles

    @classmethod
    def of(cls, schedule: Schedule, seed: int) -> "TracedOrder":
        """Copies the tables of a schedule's order, on the host."""
        order, members = schedule.order, TracedMembers.of(schedule.members)
        keys = np.array([np.concatenate(seed_key(seed, use)) for use in Use])
        if isinstance(order, Sequential | Shuffle):
            return cls(keys, None, members, order.size, isinstance(order, Shuffle), Strays(0, 0))
        if not isinstance(order, WeightedOrder):
            raise ValueError(_UNTRACEABLE)
        heights, widths = grid(order.groups.sizes)
        wholes, fractions = np.divmod(order.bounds, 2**32)
        columns = {"wholes": wholes, "fractions": fractions, "firsts": order.groups.firsts}
        columns |= {"sizes": order.groups.sizes, "heights": heights, "widths": widths}
        columns["members"] = order.groups.members.all_rows()
        groups = {name: column.astype(np.uint32) for name, column in columns.items()}
        strays = Strays.of(order.groups.sizes, schedule.most_rows)
        return cls(keys, groups, members, order.size, True, strays)

    def draw(self, epoch: Integer[Array, ""], positions: UInt32[Array, " n"]) -> tuple[Array, Key]:
        """Returns the row at each position, and its key."""
        rows = examples = self._members_at(epoch, positions)
        if self.members is not None:
            rows = self.members.rows(epoch, rows)
            examples = examples if self.members.repeats else rows
        examples = examples if self.groups is None else positions
        return rows, fold(_epoch_key(self._key(Use.ROW_KEYS), epoch), examples)

    def _key(self, use: Use) -> Key:
        """Returns the seed's key for `use`, before any epoch is folded in."""
        return self.keys[use - 1, :1], self.keys[use - 1, 1:]

    def _members_at(self, epoch: Integer[Array, ""], positions: UInt32[Array, " n"]) -> Array:
        if not self.shuffled:
            return positions.astype(jnp.int32)
        size = np.array([self.size], np.uint32)
        key = _epoch_key(self._key(Use.ORDER), epoch)
        slots = _permute(positions, size, grid(size), key, Strays.of(size, 1))
        if self.groups is None:
            return slots.astype(jnp.int32)
        table, fraction = self.groups, _epoch_key(self._key(Use.QUOTAS), epoch)[0]
        # The host compares 64-bit points with bounds. This is each group's first slot by that rule.
        starts = table["wholes"] + (table["fractions"] > fraction)
        group = jnp.searchsorted(starts, slots, side="right") - 1
        sizes, sides = table["sizes"][group], (table["heights"][group], table["widths"][group])
        keys = fold(_epoch_key(self._key(Use.MEMBERS), epoch), group)
        within = _permute((slots - starts[group]) % sizes, sizes, sides, keys, self.strays)
        return table["members"][table["firsts"][group] + within].astype(jnp.int32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TracedMixture:
    """The order of a mixture with fixed weights, whose turns repeat every `sum(rates)` positions.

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
    strays: Strays = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, schedule: BaseSchedule) -> "TracedMixture":
        """Makes the tables, on the host."""
        assert isinstance(schedule, InterleavedSchedule)
        queues, rates = schedule.queues.values(), [schedule.stage.rates[n] for n in schedule.queues]
        if any(isinstance(queue.order, BlockOrder) for queue in queues):
            raise ValueError(_UNTRACEABLE)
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
        # A batch may reach into a round at each end, and its filler draws on one more.
        strays = Strays.of(sizes, schedule.most_rows, schedule.most_rows // sizes + 3)
        return cls(turns, table, rows.astype(np.int32), schedule.positions(0), shuffled, strays)

    def draw(self, epoch: Integer[Array, ""], positions: UInt32[Array, " n"]) -> tuple[Array, Key]:
        """Returns the row at each position, and its key."""
        total = np.uint32(self.turns.shape[1])
        periods, places = _divmod(epoch[None], np.uint32(self.size), positions, total)
        source, before = self.turns[:, places]
        own = {name: values[source] for name, values in self.sources.items()}
        rounds, members = _divmod(periods, own["rate"], before, own["size"])

        def key(use: Use) -> Key:
            return round_keys((own[f"{use.name} high"], own[f"{use.name} low"]), rounds)

        if self.shuffled:
            sides = own["height"], own["width"]
            members = _permute(members, own["size"], sides, key(Use.ORDER), self.strays)
        rows = self.rows[own["start"] + members]
        return rows + own["first"].astype(jnp.int32), fold(key(Use.ROW_KEYS), rows)


def _epoch_key(key: Key, epoch: Integer[Array, ""]) -> Key:
    """Folds an epoch into a seed's key, as `make_key` does on the host."""
    high = epoch >> 32 if epoch.dtype.itemsize > 4 else jnp.zeros_like(epoch)
    return fold(fold(key, epoch[None]), high[None])


def _permute(
    positions: Array, sizes: Any, sides: Key, key: Key, strays: Strays
) -> UInt32[Array, " n"]:
    """Shuffles positions as `permute` does on the host. `sides` is the `grid` of the sizes.

    The host follows a stray value until it is back in range, but on a GPU such a loop waits for the
    host in every round. So this lists all stray cells with the cell that each goes to, and squares
    that map until it has covered the longest way that there could be.
    """
    values = feistel(positions, sides, salts(key), jnp)
    if not strays.each:
        return values
    shuffles = jnp.stack(jnp.broadcast_arrays(sizes, *sides, *key))
    firsts, owners = _lay_out(shuffles, strays.total)
    (size, height, width, high, low), first = shuffles[:, owners], firsts[owners]
    places = jnp.arange(strays.total, dtype=jnp.uint32)
    # A cell that is still stray is noted by its place in the list, above every row's number.
    cells = feistel(size + places - first, (height, width), salts((high, low)), jnp)
    ends = jnp.where(cells < size, cells, cells - size + first + _STRAY)

    def follow(cells: Array, ends: Array) -> Array:
        return jnp.where(cells < _STRAY, cells, ends.take(cells % _STRAY, mode="clip"))

    rounds = (strays.each - 1).bit_length()
    ends = jax.lax.fori_loop(0, rounds, lambda _, ends: follow(ends, ends), ends)
    return follow(jnp.where(values < sizes, values, values - sizes + firsts + _STRAY), ends)


def _lay_out(shuffles: UInt32[Array, "5 n"], total: int) -> tuple[Array, Array]:
    """Lists the stray cells of each distinct shuffle once, given sizes, sides and keys.

    Returns:
        Where each shuffle's cells begin in the list, and a shuffle for each of its `total` places.
    """
    if shuffles.shape[1] == 1:
        return jnp.zeros(1, jnp.uint32), jnp.zeros(1, jnp.int32)
    order = jnp.lexsort((shuffles[0], shuffles[3], shuffles[4]))
    size, height, width, *_ = ranked = shuffles[:, order]
    is_new = jnp.append(True, (ranked[:, 1:] != ranked[:, :-1]).any(axis=0))
    counts = height * width - size
    listed = jnp.where(is_new, counts, 0)
    stops = listed.cumsum(dtype=jnp.uint32)
    firsts = jnp.zeros_like(stops).at[order].set(stops - counts)
    return firsts, jnp.repeat(order, listed, total_repeat_length=total)


def _divmod(count: Array, times: Any, plus: Array, by: Any) -> tuple[Array, UInt32[Array, " n"]]:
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
