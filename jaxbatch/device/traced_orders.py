"""The orders again, for a traced epoch. They share the host's arithmetic and its tables."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32, Integer, UInt32

from jaxbatch.permutation import Key, Use, feistel, fold, grid, salts, seed_key
from jaxbatch.plan.members import Members
from jaxbatch.plan.mixture.version_2 import RepeatedMembers
from jaxbatch.plan.orders import Sequential, Shuffle
from jaxbatch.plan.sampling import WeightedOrder
from jaxbatch.plan.schedule import Schedule

UNTRACEABLE = (
    "resident() cannot follow a BlockShuffle, which data on the device has no need of, or "
    "per_class. Use another order, or loop over the loader on the host."
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TracedMembers:
    """`Members.rows`, from tables, since a device may lack 64-bit integers. The two must agree.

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
        """Makes the tables on the host, unless each member is the row of its own number."""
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
    """A pytree with all that an order needs. The seed is data, so all seeds share one program."""

    keys: UInt32[Any, "uses 2"]
    groups: dict[str, Any] | None  # the tables of a weighted order
    members: TracedMembers | None
    size: int = dataclasses.field(metadata={"static": True})
    shuffled: bool = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, schedule: Schedule, seed: int) -> "TracedOrder":
        """Copies the tables of a schedule's order, on the host."""
        order, members = schedule.order, TracedMembers.of(schedule.members)
        keys = np.array([np.concatenate(seed_key(seed, use)) for use in Use])
        if isinstance(order, Sequential | Shuffle):
            return cls(keys, None, members, order.size, isinstance(order, Shuffle))
        if not isinstance(order, WeightedOrder):
            raise ValueError(UNTRACEABLE)
        heights, widths = grid(order.groups.sizes)
        wholes, fractions = np.divmod(order.bounds, 2**32)
        columns = {"wholes": wholes, "fractions": fractions, "firsts": order.groups.firsts}
        columns |= {"sizes": order.groups.sizes, "heights": heights, "widths": widths}
        columns["members"] = order.groups.members.all_rows()
        groups = {name: column.astype(np.uint32) for name, column in columns.items()}
        return cls(keys, groups, members, order.size, True)

    def draw(self, epoch: Integer[Array, ""], positions: UInt32[Array, " n"]) -> tuple[Array, Key]:
        """Returns the row at each position, and its key."""
        rows = examples = self._members_at(epoch, positions)
        if self.members is not None:
            rows = self.members.rows(epoch, rows)
            examples = examples if self.members.repeats else rows
        examples = examples if self.groups is None else positions
        return rows, fold(traced_key(self._key(Use.ROW_KEYS), epoch), examples)

    def _key(self, use: Use) -> Key:
        """Returns the seed's key for `use`, before any epoch is folded in."""
        return self.keys[use - 1, :1], self.keys[use - 1, 1:]

    def _members_at(self, epoch: Integer[Array, ""], positions: UInt32[Array, " n"]) -> Array:
        if not self.shuffled:
            return positions.astype(jnp.int32)
        size = np.array([self.size], np.uint32)
        slots = traced_permute(positions, size, grid(size), traced_key(self._key(Use.ORDER), epoch))
        if self.groups is None:
            return slots.astype(jnp.int32)
        table, fraction = self.groups, traced_key(self._key(Use.QUOTAS), epoch)[0]
        # The host compares 64-bit points with bounds. This is each group's first slot by that rule.
        starts = table["wholes"] + (table["fractions"] > fraction)
        group = jnp.searchsorted(starts, slots, side="right") - 1
        sizes, sides = table["sizes"][group], (table["heights"][group], table["widths"][group])
        keys = fold(traced_key(self._key(Use.MEMBERS), epoch), group)
        within = traced_permute((slots - starts[group]) % sizes, sizes, sides, keys)
        return table["members"][table["firsts"][group] + within].astype(jnp.int32)


def traced_key(key: Key, epoch: Integer[Array, ""]) -> Key:
    """Finishes what `make_key` does."""
    high = epoch >> 32 if epoch.dtype.itemsize > 4 else jnp.zeros_like(epoch)
    return fold(fold(key, epoch[None]), high[None])


def traced_permute(positions: Array, sizes: Any, sides: Key, key: Key) -> UInt32[Array, " n"]:
    """Does what `permute` does, given the `grid` of the sizes."""

    def walk(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        values, stray = carry
        values = jnp.where(stray, feistel(values, sides, salts(key), jnp), values)
        return values, values >= sizes

    everywhere = jnp.ones_like(positions, bool)
    return jax.lax.while_loop(lambda carry: carry[1].any(), walk, (positions, everywhere))[0]
