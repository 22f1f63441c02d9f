"""The mean and deviation of a whole data set, in one pass."""

import contextlib
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float64

from jaxbatch import arguments
from jaxbatch.casting import from_torch
from jaxbatch.device.batch import Batch
from jaxbatch.errors import DataError
from jaxbatch.loader.loader import Loader, first_epoch
from jaxbatch.ops.inputs import channel_axis_of, check_mask
from jaxbatch.progress import Progress
from jaxbatch.sources.core.protocol import Source
from jaxbatch.statistics.host_moments import HostMoments, partial_moments

_ADDED_FIELDS = ("start", "segment_ids", "position_ids")  # by the loader


def mean_std(
    batches: Iterable[Any],
    field: str | int | None = None,
    *,
    mask: Any = None,
    channel_axis: int | None = -1,
    ddof: int = 0,
) -> tuple[Float64[np.ndarray, "*channels"], Float64[np.ndarray, "*channels"]]:
    """Returns each channel's mean and deviation over all batches, in the data's own units.

    The result does not depend on how the data is cut into batches, or on their order.

    Args:
        batches: A `Loader`, whose first epoch is read without moving its position, or any iterable
            of batches, such as a PyTorch `DataLoader`. A lone array or dict is one batch.
            The filler and padding of a `Batch` are left out.
        field: Which part of a batch to read: a name, or a place in a tuple. By default, the only
            field or a tuple's first item.
        mask: Which part of a batch marks the values that count, such as the real frames of a
            spectrogram. It is boolean, with the field's leading axes. For a lone array, the mask.
        channel_axis: The axis of the channels in a batch, or `None` for one figure over all values.
        ddof: The variance is divided by the number of values less this.

    Notes:
        - The figures are `float64`, and take constant memory. A constant channel gets a deviation
          of exactly 0, and NaN or an infinity raises `DataError`.
        - A loader's `transform` must return a `Batch`, since nothing else tells filler from data.
          `drop_last` and `Balanced` change which rows an epoch holds, and so the figures.
        - A tuple whose items could as well be rows needs `field`.

    >>> mean, std = mean_std(jb.Loader({"x": [[0, 5], [0, 5], [0, 5], [8, 5]]}, 3), ddof=1)
    >>> mean.tolist(), std.tolist()
    ([2.0, 5.0], [4.0, 0.0])
    """
    ddof = arguments.integer("ddof", ddof, 0)
    if hasattr(batches, "ndim") and mask is not None:
        batches, field, mask = {"x": batches, "mask": mask}, field or "x", "mask"
    if not isinstance(mask, str | int | None):
        raise TypeError("mask must name a part of each batch, as field does, and not be an array.")
    if isinstance(batches, Batch | Mapping) or hasattr(batches, "ndim"):
        batches = [batches]
    elif isinstance(batches, str | bytes | Source) or not (
        hasattr(batches, "__iter__") or hasattr(batches, "__getitem__")
    ):
        raise TypeError(
            f"batches must be a loader or another iterable, but it is a {type(batches).__name__}. "
            "To read a source, pass jb.Loader(source, batch_size)."
        )

    total = None
    with contextlib.ExitStack() as stack:
        steps = None
        if isinstance(batches, Loader):
            epoch = first_epoch(batches)
            steps = len(stack.enter_context(contextlib.closing(epoch)))
            batches = (batch for _, batch in epoch)
        progress = stack.enter_context(Progress(batches, desc="mean_std", total=steps))
        for number, batch in enumerate(progress):
            if steps is not None and not isinstance(batch, Batch):
                raise TypeError(
                    f"The loader's transform returns a {type(batch).__name__}, in which filler "
                    "cannot be told from data. Have it return batch.replace(...), or leave it out."
                )
            for own in _microbatches(batch):
                total = _add_batch(total, number, *_read(own, field, mask, channel_axis))

    if total is None:
        raise ValueError(
            "There is no data: batches was empty, or held only filler and padding. If it is an "
            "iterator that has been used up, make it again."
        )
    if total.size <= ddof:
        raise ValueError(f"ddof is {ddof}, but each channel has only {total.size} values.")
    shape = () if channel_axis is None else (-1,)
    return total.mean.reshape(shape), np.sqrt(total.squares / (total.size - ddof)).reshape(shape)


def _microbatches(batch: Any) -> list[Any]:
    """Takes a stack apart, so that `channel_axis` means the same with and without one."""
    if not isinstance(batch, Batch) or batch.bookkeeping.ndim < 3:
        return [batch]
    return [jax.tree.map(operator.itemgetter(at), batch) for at in range(len(batch.bookkeeping))]


def _add_batch(
    total: HostMoments | None, number: int, x: Any, mask: Any, axis: int | None
) -> HostMoments | None:
    """Returns `total` merged with the moments of batch `number`, and raises on bad values."""
    if total is not None and axis is not None and x.shape[axis] != len(total.mean):
        raise ValueError(
            f"Batch {number} has shape {x.shape}, with {x.shape[axis]} channels on axis {axis}, "
            f"but earlier batches have {len(total.mean)}. Check channel_axis, and pass None if the "
            "data has no channels."
        )
    with np.errstate(all="ignore"):
        for part in partial_moments(x, mask, axis):
            total = part if total is None else total.merge(part)
    if total is not None and not (finite := np.isfinite(total.squares)).all():
        raise DataError(
            f"Batch {number} (counted from 0) holds NaN, an infinity or a value too large to "
            f"square, in channel {finite.argmin()}. Replace such values, or leave out their rows."
        )
    return total


def _read(
    batch: Any, field: Any, marks: Any, channel_axis: int | None
) -> tuple[Any, Any, int | None]:
    """Returns the values, their mask if they have one, and their channel axis."""
    if isinstance(batch, Batch | Mapping):
        passed_over = [marks]
        if isinstance(batch, Batch) and batch.padding is not None and field is None:
            passed_over += [*_ADDED_FIELDS, *(batch.padding.length_field(n) for n in batch.fields)]
        field = _name([name for name in batch.keys() if name not in passed_over], field)  # noqa: SIM118
    x = from_torch(_part(batch, field))
    if np.ma.is_masked(x):
        raise TypeError("A batch is a masked array. Pass its data, and what counts as mask=.")
    x = x if isinstance(x, jax.Array) else np.asarray(x)
    if not any(jnp.issubdtype(x.dtype, kind) for kind in (jnp.integer, jnp.floating, np.bool_)):
        raise TypeError(f"A batch holds {x.dtype}, not real numbers. Choose a part with field=.")
    axis = channel_axis_of(x.shape, channel_axis)
    mask = None if marks is None else _marked(batch, marks, x.shape)
    if is_batch := isinstance(batch, Batch):
        # Only the user's mask can say where a field that was added after loading is padded.
        was_loaded = not batch.padding or field in dict(batch.padding.axes)
        if mask is None and not was_loaded and x.ndim > 1:
            raise ValueError(
                f"Field {field!r} was added or reshaped after loading, so its padding is not "
                "known. Add a boolean field that marks its real values, and name that as mask=."
            )
        own = batch.mask_for(field) if was_loaded else _with_rank(batch.valid, x.ndim)
        mask = own if mask is None else own & mask
    if mask is None or axis is None:
        return x, mask, axis
    if mask.shape[axis] != 1 or (axis == 0 and is_batch):
        kind = "batch" if axis == 0 else "padded" if marks is None else "masked"
        raise ValueError(
            f"Field {field!r} has shape {x.shape}, and channel_axis={channel_axis} is its "
            f"{kind} axis. Name another, or None if it has no channels."
        )
    return x, mask, axis


def _marked(batch: Any, marks: Any, shape: tuple[int, ...]) -> Any:
    """Returns the mask that is a part of a batch, with the rank of values of this shape."""
    if isinstance(batch, Batch | Mapping):
        arguments.choice("field for mask", marks, batch.keys())
    mask = from_torch(_part(batch, marks))
    mask = mask if isinstance(mask, jax.Array) else np.asarray(mask)
    if mask.dtype != bool:
        raise TypeError(
            f"The mask is {mask.dtype}, but it must be boolean. For counts of frames, use "
            "jb.length_mask."
        )
    check_mask(mask.shape, shape)
    return _with_rank(mask, len(shape))


def _with_rank(mask: Any, rank: int) -> Any:
    return mask[(..., *[None] * (rank - mask.ndim))]


def _name(names: list[Any], field: Any) -> Any:
    if field is None and len(names) == 1:
        return names[0]
    if field not in names:
        raise ValueError(f"field is {field!r}, but it must be one of {arguments.listed(names)}.")
    return field


def _part(batch: Any, field: Any) -> Any:
    """Returns the array that `field` selects from a batch."""
    if isinstance(batch, Batch | Mapping):
        return batch[field]
    if isinstance(field, str) and hasattr(batch, "_fields"):
        return getattr(batch, _name(batch._fields, field))
    items = batch if isinstance(batch, tuple | list) else ()
    shapes = [getattr(item, "shape", ()) for item in items]
    if field is None:
        if not any(shapes):
            return batch  # an array, or numbers in lists
        # Fields share their number of rows, and seldom a whole shape.
        kinds = list(dict.fromkeys(map(tuple, shapes)))
        ragged = _could_be_rows(items, kinds)
        if len(items) > 1 and (len(kinds) == 1 or ragged):
            raise ValueError(
                f"A batch is {len(items)} arrays of shape{'s' * ragged} "
                f"{arguments.listed(kinds, 3)}. If they are its rows, join them in one array. If "
                "they are its fields, choose one, as in field=0."
            )
        return items[0]
    if isinstance(field, str) or not items:
        raise TypeError(
            f"field is {field!r}, but a batch is a {type(batch).__name__}, which has no such part. "
            "Give a name for a dict, a place for a tuple, and no field for an array."
        )
    return items[arguments.integer("field", field, -len(items), len(items) - 1)]


def _could_be_rows(items: Iterable[Any], shapes: list[tuple[int, ...]]) -> bool:
    """Whether the arrays differ in their first axis, or in nothing but the size of one other."""
    if len(set(map(len, shapes))) > 1:
        return False
    varying = [axis for axis, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1]
    return 0 in varying or (
        len(varying) == 1 and len({getattr(i, "dtype", None) for i in items}) == 1
    )
