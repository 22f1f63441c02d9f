"""`jaxbatch inspect`: its flags, and where its report goes."""

import argparse
import sys
from typing import Any

from jaxbatch.errors import DataError
from jaxbatch.terminal import show

_KINDS = (
    *("images", "audio", "table", "records", "tars", "text"),
    *("arrays", "sequences", "tokens", "flat", "files"),
)


def add_parser(commands: Any) -> None:
    parser: argparse.ArgumentParser = commands.add_parser(
        "inspect",
        usage="%(prog)s PATH [options]",
        help="check and describe a data set, and print the lines that load it",
        description="Reads all of a data set, lists every bad file, describes the rest, and prints "
        "the lines that load it.",
        epilog="Exit status: 0 when clean, 1 for bad data, 2 for bad usage.",
    )
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("path", metavar="PATH", help="a folder, a file or a quoted pattern")
    add("--kind", choices=_KINDS, help="(default: a guess)")
    add("--stats", action="store_true", help="add the exact mean and deviation")
    add("--channel-axis", type=int, metavar="N", help="a batch's axis of channels, for --stats")
    add("--json", action="store_true", help="print the report as JSON, for scripts")
    add("--plot", metavar="FILE.png", help="draw the lengths, the classes or a contact sheet")
    add("--fields", nargs="+", metavar="NAME", help="the arrays or columns to use (default: all)")
    add("--label", metavar="NAME", help="the array or column of classes, or folder or extension")
    add("--no-labels", action="store_true", help="guess no labels for sequences, media or a table")
    add("--split", metavar="NAME", help="that of a TFDS folder (default: train)")
    add("--encoding", metavar="NAME", help="that of CSV and label files (default: UTF-8)")
    add = parser.add_argument_group("sequences, one in each .npy file").add_argument
    add("--axis", type=int, metavar="N", help="the files' time axis (default: the one that varies)")
    add("--labels", metavar="FOLDER", help="frame labels (default: groundTruth/ beside the folder)")
    add("--mapping", metavar="FILE", help="'id name' lines (default: mapping.txt beside labels)")
    add("--tolerance", type=int, metavar="N", help="frames by which labels may differ (default: 8)")
    add = parser.add_argument_group("CSV files, where the guesses do not do").add_argument
    add("--separator", metavar="CHAR", help="the character between cells")
    add("--decimal", metavar="CHAR", help="the decimal mark")
    add("--skip-lines", type=int, metavar="N", help="the lines above the header")
    add("--names", nargs="+", metavar="NAME", help="the columns of a file without a header")
    add("--quoted", action=argparse.BooleanOptionalAction, help="whether quotes enclose cells")
    add = parser.add_argument_group("flat token files").add_argument
    add("--dtype", metavar="TYPE", help="that of a file without a header, such as uint16")


def run(json: bool, plot: str | None, **options: Any) -> None:
    from jaxbatch.inspection import drawing, wording
    from jaxbatch.inspection.report import make_report

    if plot is not None:
        drawing.check_possible(plot)  # before the long read
    report, data = make_report(**options)
    show(wording.as_json(report) if json else wording.as_text(report), sys.stdout)
    if plot is not None and report["rows"]:
        drawing.draw(plot, report, data)
    if count := len(report["faults"]):
        raise DataError(f"{wording.counted(count, 'bad file')} in {options['path']!r}.")
