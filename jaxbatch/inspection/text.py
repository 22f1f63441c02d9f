"""Opens plain text files, and writes the lines that tokenize any source of text."""

import numpy as np

from jaxbatch.errors import DataError
from jaxbatch.formats.text.examples import texts_of, usual_fields
from jaxbatch.inspection.dataset import Dataset, Report, call_of
from jaxbatch.inspection.media import open_files
from jaxbatch.sources.files import Files

_PATTERN = "*.txt"
_FOR_TEXT, _FOR_CHATS = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"


def open_text(data: Dataset, path: str, label: str | None = None) -> None:
    """Opens `.txt` files, each of which is a document. `label` is `""` for `--no-labels`."""
    label = open_files(data, path, label, pattern=_PATTERN)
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
    found = usual_fields(row)
    if len(found) != 1 or any(field["shape"] for field in report["fields"].values()):
        return []
    field = np.atleast_1d(found[0])[0]
    try:
        texts_of([row.get(field)])
        tokenizer = _FOR_CHATS if field == "messages" else _FOR_TEXT
    except DataError:
        if field not in ("messages", "conversations", "completion", "chosen"):
            return []
        tokenizer = _FOR_CHATS
    options = "batch_size=8, pack=1024, too_long='split', transform=jb.lm_inputs"
    if data.label or field == "chosen":
        options = f"batch_size={min(32, report['rows'])}, max_width=512, too_long='truncate'"
    return [
        f"source = jb.tokenize(source, {tokenizer!r})  # or your own model's tokenizer",
        f"loader = jb.Loader(source, {options})",
    ]
