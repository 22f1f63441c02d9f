"""WebDataset shards."""

from jaxbatch.errors import DataError
from jaxbatch.inspection.found import Found, call_of, end_to_end
from jaxbatch.inspection.kinds.media import decode_any_field
from jaxbatch.sources.tars import Tars
from jaxbatch.storage.finding import find_files


def open_tars(found: Found, path: str) -> None:
    files = find_files(path, suffixes=(".tar", ".tar.gz", ".tgz")).files
    paths = [file.path for file in files]
    found.files, found.call = len(paths), call_of(Tars, repr(path))
    try:
        found.source = Tars(paths)  # with its cache, or a gzipped shard is inflated for each read
    except DataError:
        if not (paths := found.good_files(paths, Tars)):
            return
        found.source = Tars(paths)
    found.parts = end_to_end(paths, found.source.runs("file").counts)
    found.label = None if found.source.runs("label") is None else "label"
    decode_any_field(found)
