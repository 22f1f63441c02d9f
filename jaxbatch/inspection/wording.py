"""Puts a report into lines of text or of JSON."""

import collections
import json
from collections.abc import Iterator

from jaxbatch.inspection.dataset import Report

_KINDS = {
    "sequences": "a folder of .npy sequences",
    "files": "files, read as blocks",
    "tokens": "token shards",
    "arrays": "an array file",
    "images": "pictures",
    "audio": "recordings",
    "table": "a table",
    "flat": "flat token files",
    "records": "records of tf.train.Example",
    "tars": "tar shards",
    "text": "plain text files",
}
_ONLY_BYTES = "Every file can be read as bytes. None was decoded, so its content is not checked."
_MOST_CLASSES, _MOST_CHANNELS = 20, 8


def as_json(report: Report) -> list[str]:
    return json.dumps(report, indent=2, allow_nan=False).splitlines()


def as_text(report: Report) -> Iterator[str]:
    yield f"{report['path']}: {_KINDS[report['kind']]}"
    rows = counted(report["rows"], "good row" if report["faults"] else "row")
    yield f"{counted(report['files'], 'file')}, {rows}"
    yield from report["notes"]
    for title, lines in _sections(report):
        if lines:
            yield from ["", title, *(f"  {line}" for line in lines)]
    if not report["faults"]:
        yield from ["", _ONLY_BYTES if report["kind"] == "files" else "No bad files."]
    if report["code"]:
        when = "Once the bad files are fixed, load" if report["faults"] else "Load"
        yield from ["", f"{when} it with:", "", *report["code"]]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def class_name(entry: Report) -> str:
    number, name = str(entry["id"]), entry["name"]
    return number if name is None else f"{number} {name!r}"


def _sections(report: Report) -> Iterator[tuple[str, list[str]]]:
    columns = [
        [c["name"], c["type"], counted(c["nulls"], "null") if c["nulls"] else ""]
        for c in report["columns"] or ()
    ]
    yield "Columns", _table(columns, "<<>")
    fields = [
        [name, field["dtype"], str(tuple(field["shape"])).replace("None", "T")]
        for name, field in (report["fields"] or {}).items()
    ]
    yield "Fields", _table(fields, "<<<")
    if report["host_fields"]:
        yield "Host fields, which batches leave out", [", ".join(report["host_fields"])]
    measures = (report["measures"] or {}).items()
    yield "Sizes", _table([[name, _spread(values, 2)] for name, values in measures], "<<")
    yield "Formats", _table([[n, f"{c:,}"] for n, c in (report["formats"] or {}).items()], "<>")
    if classes := report["classes"]:
        total = max(sum(entry["count"] for entry in classes), 1)
        rows = [[class_name(c), f"{c['count']:,}", f"{c['count'] / total:.1%}"] for c in classes]
        lines = _table(rows[:_MOST_CLASSES], "<>>")
        if rest := [entry["count"] for entry in classes[_MOST_CLASSES:]]:
            lines.append(f"and {len(rest):,} more, with {min(rest):,} to {max(rest):,} each")
        yield f"Classes, in {report['class_unit']}", lines
    if report["lengths"]:
        yield "Lengths", [_spread(report["lengths"], 1)]
        rows = [
            [f"buckets={b['buckets']}", f"{b['padding']:.1%}", f"widths {b['widths']}"]
            for b in report["buckets"]
        ]
        if report["packed"]:
            width, count, padding = report["packed"].values()
            rows.append([f"pack={width}", f"{padding:.1%}", counted(count, "row")])
        yield "Padding, as a share of all cells", _table(rows, "<><")
    for name, stats in (report["stats"] or {}).items():
        if stats is not None:
            axis = stats["channel_axis"]
            over = "over all values" if axis is None else f"for each channel on batch axis {axis}"
            yield f"{name}, {over}", [f"{key:4} {_figures(stats[key])}" for key in ("mean", "std")]
    reasons = collections.Counter(entry["cause"].split(" '")[0] for entry in report["skipped"])
    reasons["the same as another"] = reasons.pop("the same as", 0)
    yield "Left out", [f"{count:,} {why}" for why, count in reasons.most_common() if count]
    yield "Bad files", [fault["cause"] for fault in report["faults"]]


def _spread(values: Report, digits: int) -> str:
    return ", ".join(f"{name} {round(value, digits):,}" for name, value in values.items())


def _figures(values: list[float]) -> str:
    more = f" and {len(values) - _MOST_CHANNELS:,} more" if len(values) > _MOST_CHANNELS else ""
    return ", ".join(f"{value:.7g}" for value in values[:_MOST_CHANNELS]) + more


def _table(rows: list[list[str]], sides: str) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = (zip(row, sides, widths, strict=True) for row in rows)
    return ["  ".join(f"{c:{side}{width}}" for c, side, width in row).rstrip() for row in cells]
