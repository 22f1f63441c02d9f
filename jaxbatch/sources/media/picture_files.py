"""Finds and reads the files of a row of `Images`: its picture, and then its masks."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.formats.images import pictures
from jaxbatch.formats.images.stored_values import decode_mask
from jaxbatch.sources.core.base import BaseSource
from jaxbatch.sources.core.probing import first_results, probe_rows
from jaxbatch.sources.core.protocol import Fields, Request
from jaxbatch.sources.media.encoded import (
    Contents,
    Encoded,
    EncodedField,
    FileField,
    choose_encoded,
)
from jaxbatch.sources.media.named_files import NamedFiles

Masks = str | Sequence[str] | Mapping[str, Any] | None


class PictureFiles:
    """The field of the pictures, and that of each mask, which are read together.

    Args:
        rows: The source's `sample_rows`.
        field, path, masks: As `Images` takes them.

    Attributes:
        mask_types: The widest type that a few rows have in each mask.
    """

    def __init__(
        self,
        inner: BaseSource,
        rows: list[dict[str, Any]],
        field: str | None,
        path: Any,
        masks: Masks,
    ) -> None:
        self.masks: dict[str, FileField]
        if isinstance(masks, Mapping):
            self.masks = {n: NamedFiles(inner, rows[0], own, n) for n, own in masks.items()}
        else:
            names = arguments.names("masks", masks or ())
            if paths := [name for name in names if "{" in str(name) and name not in rows[0]]:
                raise ValueError(f"Name the field of a path, as in masks={{'mask': {paths[0]!r}}}.")
            self.masks = {name: EncodedField(inner, rows, [name], name) for name in names}
        gone = [name for mask in self.masks.values() for name in mask.replaced]
        self.picture: FileField
        if path is not None:
            self.picture = NamedFiles(inner, rows[0], path, "image")
        else:
            rest = [{name: row[name] for name in row if name not in gone} for row in rows]
            kind = pictures.is_image, pictures.SUFFIXES
            found = [field] if field else choose_encoded(rest, "image", *kind)
            self.picture = EncodedField(inner, rows, found, "image")
        if shared := {"image", *self.picture.replaced} & {*self.masks, *gone}:
            raise ValueError(f"{arguments.listed(shared)} is the picture, so it cannot be a mask.")
        self.picture.replace_also(gone)
        self._fields = [self.picture, *self.masks.values()]
        self.mask_types = {
            name: np.result_type(
                *first_results(functools.partial(_type_of, own), probe_rows(inner))
            )
            for name, own in self.masks.items()
        }

    def files_and_others(self, request: Request) -> tuple[Sequence[Sequence[Encoded]], Fields]:
        """Returns each row's files, which may be unread, and the other fields that are wanted."""
        holders = [name for field in self._fields for name in field.holders]
        fields, others = self.picture.read(request, holders)
        columns = [field.files_in(fields, request.rows) for field in self._fields]
        files = [*zip(*columns, strict=True)]
        for picture, *masks in files if self.masks else ():
            if any(m.name == picture.name and not isinstance(m.content, bytes) for m in masks):
                raise DataError(
                    f"{picture.name} is both a picture and its mask. Leave the masks out of the "
                    'pictures, as with jb.Files(folder, pattern="*.jpg").'
                )
        return files, others

    def contents(
        self, request: Request, files: Mapping[int, Sequence[Encoded]]
    ) -> dict[int, Sequence[tuple[str, Contents]]]:
        """Returns the name and the bytes of the files at these places of a request."""
        columns = []
        for number, field in enumerate(self._fields):
            own = {at: row[number] for at, row in files.items()}
            read = field.contents(request, own)
            columns.append([(file.name, read[at]) for at, file in own.items()])
        return dict(zip(files, zip(*columns, strict=True), strict=True))


def _type_of(masks: FileField, row: int) -> np.dtype:
    (file,) = masks.files(Request.of(np.array([row])))
    return decode_mask(file.read(), file.name)[0].dtype
