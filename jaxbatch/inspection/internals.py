"""What inspection needs to know of the sources, but their public members do not tell."""

from typing import Any, NamedTuple

import numpy as np

from jaxbatch.formats import images, shard_format
from jaxbatch.formats.array_files import open_arrays
from jaxbatch.formats.audio_containers import is_audio
from jaxbatch.sources import audio
from jaxbatch.sources.file_choice import FileKind
from jaxbatch.sources.images import Images
from jaxbatch.sources.request import Request
from jaxbatch.sources.scanning import Scan

MEDIA = {"images": Images.KIND, "audio": FileKind("a recording", audio.SUFFIXES, is_audio)}
# By `--kind`. Where two kinds have a suffix, the first has the better claim to it.
SUFFIXES = {
    "sequences": (".npy",),
    "tokens": (".h5", ".hdf5"),
    "flat": (".bin", ".npy"),
    "tars": (".tar", ".tar.gz", ".tgz"),
    "table": (
        *(".parquet", ".parq", ".pq", ".arrow", ".arrows", ".feather", ".ipc"),
        *(".csv", ".tsv", ".csv.gz", ".tsv.gz"),
    ),
    "images": MEDIA["images"].suffixes,
    "audio": MEDIA["audio"].suffixes,
    "arrays": (".npy", ".npz", ".h5", ".hdf5", ".nc", ".mat"),
}
SHARD_ARRAYS = (shard_format.SEQUENCE_OFFSETS, shard_format.MASKED_LM_OFFSETS)


class TableColumn(NamedTuple):
    """A column's stored type in words, whether batches hold it, and the rows where it is null."""

    type: str
    is_numeric: bool
    nulls: np.ndarray


def arrays_in(path: str, fields: list[str] | None = None) -> dict[str, Any]:
    """Returns each array of a file, with its `shape` and `dtype`, even if their rows differ."""
    return open_arrays(path, fields)


def table_columns(table: Any) -> dict[str, TableColumn]:
    """Describes each column of a `Table`. It reads all text, since no index lists its nulls."""
    reader = table._reader

    def nulls(name: str) -> np.ndarray:
        if index := getattr(reader._readers[name], "index", None):
            return index.nulls
        found = [np.zeros(0, np.int64)]
        for rows in (scan := Scan(range(0 if reader.columns[name].filled else len(table)))):
            scan.note({name: (values := reader.raw(name, rows))})
            found.append(rows[np.equal(values, np.array(None))])
        return np.concatenate(found)

    return {
        name: TableColumn(column.leaf.contents, reader.is_numeric(name), nulls(name))
        for name, column in reader.columns.items()
    }


def table_rows_by_file(table: Any) -> list[int]:
    """Returns the count of rows in each of a `Table`'s `files`."""
    return [part.groups.sum() for part in table._reader.layout.parts]


def picture_header(source: Any, row: int) -> images.Header:
    """Returns the `format`, `mode`, `height` and `width` of a row of `Images`."""
    (file,) = source._field.files(Request.of(np.array([row])))
    with file.open() as stream:
        return images.read_header(stream, file.name)
