"""Finds the rows to blame for a failed read, and masks them or raises."""

import errno
import socket
import sys
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Int64

from jaxbatch.columns.ragged import joined
from jaxbatch.errors import SourceError
from jaxbatch.plan.shapes import Widths
from jaxbatch.plan.slots import Slots
from jaxbatch.read.collation import Collated, Collator
from jaxbatch.sources.core.protocol import Fields

Cells = Int64[np.ndarray, "n 2"]  # each is a slot and a segment

# What says that the store or the machine is at fault, whichever row was being read.
_OUTAGES = (ConnectionError, TimeoutError, socket.gaierror, MemoryError, SourceError)
_OUTAGE_CODES = {
    *(errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH, errno.ENOTCONN),
    *(errno.ESTALE, errno.ENODEV, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC),
}
_MOST_CAUSES = 16


class RowError(NamedTuple):
    """A row that `on_error="mask"` made invalid, and the first step at which it did."""

    row: int
    step: int
    message: str


def salvage(
    collator: Collator, step: int, slots: Slots, widths: Widths, failure: Exception, mask: bool
) -> tuple[Collated, tuple[RowError, ...]]:
    """Reads the slots again in parts, after `failure`. With `mask`, the bad rows are left out."""
    if isinstance(failure, MemoryError | SourceError):
        raise failure
    parts, errors, lost = [], [], np.zeros(slots.rows.shape, bool)
    for cells, outcome in _halving(collator, slots, np.argwhere(slots.rows >= 0), widths, failure):
        if mask and isinstance(outcome, Exception) and not _is_outage(outcome):
            outcome = _attempt(collator, slots, cells, widths, is_retry=True)
        if not isinstance(outcome, Exception):
            parts.append(outcome)
            continue
        row = int(slots.rows[tuple(cells[0])])
        if (outage := _is_outage(outcome)) or not mask:
            advice = 'With on_error="mask", rows that cannot be read are skipped.'
            advice = "The fault is not the row's, so it is never masked." if outage else advice
            outcome.add_note(f"This is row {row}, at step {step}. {advice}")
            raise outcome
        errors.append(RowError(row, step, f"{type(outcome).__name__}: {outcome}"))
        lost[tuple(cells[0])] = True
    if not mask:
        failure.add_note(f"This happened at step {step}, though no one row is to blame.")
        raise failure
    return collator.collate(joined(parts), slots.without(lost), widths), tuple(errors)


def _halving(
    collator: Collator, slots: Slots, cells: Cells, widths: Widths, failure: Exception
) -> Iterator[tuple[Cells, Fields | Exception]]:
    """Halves the cells whose read failed, until each is read or is alone in failing."""
    if len(cells) == 1:
        yield cells, failure
        return
    for half in np.array_split(cells, 2):
        outcome = _attempt(collator, slots, half, widths)
        if isinstance(outcome, SourceError):
            raise outcome
        if isinstance(outcome, Exception):
            yield from _halving(collator, slots, half, widths, outcome)
        else:
            yield half, outcome


def _attempt(
    collator: Collator, slots: Slots, cells: Cells, widths: Widths, is_retry: bool = False
) -> Fields | Exception:
    places, at = np.unique(cells[:, 0], return_inverse=True)
    others = np.ones((len(places), slots.rows.shape[1]), bool)
    others[at, cells[:, 1]] = False
    some = slots.take(places).without(others)
    try:
        fields = collator.fetch(some, is_retry)
        collator.collate(fields, some, widths)  # for its checks
    except Exception as error:
        return error
    return fields


def _is_outage(error: BaseException) -> bool:
    """Looks at an error's causes too, since libraries wrap those of the network."""
    if isinstance(error, ImportError):  # as a cause, it only shows that a fallback was taken
        return True
    cause: BaseException | None = error
    for _ in range(_MOST_CAUSES):
        if cause is None or cause is sys.exception():  # which the loader's caller is handling
            break
        if isinstance(cause, _OUTAGES) or getattr(cause, "errno", None) in _OUTAGE_CODES:
            return True
        cause = cause.__cause__ or (None if cause.__suppress_context__ else cause.__context__)
    return False
