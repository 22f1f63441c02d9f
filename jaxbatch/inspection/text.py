"""Opens plain text files, and writes the lines that tokenize any source of text."""

import os

import numpy as np

from jaxbatch.errors import DataError
from jaxbatch.formats.text.examples import CHATS, MOST_TEXT, SYSTEM, texts_of, usual_fields
from jaxbatch.inspection.dataset import Dataset, Report, call_of
from jaxbatch.inspection.media import open_files
from jaxbatch.sources.files import Files, check_documents_of_one_split

_PATTERN = "*.txt"
_FOR_TEXT, _FOR_CHATS = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"


def open_text(data: Dataset, path: str, label: str | None = None) -> None:
    """Opens `.txt` files, each of which is a document. `label` is `""` for `--no-labels`."""
    label = open_files(data, path, label, pattern=_PATTERN)
    try:
        check_documents_of_one_split(data.source)
    except DataError as error:
        raise ValueError(str(error)) from None  # which is bad usage, not bad data
    if large := [own.path for own in data.files if os.path.getsize(own.path) > MOST_TEXT]:
        raise ValueError(
            f"{large[0]!r} is too large to tokenize as one document. Run: jaxbatch prepare PATH "
            "OUT --tokenizer NAME --flat. Then inspect OUT."
        )
    data.call = call_of(Files, repr(path), pattern=_PATTERN, label=label)
    data.bad_rows = np.ones(len(data.source), bool)
    for file, (row,), _ in data.files:
        with data.blaming(file):
            content = data.source[row]["data"]
            try:
                texts_of([content])
            except DataError as error:
                raise DataError(f"{file!r} cannot be used: {error} Save it as UTF-8.") from None
            data.bad_rows[row] = False


def tokenizing_lines(report: Report, data: Dataset) -> list[str]:
    """Returns the lines from `source` to a loader of tokens, if the rows are text or chats."""
    row = data.source[int(next(data.reads(data.files[0]))[0][0])]
    found = ["data"] if report["kind"] == "text" else usual_fields(row)
    if len(found) != 1 or any(field["shape"] for field in report["fields"].values()):
        return []
    field = np.atleast_1d(found[0])[0]
    try:
        texts_of([row.get(field)])
        tokenizer = _FOR_CHATS if field in CHATS else _FOR_TEXT
    except DataError:
        if field not in (*CHATS, "completion", "chosen"):
            return []
        tokenizer = _FOR_CHATS
    if tokenizer == _FOR_CHATS and SYSTEM in row:
        data.notes.append("To tokenize the chats, leave out 'system' or move it into them.")
        return []
    data.notes.append("Nothing was tokenized, so a row that jb.tokenize refuses shows only then.")
    options = "batch_size=8, pack=1024, too_long='split', transform=jb.lm_inputs"
    if data.label or field == "chosen":
        options = f"batch_size={min(32, report['rows'])}, max_width=512, too_long='truncate'"
    elif report["fields"]:
        data.notes.append("The lines are for a language model, whose inputs lack the other fields.")
    return [
        f"source = jb.tokenize(source, {tokenizer!r})  # or your own model's tokenizer",
        f"loader = jb.Loader(source, {options})",
    ]
