"""A source of decoded, cropped and resized pictures."""

import dataclasses
import hashlib
from collections.abc import Hashable, Sequence

import numpy as np

from jaxbatch import arguments
from jaxbatch.columns.pinned import SlabCache
from jaxbatch.formats.images import pictures
from jaxbatch.formats.images.crops import AREA, RATIO, Crop
from jaxbatch.formats.images.pictures import Pixels
from jaxbatch.formats.images.resizing import resize_into
from jaxbatch.sources.core.description import Description
from jaxbatch.sources.core.fingerprints import digest, fingerprint_of
from jaxbatch.sources.core.protocol import Fields, Request
from jaxbatch.sources.custom import SourceLike
from jaxbatch.sources.encoded import DecodedSource, Encoded, EncodedField, source_or_folder
from jaxbatch.sources.file_labels import Class, FileKind, Label
from jaxbatch.storage.buffers import aligned_empty
from jaxbatch.storage.cache import Cache, CacheDir
from jaxbatch.storage.listing import Paths, StorageOptions
from jaxbatch.threads import check_cancelled


class Images(DecodedSource):
    """Pictures in the formats that Pillow reads, as a viewer shows them and all of one size.

    The field `image`, `uint8[height, width, channels]`, takes the place of the encoded one. A
    folder also gives `label` and the host field `name`. It needs the `images` extra.

    Args:
        source: A folder, glob pattern or URL, or any source with a field of encoded files or of
            their local paths, such as `Files`, `Tars` or `Table`.
        size: The side of a square, or `(height, width)`.
        crop: `"center"` keeps the largest part in the middle that has the shape of `size`.
            `"random"` keeps another part each epoch. `"stretch"` keeps all.
        area: The least and the most of a picture that a random crop covers.
        ratio: The least and the most that its width is of its height.
        field: The encoded field, if the source has several that could be meant.
        channels: 3 for RGB, or 1 for grey.
        label, classes, cache_dir, storage_options: For a folder, as in `Files`.
        cache_bytes: How many bytes of decoded pictures are kept in memory. By default, all sources
            share a quarter of the process's memory.

    Attributes:
        KIND: As `Files(root, kind=Images.KIND)`, chooses the files that `Images(root)` would.

    >>> from PIL import Image
    >>> Image.new("RGB", (40, 30), "teal").save("teal.png")
    >>> image = Images("teal.png", 8, label=None)[0]["image"]
    >>> image.shape, image[0, 0].tolist()
    ((8, 8, 3), [0, 128, 128])
    """

    KIND = FileKind("an image", pictures.SUFFIXES, pictures.is_image)

    def __init__(
        self,
        source: SourceLike | Paths,
        size: int | tuple[int, int],
        *,
        crop: str = "center",
        area: tuple[float, float] = AREA,
        ratio: tuple[float, float] = RATIO,
        field: str | None = None,
        channels: int = 3,
        label: Label | None = "folder",
        classes: Sequence[Class] | None = None,
        cache_bytes: int | None = None,
        cache_dir: CacheDir = None,
        storage_options: StorageOptions = None,
    ) -> None:
        self._crop = Crop.checked(crop, size, area, ratio)
        self._channels = arguments.integer("channels", channels, 1)
        if self._channels not in (1, 3):
            raise ValueError(f"channels must be 3 for RGB or 1 for grey, but it is {channels}.")
        pictures.check_installed()
        self._kept = SlabCache(Cache(cache_bytes, False))
        self._inner = source_or_folder(
            source,
            self.KIND,
            label=label,
            classes=classes,
            cache_bytes=0,  # the memory is for decoded pictures; remote files go to `cache_dir`
            cache_dir=cache_dir,
            storage_options=storage_options,
        )
        self._field = EncodedField(
            self._inner, field, "image", pictures.is_image, pictures.SUFFIXES
        )

    def header(self, row: int) -> pictures.ImageHeader:
        """Returns the `format`, `mode`, `height` and `width` of a row's file, undecoded."""
        row = arguments.integer("row", row, 0, len(self) - 1)
        (file,) = self._field.files(Request.of(np.array([row])))
        with file.open() as stream:
            return pictures.read_header(stream, file.name)

    def fetch(self, request: Request) -> Fields:
        """Decodes the pictures that are not in the cache, and crops them all."""
        if not request.wants("image"):
            return self._field.others(request)
        keys, files, fields = self._read_files(request)
        crop, stage = self._crop, self._inner.description.random_stages
        shape = len(keys), crop.height, crop.width, self._channels
        out = aligned_empty(shape, np.dtype(np.uint8))
        for at, key in enumerate(keys):
            check_cancelled()
            if (pixels := self._kept.arrays.get(key)) is None:
                self._kept.put(key, pixels := self._decoded(files[at]))
            if crop.kind == "random":
                height, width, _ = pixels.shape
                box = crop.random_box(height, width, request.generator(at, stage))
                resize_into(out[at], pixels, box)
            else:
                out[at] = pixels
        return {"image": out, **fields}

    def describe(self) -> Description:
        """Keeps all that is known of the other fields."""
        inner, field = self._inner.description, self._field.name
        settings = [field, self._crop, self._channels]
        return dataclasses.replace(
            inner,
            kind="Images",
            runs=lambda key: None if key in ("image", field) else inner.runs(key),
            fingerprint=lambda: digest([fingerprint_of(inner), settings]),
            bottleneck="latency" if inner.bottleneck == "latency" else "cpu",
            serial=False,
            random_stages=inner.random_stages + (self._crop.kind == "random"),
            exact=False,
        )

    def _read_files(
        self, request: Request
    ) -> tuple[Sequence[Hashable], dict[int, Encoded], Fields]:
        """Returns the rows' keys in the cache, the files that may be needed, and other fields."""
        rows, held = request.rows.tolist(), self._kept.arrays
        # After `map_rows`, a row may hold another file each epoch.
        rows_vary = self._inner.description.random_stages > 0
        missing = [at for at, row in enumerate(rows) if rows_vary or held.get(row) is None]
        if len(missing) == len(rows):
            files, fields = self._field.files_and_others(request, read=True)
        else:
            fields = self._field.others(request)
            files = self._field.files(request.take(np.array(missing)), read=True) if missing else []
        keys = [hashlib.sha256(file.read()).digest() for file in files] if rows_vary else rows
        return keys, dict(zip(missing, files, strict=True)), fields

    def _decoded(self, file: Encoded) -> Pixels:
        """Does all the work that is the same in every epoch."""
        crop = self._crop
        pixels, whole = pictures.decode(file.read(), file.name, self._channels, crop.spare)
        if crop.kind == "random":
            return pixels
        out = np.empty((crop.height, crop.width, self._channels), np.uint8)
        resize_into(out, pixels, crop.fixed_box(whole))
        return out
