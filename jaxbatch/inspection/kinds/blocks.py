"""A folder of any files, read as blocks of bytes."""

from pathlib import Path

from jaxbatch.inspection.found import Found, end_to_end
from jaxbatch.sources.file_blocks import FileBlocks
from jaxbatch.storage.listing import list_files
from jaxbatch.voting import vote

PREPARE = "To train on its tokens, run: jaxbatch prepare PATH OUT --tokenizer NAME."


def is_text(name: str) -> bool:
    return name.lower().removesuffix(".gz").endswith((".txt", ".jsonl", ".ndjson"))


def open_blocks(found: Found, path: str, label: str | None = None) -> None:
    if label is None:
        label = "folder" if _sorted_by_folder(path) else "extension"
        found.notes.append(f"A file's class seems to be its {label}. If not, pass --label.")
    found.make(FileBlocks, path, label=label)
    if all(map(is_text, found.source.files)):
        found.notes.append(f"This seems to be a corpus. {PREPARE}")
    found.files, found.skipped = len(found.source.files), found.source.skipped
    found.label, found.class_unit, found.measured = "label", "blocks", ["block"]
    found.parts = end_to_end(found.source.files, found.source.runs("file").counts)


def _sorted_by_folder(path: str) -> bool:
    names = [Path(file.name) for file in list_files(path).files]
    folders = [name.parts[0] for name in names if name.parent.name]
    if len(set(folders)) < 2:
        return False
    return min(vote(n.suffix.lower() for n in names).votes, len(folders)) >= 0.9 * len(names)
