"""Reads what a folder from `prepare` says of its files: their tokenizer, and if all are there."""

import contextlib
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import h5py

from jaxbatch.errors import DataError, SourceError
from jaxbatch.storage.listing import find_file
from jaxbatch.storage.remote import stamp_of
from jaxbatch.storage.stored_file import StoredFile

_NAME = re.compile(r"(?P<stem>epoch_\d+|part_\d+)\.shard(?P<rank>\d+)\.(?:h5|npy)")
_BELOW_ROOT = rf"(?<=[^/][/\\])(train|dev)[/\\]{_NAME.pattern}$"


class TokenizerHashes(NamedTuple):
    """What a `config.json` says of its tokenizer.

    Attributes:
        saved: The hash of its JSON, which differs if it was only saved in another way.
        vocabulary: The hash of its ids and their tokens, which versions 1 and 2 lack.
    """

    saved: str
    vocabulary: str | None


def tokenizers_of(files: Sequence[StoredFile]) -> dict[str, TokenizerHashes]:
    """Returns the tokenizer of the files that `prepare` wrote, by their `config.json`."""
    local = (f.path for f in files if not f.is_remote)
    maybe = (p for p in local if _NAME.fullmatch(os.path.basename(p)) or os.path.islink(p))
    targets = map(find_file, map(os.path.realpath, maybe))  # a link hides the folder above them
    prepared = (f for f in (*files, *targets) if _NAME.fullmatch(os.path.basename(f.path)))
    found = {}
    for file in {os.path.dirname(file.path): file for file in prepared}.values():
        if config := file_beside(file, _BELOW_ROOT, "config.json"):
            text = config.read(0, config.size)
            with contextlib.suppress(ValueError, LookupError, TypeError):  # another program's
                entries = json.loads(text)
                hashes = entries["tokenizer_sha256"], entries.get("vocabulary_sha256")
                found[config.path] = TokenizerHashes(*hashes)
    check_one_tokenizer(found)
    return found


def check_one_tokenizer(tokenizers: Mapping[str, TokenizerHashes]) -> None:
    """Raises unless all have one vocabulary or, where that is not known, one saved form."""
    by_vocabulary = all(own.vocabulary for own in tokenizers.values())
    paths = {own.vocabulary if by_vocabulary else own.saved: p for p, own in tokenizers.items()}
    if len(paths) > 1:
        one, other, *_ = paths.values()
        raise SourceError(
            f"{one!r} and {other!r} name different tokenizers, so one id would stand for two "
            "tokens. Prepare both with one tokenizer. If their ids do mean the same, remove "
            '"tokenizer_sha256" from one of those files.'
        )


def file_beside(file: StoredFile, ending: str, replacement: str) -> StoredFile | None:
    """Returns the file whose path is this one's with the pattern `ending` replaced, if any."""
    path, changed = re.subn(ending, replacement, file.path)
    if file.store is None:
        return find_file(path) if changed and os.path.isfile(path) else None
    location, moved = re.subn(ending, replacement, file.location)
    if changed and moved:  # a signed URL is good for one object only
        with contextlib.suppress(DataError):  # a bucket may answer "forbidden" for "not found"
            stamp = stamp_of(file.store.info(location, path))
            return StoredFile(path, stamp, store=file.store, location=location)
    return None


def check_finished(given: Iterable[str], files: Iterable[StoredFile]) -> None:
    """Raises if a local folder or a pattern would give only a part of a corpus.

    A file that is `given` by its own path is whole, and is taken as it is.
    """
    named = set(map(os.path.abspath, given))
    found = (Path(f.path) for f in files if not f.is_remote and f.path not in named)
    examples = {path.parent: path for path in found if _NAME.fullmatch(path.name)}
    examples |= {f.resolve(): f.resolve() / path.name for f, path in examples.items()}
    for folder, example in examples.items():
        splits = [folder.parent / "train", folder.parent / "dev"]
        if folder in splits and all(map(Path.is_dir, splits)) and (sign := _unfinished(example)):
            raise DataError(
                f"jaxbatch prepare has not finished {str(folder.parent)!r}: {sign}. Wait for it, "
                "or run it again to resume. To read only what is there, give a list of the files."
            )


def _unfinished(example: Path) -> str | None:
    """Returns what shows that the run which wrote this file is not finished."""
    folder, is_flat = example.parent, example.suffix == ".npy"
    try:
        config = json.loads((folder.parent / "config.json").read_bytes())
        jobs = min(int(config["world_size"]), int(config["records"]))
        is_array = "fingerprint" in config and 1 < jobs == config["world_size"]
    except FileNotFoundError:
        return "there is no config.json, which it writes last" if _has_note(example) else None
    except (OSError, ValueError, LookupError, TypeError):  # another program's
        return None
    if not is_array:
        return None
    # In a job array, the first job to end writes config.json.
    if is_flat and (open_file := next(folder.glob(".part_*.npy.*.tmp"), None)):
        return f"{open_file.name!r} is still being written, or its job was killed"
    start = "part_*" if is_flat else example.name.partition(".")[0]
    names = (_NAME.fullmatch(path.name) for path in folder.glob(f"{start}.shard*"))
    absent = set(range(jobs)) - {int(name["rank"]) for name in names if name}
    return f"job {min(absent)} of {jobs} has written no {start} file" if absent else None


def _has_note(path: Path) -> bool:
    """Other programs give their files the same names, but leave no note of how they were made."""
    if path.suffix == ".npy":
        return path.with_suffix(".json").exists()
    try:
        with h5py.File(path, "r") as file:
            return "prepare" in file.attrs
    except OSError:  # The reader will say what is wrong with it.
        return False
