"""Pictures and recordings, in a folder or in a field of another source."""

import collections
import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.formats import images
from jaxbatch.formats.audio_containers import is_audio
from jaxbatch.inspection.found import Found, call_of, end_to_end
from jaxbatch.inspection.kinds.folders import are_class_folders, split_folders
from jaxbatch.inspection.lengths import percentiles
from jaxbatch.progress import Progress
from jaxbatch.sources import audio
from jaxbatch.sources.encoded import EncodedField
from jaxbatch.sources.file_labels import FileKind
from jaxbatch.sources.files import Files
from jaxbatch.sources.images import Images
from jaxbatch.sources.probing import probe_rows
from jaxbatch.sources.request import Request
from jaxbatch.sources.scanning import Scan
from jaxbatch.voting import vote

RECORDINGS = FileKind("a recording", audio.SUFFIXES, is_audio)
_USUAL_SIDE, _USUAL_RATE = 224, 16_000
_GREY_MODES = ("1", "L", "LA", "I", "F")


def open_pictures(found: Found, path: str, label: str | None = None) -> None:
    """`label` is `""` for `--no-labels`."""
    options = _open_folder(found, path, Images.KIND, label)
    _decode_pictures(found, None, options)


def open_recordings(found: Found, path: str, label: str | None = None) -> None:
    """`label` is `""` for `--no-labels`."""
    options = _open_folder(found, path, RECORDINGS, label)
    _decode_recordings(found, None, options)


def decode_any_field(found: Found) -> None:
    """Wraps the source in `Images` or `Audio`, if a field holds such files."""
    for row in probe_rows(len(found.source))[:5]:
        with contextlib.suppress(DataError):
            fields = found.read(np.array([row]))
            break
    else:
        return
    held = {n: a[0] for n, a in fields.items() if a.dtype == object and isinstance(a[0], bytes)}
    for recognizes, decode in (images.is_image, _decode_pictures), (is_audio, _decode_recordings):
        if names := [name for name, data in held.items() if recognizes(data)]:
            decode(found, names[0] if len(names) > 1 else None, "")
            return


def _open_folder(found: Found, path: str, kind: FileKind, label: str | None) -> str:
    """Lists the files, and returns the code of the options that label them."""
    files = Files(path, label=None, kind=kind)
    if label is None:
        if splits := split_folders(files.names):
            example = next((name for name in splits if "train" in name.lower()), splits[0])
            raise ValueError(
                f"{path!r} holds the splits {arguments.listed(splits)}. Name one, such as "
                f"{os.path.join(path, example)!r}."
            )
        label = "folder" if are_class_folders(files.names, 0.9) else ""
        if label:
            found.notes.append("A file's class seems to be its folder. If not, pass --no-labels.")
    found.source = files = Files(path, label=label, kind=kind) if label else files
    found.call, found.files, found.skipped = repr(path), len(files), files.skipped
    found.label = "label" if label else None
    found.parts = end_to_end([files.locate(row) for row in range(len(files))], [1] * len(files))
    return "" if label == "folder" else f", label={label or None!r}"


def _decode_pictures(found: Found, field: str | None, more: str) -> None:
    images.check_installed()
    headers = list(_picture_headers(found, field))
    side, channels = _USUAL_SIDE, None
    if headers:
        heights, widths = np.array([(header.height, header.width) for header in headers]).T
        side = min(side, percentiles(np.minimum(heights, widths))["median"])
        channels = 1 if all(h.mode.partition(";")[0] in _GREY_MODES for h in headers) else None
        found.facts["measures"] = {"height": percentiles(heights), "width": percentiles(widths)}
        for spread in found.facts["measures"].values():
            del spread["total"]  # which means nothing of a side
        found.facts["formats"] = _tally([f"{header.format} {header.mode}" for header in headers])
    source = Images(found.source, side, field=field, channels=channels or 3, cache_bytes=0)
    _wrap(found, source, "image", more, side, field=field, channels=channels)
    found.notes.append('For training, consider crop="random".')


def _picture_headers(found: Found, field: str | None) -> Iterator[images.Header]:
    """Passes over the bad ones, which the check of all rows will list."""
    encoded = EncodedField(found.source, field, "image", images.is_image, images.SUFFIXES)
    scan = Scan(range(len(found.source)))
    with Progress(total=len(found.source), desc="Reading headers") as bar:
        for rows in scan:
            files = []
            with contextlib.suppress(DataError):
                files = encoded.files(Request.of(rows))
            for file in files:
                with contextlib.suppress(DataError), file.open() as stream:
                    yield images.read_header(stream, file.name)
            scan.note_bytes(sum(len(f.content) for f in files if isinstance(f.content, bytes)))
            bar.update(len(rows))


def _decode_recordings(found: Found, field: str | None, more: str) -> None:
    source = audio.Audio(found.source, _USUAL_RATE, field=field, cache_bytes=0)
    bad = source.description.faults
    if headers := [source.header(row) for row in range(len(source)) if row not in bad]:
        found.facts["measures"] = {"seconds": percentiles(np.array([h.seconds for h in headers]))}
        layouts = {1: "mono", 2: "stereo"}
        found.facts["formats"] = _tally(
            [f"{h.rate} Hz {layouts.get(h.channels, f'{h.channels} channels')}" for h in headers]
        )
        if (rate := vote(header.rate for header in headers).winner) != source.rate:
            source = audio.Audio(found.source, rate, field=field, cache_bytes=0)
    _wrap(found, source, "audio", more, source.rate, field=field)


def _wrap(found: Found, source: Any, decoded: str, more: str, size: int, **options: Any) -> None:
    """Puts the source that gives the field `decoded` in place of the one that it reads."""
    found.call = call_of(type(source), found.call, size, **options)[:-1] + more + ")"
    found.source, found.measured = source, [decoded]
    if found.readable is not None:
        found.readable.add(decoded)


def _tally(values: Sequence[str]) -> dict[str, int]:
    return dict(collections.Counter(values).most_common())
