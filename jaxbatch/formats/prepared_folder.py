"""Notices that files come from a run of `prepare` that is still going, or was stopped."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path

import h5py

from jaxbatch.errors import DataError
from jaxbatch.storage.stored_file import StoredFile

_NAME = re.compile(r"(?P<stem>epoch_\d+|part_\d+)\.shard(?P<rank>\d+)\.(?:h5|npy)")


def check_finished(given: Iterable[str], files: Iterable[StoredFile]) -> None:
    """Raises if a local folder or a pattern would give only a part of a corpus.

    A file that is `given` by its own path is whole, and is taken as it is.
    """
    named = set(map(os.path.abspath, given))
    found = (Path(f.path) for f in files if not f.is_remote and f.path not in named)
    examples = {path.parent: path for path in found if _NAME.fullmatch(path.name)}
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
