"""Reads and casts every row as a loader would, and counts the classes."""

import collections

import numpy as np

from jaxbatch.casting import is_numeric
from jaxbatch.device.dtypes import device_dtype
from jaxbatch.errors import DataError
from jaxbatch.inspection.found import FileRows, Found, Report, values_of
from jaxbatch.limits import usable_cores
from jaxbatch.progress import Progress
from jaxbatch.read.schema import cast
from jaxbatch.threads import thread_map

MAX_CLASSES = 100_000
_FILES_AT_A_TIME = 1024  # each has its own count of classes until they are added up

Counts = collections.Counter[int]


def check(found: Found) -> Report:
    """Keeps the good files in `found.parts`, and returns their rows, fields and classes."""
    description, good, classes = found.source.description, [], Counts()
    decodes = not description.exact
    with Progress(total=description.size, desc="Checking", unit=" rows") as bar:
        for start in range(0, len(found.parts), _FILES_AT_A_TIME):
            parts = found.parts[start : start + _FILES_AT_A_TIME]
            results = thread_map(
                lambda part: _check_file(found, part, bar), parts, usable_cores() if decodes else 1
            )
            for part, (rows, counts) in zip(parts, results, strict=True):
                if rows and part.described:
                    good.append((part, rows))
                    classes.update(counts)
    found.parts = [part for part, _ in good]
    if not good:
        return {}
    _, sample = next(found.reads(found.parts[0]))
    numeric = {name: field for name, field in sample.items() if is_numeric(field.dtype)}
    names = dict(enumerate(description.classes or ()))
    ids = sorted({*classes, *(number for number, name in names.items() if name is not None)})
    listed = [{"id": i, "name": _text(names.get(i)), "count": classes[i]} for i in ids]
    return {
        "rows": sum(rows for _, rows in good),
        "fields": {
            name: {"shape": list(field.shape[1:]), "dtype": field.dtype.name}
            for name, field in numeric.items()
        },
        "host_fields": sorted({*sample, *found.facts.get("host_fields", ())} - {*numeric}),
        "classes": listed if found.label and 0 < len(ids) <= MAX_CLASSES else None,
    }


def _check_file(found: Found, part: FileRows, bar: Progress) -> tuple[int, Counts]:
    """Returns the rows and the classes of a good file, and none of a bad one."""
    total, counts = 0, Counts()
    with found.blaming(part.path):
        for rows, fields in found.reads(part):
            values = {n: values_of(f) for n, f in fields.items() if is_numeric(f.dtype)}
            for name, own in values.items():
                _check_values(name, own, part.path)
            if found.label is not None and len(counts) <= MAX_CLASSES:
                seen, times = np.unique(values[found.label], return_counts=True)
                counts.update(dict(zip(map(int, seen), times.tolist(), strict=True)))
            total += len(rows)
            bar.update(len(rows))
        return total, counts
    return 0, Counts()


def _check_values(name: str, values: np.ndarray, path: str) -> None:
    try:
        values = cast(name, values, device_dtype(values.dtype))
    except DataError as error:
        raise DataError(f"In {path!r}: {error}") from None
    if values.dtype.kind not in "biu" and not np.isfinite(values).all():
        raise DataError(f"{path!r} has NaN or an infinity in {name!r}. Replace such values.")


def _text(name: object) -> str | None:
    """A table's classes may be numbers, and the report's are text."""
    return None if name is None else str(name)
