"""Opens sources whose rows are files: pictures, recordings, tar shards and blocks of bytes."""

import collections
import contextlib
import os
from collections.abc import Callable, Container, Iterable
from typing import Any

import numpy as np

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.inspection import recognition
from jaxbatch.inspection.checking import percentiles
from jaxbatch.inspection.dataset import Dataset, call_of, given
from jaxbatch.inspection.recognition import MEDIA
from jaxbatch.progress import Progress
from jaxbatch.sources.audio import Audio
from jaxbatch.sources.core.probing import first_results, probe_rows
from jaxbatch.sources.file_blocks import FileBlocks
from jaxbatch.sources.files import Files
from jaxbatch.sources.images import Images
from jaxbatch.sources.media.box_fields import plain_boxes
from jaxbatch.sources.media.encoded import sample_rows
from jaxbatch.sources.tars import Tars
from jaxbatch.storage.listing import list_files
from jaxbatch.voting import vote

_USUAL_SIDE, _USUAL_RATE = 224, 16_000
_GREY_MODES = ("1", "L", "LA", "I", "F")


def open_media(kind: str, data: Dataset, path: str, label: str | None = None) -> None:
    """Opens a folder of `"images"` or `"audio"`. `label` is `""` for `--no-labels`."""
    label = open_files(data, path, label, kind=MEDIA[kind])
    data.call = repr(path)
    _DECODERS[kind](data, None, {} if label == "folder" else {"label": label})


def open_files(data: Dataset, path: str, label: str | None, **choice: Any) -> str | None:
    """Opens the `Files` that `choice` keeps, and returns their `label`, which it may guess."""
    files = Files(path, label=label or None, **choice)
    if label is None and (splits := recognition.split_folders(files.names or ())):
        example = next((name for name in splits if "train" in name.lower()), splits[0])
        raise ValueError(
            f"{path!r} holds the splits {arguments.listed(splits)}. Name one, such as "
            f"{os.path.join(path, example)!r}."
        )
    if label is None and recognition.are_class_folders(files.names or ()):
        files, label = Files(path, label="folder", **choice), "folder"
        data.notes.append("A file's class seems to be its folder. If not, pass --no-labels.")
    elif label is None and all("/" in name for name in files.names or ()):
        try:
            Files(path, label="folder", **choice)
        except DataError as error:  # which says where the classes may be
            data.notes.append(str(error))
    data.source, data.label = files, "label" if label else None
    data.file_count, data.skipped = len(files), files.skipped
    data.set_files([*map(files.locate, range(len(files)))], [1] * len(files))
    return label or None


def open_tars(data: Dataset, path: str) -> None:
    """Opens WebDataset shards, with a cache, or a gzipped one would be inflated for each read."""
    if data.open(Tars, path, recognition.files_at(path, "tars")):
        data.call = call_of(Tars, repr(path))
        data.label = None if data.source.runs("label") is None else "label"
        data.set_files(data.source.files, data.source.runs("file")[1])
        decode_any_field(data)


def open_blocks(data: Dataset, path: str, label: str | None = None) -> None:
    """Opens a folder of any files as blocks of bytes."""
    if label is None:
        label = recognition.label_of_blocks(list_files(path).files)
        data.notes.append(f"A file's class seems to be its {label}. If not, pass --label.")
    source = data.source = FileBlocks(path, label=label, cache_bytes=0)
    data.call = call_of(FileBlocks, repr(path), label=label)
    data.file_count, data.skipped = len(source.files), source.skipped
    data.label, data.class_unit, data.stats_fields = "label", "blocks", ["block"]
    data.set_files(source.files, data.source.runs("file")[1])


def decode_any_field(data: Dataset, but: Container[str] = ()) -> None:
    """Wraps the source in `Images` or `Audio`, if a field not in `but` holds such files."""
    row = first_row(data)
    for kind, decode in _DECODERS.items():
        if names := [name for name in encoded_fields(row, kind) if name not in but]:
            decode(data, names[0] if len(names) > 1 else None, {})
            return


def first_row(data: Dataset) -> dict[str, Any]:
    """Returns a row that can be read, or else an empty one: the check will list the cause."""
    try:
        return first_results(data.source.__getitem__, probe_rows(data.source))[0]
    except DataError:
        return {}


def encoded_fields(row: dict[str, Any], kind: str) -> list[str]:
    """Returns the fields that hold files of `"images"` or of `"audio"`."""
    return [n for n, own in row.items() if isinstance(own, bytes) and MEDIA[kind].recognizes(own)]


def _decode_pictures(data: Dataset, field: str | None, labelling: dict[str, Any]) -> None:
    """Decodes to the usual side or the median one if that is less, and to grey if all are grey."""
    side, channels, dtype, boxes = _USUAL_SIDE, None, None, None
    if found := plain_boxes(sample_rows(data.source)):
        boxes = ()
        data.notes.append(
            f"To move the boxes in {arguments.listed(found)} with their pictures, give boxes= a "
            "field with 4 numbers for each box, and state its box_format."
        )
    if headers := _headers(Images(data.source, side, field=field, boxes=boxes), Images.header):
        heights, widths = np.array([(header.height, header.width) for header in headers]).T
        side = min(side, percentiles(np.minimum(heights, widths))["median"])
        channels = 1 if all(h.mode.partition(";")[0] in _GREY_MODES for h in headers) else None
        dtype = "uint16" if all(header.mode.startswith("I") for header in headers) else None
        data.facts["measures"] = {"height": percentiles(heights), "width": percentiles(widths)}
        for spread in data.facts["measures"].values():
            del spread["total"]  # which means nothing of a side
        data.facts["formats"] = _tally(f"{header.format} {header.mode}" for header in headers)
    options = given(field=field, boxes=boxes, channels=channels, dtype=dtype)
    data.source = Images(data.source, side, **options, cache_bytes=0)
    data.call = call_of(Images, data.call, side, **options, **labelling)
    data.stats_fields = ["image"]
    data.notes.append('For training, consider crop="random".')


def _decode_recordings(data: Dataset, field: str | None, labelling: dict[str, Any]) -> None:
    """Decodes at the commonest rate."""
    source = Audio(data.source, _USUAL_RATE, field=field, cache_bytes=0)
    if headers := _headers(source, Audio.header):
        data.facts["measures"] = {"seconds": percentiles(np.array([h.seconds for h in headers]))}
        layouts = {1: "mono", 2: "stereo"}
        data.facts["formats"] = _tally(
            f"{h.rate} Hz {layouts.get(h.channels, f'{h.channels} channels')}" for h in headers
        )
        if (rate := vote(header.rate for header in headers).winner) != source.rate:
            source = Audio(data.source, rate, field=field, cache_bytes=0)
    data.source, data.stats_fields = source, ["audio"]
    data.call = call_of(Audio, data.call, source.rate, **given(field=field), **labelling)


_DECODERS = {"images": _decode_pictures, "audio": _decode_recordings}


def _headers(source: Any, header_of: Callable[[Any, int], Any]) -> list[Any]:
    """Returns the headers that can be read. The check of all rows will list the others."""
    headers = []
    for row in Progress(range(len(source)), desc="Reading headers"):
        with contextlib.suppress(DataError):
            headers.append(header_of(source, row))
    return headers


def _tally(values: Iterable[str]) -> dict[str, int]:
    return dict(collections.Counter(values).most_common())
