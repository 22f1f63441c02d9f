"""`jaxbatch prepare`: the options of `jb.prepare` as flags, and its closing summary."""

import argparse
from typing import Any

from jaxbatch.corpus import recipe
from jaxbatch.corpus.recipe import Recipe
from jaxbatch.terminal import escaped

# A flag's default, whose type is the flag's too, and its help.
_NUMBERS: dict[str, dict[str, tuple[float, str]]] = {
    "corpus": {
        "--epochs": (1, "training shards to write, each with its own cells and masks"),
        "--seed": (0, "decides the dev split, cells, contexts and masks"),
        "--dev-share": (recipe.DEV_SHARE, "each record's chance of going to dev"),
        "--max-bad-share": (recipe.MAX_BAD_SHARE, "stop if a larger share of the records is bad"),
    },
    "instances": {
        "--max-length": (Recipe.max_length, "tokens in an instance"),
        "--max-cell": (Recipe.max_cell, "tokens in a cell's value"),
    },
    "masks": {
        "--mask-rate": (Recipe.mask_rate, "share of the context or text to mask"),
        "--column-mask-rate": (Recipe.column_mask_rate, "share of the columns to mask"),
        "--max-predictions": (Recipe.max_predictions, "masked tokens in an instance"),
    },
    "running": {
        "--workers": (1, "processes to tokenize in"),
        "--rank": (0, "this job's number in a job array, from 0"),
        "--world-size": (1, "jobs in the array"),
    },
}


def add_parser(commands: Any) -> None:
    parser: argparse.ArgumentParser = commands.add_parser(
        "prepare",
        usage="%(prog)s INPUT [INPUT ...] OUT --tokenizer NAME_OR_FILE [options]",
        help="tokenize a corpus into masked-LM shards or flat token files",
        description="Turns tables or text into HDF5 shards for masked-LM training or, with --flat, "
        "text into token files for causal models. A rerun keeps the files "
        "that were finished with the same corpus and settings.",
        epilog="Exit status: 0 when done, 1 for bad data or a failed write, 2 for bad usage.",
    )
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="text, JSON, tables, or folders of them")
    add("out", metavar="OUT", help="the folder for config.json, train/ and dev/")
    add(
        "--tokenizer",
        required=True,
        metavar="NAME_OR_FILE",
        help="a tokenizer.json, or a name on the Hugging Face Hub",
    )
    flat = parser.add_argument_group("flat token files").add_argument
    flat("--flat", action="store_true", help="write documents end to end, for jb.TokenFile")
    flat("--eos", metavar="TOKEN", help="ends each document (default: the tokenizer's own)")
    groups = {title: parser.add_argument_group(title) for title in _NUMBERS}
    for title, flags in _NUMBERS.items():
        for flag, (default, text) in flags.items():
            groups[title].add_argument(
                flag,
                type=type(default),
                default=default,
                metavar="N" if isinstance(default, int) else "SHARE",
                help=f"{text} (default: {default})",
            )
    groups["corpus"].add_argument(
        "--format",
        choices=recipe.FORMATS,
        default="auto",
        help="what a record is (default: by each file's name and first line)",
    )
    groups["corpus"].add_argument(
        "--column", default="text", metavar="NAME", help="the text's key or column (default: text)"
    )
    groups["corpus"].add_argument(
        "--encoding", metavar="NAME", help="of files without a byte-order mark (default: utf-8)"
    )
    groups["instances"].add_argument(
        "--max-context",
        type=int,
        metavar="N",
        help="tokens in a table's context (default: half of --max-length)",
    )
    groups["instances"].add_argument(
        "--context",
        choices=recipe.CONTEXTS,
        default=Recipe.context,
        help="the tokens nearest a table (default), or an instance for each window of sentences",
    )
    groups["masks"].add_argument(
        "--no-masks", dest="masks", action="store_false", help="store none, to mask on the device"
    )
    groups["running"].add_argument(
        "--no-progress", dest="progress", action="store_false", help="show no bar on a terminal"
    )


def run(**options: Any) -> None:
    from jaxbatch.corpus.prepare import prepare

    summary = prepare(**options)
    unit = "documents" if options["flat"] else "instances"
    for shard in summary.shards:
        verb = "Kept" if shard.reused else "Wrote"
        path = escaped(str(shard.path))
        print(f"{verb} {path}: {shard.instances:,} {unit}, {shard.tokens:,} tokens")
    print(f"Records: {summary.records:,}, of which bad and skipped: {summary.bad_records:,}")
