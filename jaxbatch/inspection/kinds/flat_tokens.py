"""Flat files of token ids."""

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxbatch.errors import DataError
from jaxbatch.formats.token_files import find_tokens
from jaxbatch.inspection.found import Found, call_of, end_to_end
from jaxbatch.sources.token_file import TokenFile
from jaxbatch.storage.finding import find_files
from jaxbatch.storage.listing import File
from jaxbatch.storage.stored_file import StoredFile

_LENGTH = 1024


def open_flat_tokens(found: Found, path: str, dtype: str | None = None) -> None:
    if is_prepared(path):
        path = os.path.join(path, "train")
        found.notes.append("Only train/ was checked.")
    path = re.sub(r"\.idx$", ".bin", path)
    files = find_files(path, suffixes=(".bin", ".npy"), never_joined=(".bin", ".npy")).files
    if dtype is None and (bare := next(filter(_has_no_header, files), None)):
        raise ValueError(
            f"Nothing gives the type of the tokens in {bare.path!r}. Pass --dtype uint16, uint32 "
            "or int64, whichever it was saved as."
        )
    paths = [file.path for file in files if not file.path.endswith(".idx")]
    found.files, found.measured = len(paths), []
    good = found.good_files(paths, lambda one: TokenFile(one, _LENGTH, dtype=dtype))
    if not good:
        return
    try:
        whole = TokenFile(good if found.faults else path, _LENGTH, dtype=dtype)
    except DataError as error:  # each file is good, so the folder mixes splits
        raise ValueError(str(error)) from None
    length = min(_LENGTH, int(whole.token_counts.max()) - 1)
    found.source = TokenFile(good, length, dtype=dtype, cache_bytes=0)
    found.call = call_of(TokenFile, repr(path), length, dtype=dtype)
    found.parts = end_to_end(good, found.source.runs("file")[1])
    total = int(whole.token_counts.sum())
    found.notes.append(f"There are {total:,} tokens. Change {length} to your model's length.")


def is_prepared(path: str) -> bool:
    return any(Path(path).glob("train/part_*.shard*.npy"))


def seem_tokens(files: Sequence[File]) -> bool:
    """Whether `.bin` files have an index or a header, or are named as nanoGPT's are."""
    if any(Path(file.name).name in ("train.bin", "val.bin") for file in files):
        return True
    with contextlib.suppress(DataError):
        return bool(find_tokens(files[0].stored, None, None))
    return any(file.name.endswith(".idx") for file in files)


def _has_no_header(file: StoredFile) -> bool:
    """Only such a file can be taken for single bytes."""
    try:
        find_tokens(file, None, None)
    except DataError:
        with contextlib.suppress(DataError):
            find_tokens(file, np.dtype(np.uint8), None)
            return not file.path.endswith(".idx")
    return False
