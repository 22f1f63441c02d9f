"""The orders again, for a traced epoch. They share the host's arithmetic and its tables."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32, Integer, UInt32

from jaxbatch.permutation import Key, Use, feistel, fold, grid, salts, seed_key
from jaxbatch.plan.orders import Draws, InTurn, Order


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TracedOrder:
    """A pytree with all that an order needs. The seed is data, so all seeds share one program."""

    keys: UInt32[Any, "uses 2"]
    groups: dict[str, Any] | None  # the tables of a balanced order
    size: int = dataclasses.field(metadata={"static": True})
    shuffled: bool = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, order: Order, size: int, seed: int) -> "TracedOrder":
        """Copies an order's tables, on the host."""
        keys = np.array([np.concatenate(seed_key(seed, use)) for use in Use])
        if not isinstance(order, Draws):
            return cls(keys, None, size, not isinstance(order, InTurn))
        heights, widths = grid(order.sizes)
        wholes, fractions = np.divmod(order.bounds, 2**32)
        columns = {"wholes": wholes, "fractions": fractions, "firsts": order.firsts}
        columns |= {"sizes": order.sizes, "heights": heights, "widths": widths}
        columns["members"] = order.members.rows(np.arange(size))
        return cls(keys, {name: c.astype(np.uint32) for name, c in columns.items()}, size, True)

    @property
    def repeats(self) -> bool:
        """Whether a row can come twice in an epoch."""
        return self.groups is not None

    def key(self, use: Use) -> Key:
        """Returns the seed's key for `use`, before any epoch is folded in."""
        return self.keys[use - 1, :1], self.keys[use - 1, 1:]

    def rows(self, epoch: Integer[Array, ""], positions: UInt32[Array, " n"]) -> Int32[Array, " n"]:
        """Returns the row at each position."""
        if not self.shuffled:
            return positions.astype(jnp.int32)
        size = np.array([self.size], np.uint32)
        slots = _permute(positions, size, grid(size), traced_key(self.key(Use.ORDER), epoch))
        if self.groups is None:
            return slots.astype(jnp.int32)
        table, fraction = self.groups, traced_key(self.key(Use.QUOTAS), epoch)[0]
        # The host compares 64-bit points with bounds. This is each group's first slot by that rule.
        starts = table["wholes"] + (table["fractions"] > fraction)
        group = jnp.searchsorted(starts, slots, side="right") - 1
        sizes, sides = table["sizes"][group], (table["heights"][group], table["widths"][group])
        keys = fold(traced_key(self.key(Use.MEMBERS), epoch), group)
        within = _permute((slots - starts[group]) % sizes, sizes, sides, keys)
        return table["members"][table["firsts"][group] + within].astype(jnp.int32)


def traced_key(key: Key, epoch: Integer[Array, ""]) -> Key:
    """Finishes what `make_key` does."""
    high = epoch >> 32 if epoch.dtype.itemsize > 4 else jnp.zeros_like(epoch)
    return fold(fold(key, epoch[None]), high[None])


def _permute(positions: Array, sizes: Any, sides: Key, key: Key) -> UInt32[Array, " n"]:
    def walk(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        values, stray = carry
        values = jnp.where(stray, feistel(values, sides, salts(key), jnp), values)
        return values, values >= sizes

    everywhere = jnp.ones_like(positions, bool)
    return jax.lax.while_loop(lambda carry: carry[1].any(), walk, (positions, everywhere))[0]
