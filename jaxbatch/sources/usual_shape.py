"""The shape that a folder's sequences must have, but for their time axis."""

from collections.abc import Mapping, Sequence

from jaxbatch import arguments
from jaxbatch.columns.ragged import Shape, without_time
from jaxbatch.errors import DataError
from jaxbatch.voting import Vote, vote


def usual_shape(shapes: Mapping[str, tuple[int, ...]], axis: int) -> Shape:
    """Returns the commonest shape but for `axis`, unless that leaves doubt."""

    def votes(axis: int) -> Vote[Shape]:
        return vote(without_time(shape, axis) for shape in shapes.values())

    usual, count, rival, rival_count, has_majority = votes(axis)
    others = [] if has_majority else [a for a in range(len(usual)) if votes(a).votes > count]
    if None in usual and (has_majority or (count > rival_count and not others)):
        return usual
    examples = {
        without_time(shape, axis): f"{p!r} has shape {shape}" for p, shape in shapes.items()
    }
    found = " and ".join(examples[shape] for shape in (usual, rival) if shape is not None)
    remedy = f"axis={others[0]}" if others else "another axis, or the right shape="
    raise DataError(
        f"With time on axis {axis}, the files have no usual shape: {found}. Try {remedy}."
    )


def given_shape(shape: Sequence[int | None], axis: int) -> Shape:
    """Checks a user's `shape`."""
    sizes = tuple(s if s is None else arguments.integer("A size in shape", s, 0) for s in shape)
    if sizes.count(None) != 1 or sizes.index(None) not in (axis, axis + len(sizes)):
        raise ValueError(f"shape must have None at axis {axis} and only there, but it is {sizes}.")
    return sizes
