"""Finds the channel axis of an array."""

from jaxbatch import arguments


def channel_axis_of(shape: tuple[int, ...], channel_axis: int | None) -> int | None:
    """Returns `channel_axis` counted from the front, and `None` for data without channels."""
    if channel_axis is None:
        return None
    axis = arguments.integer("channel_axis", channel_axis, -64)
    if not -len(shape) <= axis < len(shape):
        raise ValueError(
            f"channel_axis is {axis}, but the data has shape {shape}. Name one of its axes, or "
            "pass channel_axis=None if it has no channels."
        )
    return axis % len(shape)
