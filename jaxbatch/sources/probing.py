"""Learns what rows are like from a few of them, some of which may be bad."""

from collections.abc import Callable, Iterable
from typing import Any

from jaxbatch.sources.access import spread
from jaxbatch.sources.protocol import Fields

_PROBES, _PROBE_TRIES = 5, 65


def probe_rows(count: int) -> list[int]:
    """Returns a few evenly spaced rows, and then more to fall back on."""
    rows = [*spread(count, _PROBES).tolist(), *spread(count, _PROBE_TRIES).tolist()]
    return list(dict.fromkeys(rows))


def first_results(attempt: Callable[[Any], Fields], rows: Iterable[Any]) -> list[Fields]:
    """Returns the first few results, or raises the first error if there are none."""
    results, errors = [], []
    for row in rows:
        try:
            results.append(attempt(row))
        except Exception as error:
            errors.append(error)
        if len(results) == _PROBES:
            break
    if not results:
        errors[0].add_note(f"None of the {len(errors)} rows tried could be used.")
        raise errors[0]
    return results
