"""Opens a path, has it checked and described, and returns what `--json` prints."""

import inspect
import os
from collections.abc import Callable
from glob import glob
from typing import Any

from jaxbatch.inspection.channels import mean_and_deviation
from jaxbatch.inspection.checking import check
from jaxbatch.inspection.found import Found, Report, given
from jaxbatch.inspection.guessing import guess_kind
from jaxbatch.inspection.kinds import (
    arrays,
    blocks,
    flat_tokens,
    media,
    sequences,
    shards,
    tables,
    tars,
)
from jaxbatch.inspection.lengths import describe_lengths
from jaxbatch.inspection.loading_lines import loading_lines

VERSION = 1

_OPENERS: dict[str, Callable[..., None]] = {
    "images": media.open_pictures,
    "audio": media.open_recordings,
    "table": tables.open_table,
    "tars": tars.open_tars,
    "arrays": arrays.open_array_file,
    "sequences": sequences.open_sequences,
    "tokens": shards.open_shards,
    "flat": flat_tokens.open_flat_tokens,
    "files": blocks.open_blocks,
}
_NULL_UNLESS_KNOWN = (
    *("columns", "fields", "host_fields", "measures", "formats", "classes", "class_unit"),
    *("lengths", "buckets", "packed", "stats", "code"),
)


def make_report(
    path: str,
    kind: str | None,
    stats: bool,
    channel_axis: int | None,
    no_labels: bool,
    **options: Any,
) -> tuple[Report, Found]:
    """Takes the command's flags. It raises only for bad usage: bad data goes into the report."""
    options = given(options)
    if channel_axis is not None and not stats:
        raise ValueError("--channel-axis has no use without --stats.")
    kind = _checked_kind(path, kind, options)
    if no_labels:
        if kind not in ("sequences", "images", "audio", "table"):
            raise ValueError(f"--no-labels does not apply to {kind}. Leave it out, or pass --kind.")
        options["labels" if kind == "sequences" else "label"] = ""
    found = Found()
    report: Report = {"version": VERSION, "path": path, "kind": kind, "files": 0, "rows": 0}
    report |= dict.fromkeys(_NULL_UNLESS_KNOWN)
    with found.blaming(path):
        try:
            _OPENERS[kind](found, path, **options)
        except ImportError as error:  # not the data's fault, so not its exit status
            other = " To read the files as bytes, pass --kind files." * os.path.isdir(path)
            raise ValueError(f"{error}{other}") from None
        report |= found.facts
        if found.source is not None:
            report |= check(found)
    if report["rows"]:
        report["class_unit"] = found.class_unit if report["classes"] else None
        if found.longest_field() is not None:
            report |= describe_lengths(found.lengths(), packs=not report["formats"])
        report["code"] = loading_lines(report, found)
    if report["rows"] and stats:
        others = [name for name in report["fields"] if name != found.label]
        with found.blaming(path):
            report["stats"] = {
                name: mean_and_deviation(found, name, report["fields"][name], channel_axis)
                for name in (others if found.measured is None else found.measured)
            }
    report |= {"files": found.files, "notes": found.notes}
    for key, causes in ("skipped", found.skipped), ("faults", found.faults):
        report[key] = [{"path": file, "cause": causes[file]} for file in sorted(causes)]
    return report, found


def _checked_kind(path: str, kind: str | None, options: dict[str, Any]) -> str:
    for named in (path, options.get("labels"), options.get("mapping")):
        if named is not None and not (os.path.exists(named) or glob(named, recursive=True)):
            raise ValueError(f"{named!r} does not exist (the working folder is {os.getcwd()!r}).")
    if os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)):
        raise ValueError(f"{path!r} is a pipe or a device. Name a file or a folder.")
    if kind is None and os.path.isfile(path) and blocks.is_text(path):
        raise ValueError(f"{path!r} is a corpus. {blocks.PREPARE} Then inspect OUT.")
    if kind is None:
        kind = guess_kind(path, "dtype" in options)
        if kind in ("images", "audio") and options.get("label") == "extension":
            kind = "files"  # the formats are the classes, so the bytes are the data
    if kind == "arrays" and not os.path.isfile(path):
        raise ValueError(f"{path!r} is not a file. Name one .npy, .npz or HDF5 file.")
    if kind in ("sequences", "files") and not os.path.exists(path):
        raise ValueError(f"{path!r} is a pattern, which {kind} may not be. Name a folder.")
    for name in options:
        if name not in inspect.signature(_OPENERS[kind]).parameters:
            flag = name.replace("_", "-")
            raise ValueError(f"--{flag} does not apply to {kind}. Leave it out, or pass --kind.")
    return kind
