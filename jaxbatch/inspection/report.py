"""Opens a path, has it checked and described, and returns what `--json` prints."""

import functools
import os
from collections.abc import Callable
from glob import glob
from typing import Any, NamedTuple

import numpy as np

from jaxbatch.formats.arrays.zarr_arrays import is_zarr_store
from jaxbatch.inspection import checking, media, sequences, tables, text, tokens
from jaxbatch.inspection.dataset import Dataset, Report, given
from jaxbatch.inspection.recognition import guess_kind

VERSION = 1


class _Kind(NamedTuple):
    """The function that opens a kind of data, and the flags that it takes."""

    open: Callable[..., None]
    flags: tuple[str, ...] = ()


_CSV_FLAGS = ("separator", "decimal", "skip_lines", "names", "encoding", "quoted")
_FRAME_LABEL_FLAGS = ("labels", "mapping", "tolerance", "skip_lines", "encoding")
_KINDS = {
    "images": _Kind(functools.partial(media.open_media, "images"), ("label", "no_labels")),
    "audio": _Kind(functools.partial(media.open_media, "audio"), ("label", "no_labels")),
    "table": _Kind(tables.open_table, ("fields", "label", "no_labels", *_CSV_FLAGS)),
    "records": _Kind(tables.open_records, ("fields", "label", "split")),
    "tars": _Kind(media.open_tars),
    "text": _Kind(text.open_text, ("label", "no_labels")),
    "arrays": _Kind(tables.open_arrays, ("fields", "label")),
    "sequences": _Kind(
        sequences.open_sequences, ("axis", "label", "no_labels", *_FRAME_LABEL_FLAGS)
    ),
    "tokens": _Kind(tokens.open_shards),
    "flat": _Kind(tokens.open_flat_tokens, ("dtype",)),
    "files": _Kind(media.open_blocks, ("label",)),
}
_NULL_UNLESS_KNOWN = (
    *("columns", "fields", "host_fields", "measures", "formats", "classes", "class_unit"),
    *("lengths", "buckets", "packed", "stats", "code"),
)


def make_report(
    path: str, kind: str | None, stats: bool, channel_axis: int | None, **flags: Any
) -> tuple[Report, Dataset]:
    """Takes the command's flags. It raises only for bad usage: bad data goes into the report."""
    options = given(**flags | {"no_labels": flags["no_labels"] or None})
    if channel_axis is not None and not stats:
        raise ValueError("--channel-axis has no use without --stats.")
    kind = _checked_kind(path, kind, options)
    if options.pop("no_labels", False):
        options["labels" if kind == "sequences" else "label"] = ""
    data = Dataset()
    report: Report = {"version": VERSION, "path": path, "kind": kind, "files": 0, "rows": 0}
    report |= dict.fromkeys(_NULL_UNLESS_KNOWN)
    with data.blaming(path):
        try:
            _KINDS[kind].open(data, path, **options)
        except ImportError as error:  # not the data's fault, so not its exit status
            other = " To read the files as bytes, pass --kind files." * os.path.isdir(path)
            raise ValueError(f"{error}{other}") from None
        report |= data.facts
        if data.source is not None:
            report |= checking.check(data)
    if report["rows"]:
        report["class_unit"] = data.class_unit if report["classes"] else None
        if lengths := data.lengths():
            report |= checking.describe_lengths(
                next(iter(lengths.values())), packs=not report["formats"]
            )
        report["code"] = _loading_lines(report, data, lengths)
    if report["rows"] and stats:
        others = [name for name in report["fields"] if name != data.label]
        with data.blaming(path):
            report["stats"] = {
                name: checking.mean_and_deviation(data, name, report["fields"][name], channel_axis)
                for name in (others if data.stats_fields is None else data.stats_fields)
            }
    report |= {"files": data.file_count, "notes": data.notes}
    for key, causes in ("skipped", data.skipped), ("faults", data.faults):
        report[key] = [{"path": file, "cause": causes[file]} for file in sorted(causes)]
    return report, data


def _checked_kind(path: str, kind: str | None, options: dict[str, Any]) -> str:
    """Returns the kind that was given or is recognised, if the path and the flags suit it."""
    for named in (path, options.get("labels"), options.get("mapping")):
        if named is not None and not (os.path.exists(named) or glob(named, recursive=True)):
            raise ValueError(f"{named!r} does not exist (the working folder is {os.getcwd()!r}).")
    if os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)):
        raise ValueError(f"{path!r} is a pipe or a device. Name a file or a folder.")
    label = "" if "no_labels" in options else options.get("label")
    kind = kind or guess_kind(path, label, "dtype" in options)
    if kind == "arrays" and not (os.path.isfile(path) or is_zarr_store(path)):
        raise ValueError(f"{path!r} is not a file. Name one .npy, .npz or HDF5 file or Zarr store.")
    if kind in ("sequences", "files") and not os.path.exists(path):
        raise ValueError(f"{path!r} is a pattern, which {kind} may not be. Name a folder.")
    for name in options:
        if name not in _KINDS[kind].flags:
            flag = name.replace("_", "-")
            raise ValueError(f"--{flag} does not apply to {kind}. Leave it out, or pass --kind.")
    return kind


def _loading_lines(report: Report, data: Dataset, lengths: dict[str, np.ndarray]) -> list[str]:
    """Returns the lines to paste, and adds a note for whatever they leave to the user."""
    lines = ["import jaxbatch as jb", f"source = {data.call}"]
    if tokenizing := text.tokenizing_lines(report, data):
        return lines + tokenizing
    if report["host_fields"] and report["fields"].keys() <= {data.label}:
        data.notes.append(
            "Batches hold only numbers. To make some of the rest, use jb.map_rows, or jb.tokenize "
            "with field= for text."
        )
    if not report["fields"]:
        return lines
    size, remark = min(32, report["rows"]), ""
    options, longest = f"batch_size={size}", next(iter(lengths), "")
    if any((own != lengths[longest]).any() for own in lengths.values()):
        data.notes.append(f"The fields differ in length. The figures are for {longest!r}.")
    elif lengths:
        entry = checking.advised(report["buckets"])
        options += f", buckets={entry['buckets']}"
        padding = checking.padding_in_batches(lengths[longest], entry["widths"], size)
        remark = f"  # {padding:.0%} padding"
    if "mlm_targets" in report["fields"]:
        options += ", transform=jb.mlm_inputs"
    elif report["kind"] == "tokens":
        data.notes.append("No masks are stored. To train on new ones, use jb.mask_tokens.")
    elif report["kind"] == "flat":
        options += ", transform=jb.lm_inputs"
    return [*lines, f"loader = jb.Loader(source, {options}){remark}"]
