"""A source of decoded, cropped and resized pictures, with their masks and boxes."""

import dataclasses
import itertools
import operator
import os
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int32
from numpy.typing import DTypeLike

from jaxbatch import arguments
from jaxbatch.formats.images import pictures
from jaxbatch.formats.images.crops import AREA, RATIO, Crop, IntegerBox
from jaxbatch.formats.images.layers import Crops, Layering
from jaxbatch.read_lock import ReadLock
from jaxbatch.sources.core.description import Description
from jaxbatch.sources.core.fingerprints import digest, fingerprint_of
from jaxbatch.sources.core.protocol import Fields, Request, Rows
from jaxbatch.sources.core.seeding import generators
from jaxbatch.sources.custom import SourceLike
from jaxbatch.sources.file_labels import Class, FileKind, Label
from jaxbatch.sources.media.box_fields import BoxFields
from jaxbatch.sources.media.encoded import DecodedSource, Encoded, sample_rows, source_or_folder
from jaxbatch.sources.media.picture_cache import Held, PictureCache
from jaxbatch.sources.media.picture_files import Masks, PictureFiles
from jaxbatch.storage.cache import CacheDir
from jaxbatch.storage.listing import Paths, StorageOptions
from jaxbatch.threads import check_cancelled

_MOST_VIEWS = 64
_TOP, _BOTTOM = operator.itemgetter(1), operator.itemgetter(3)  # of a box
_MOST_NOTED_ROWS = 2**25
_QUICK_SECONDS = 80e-6  # for a picture. Below this, four threads on two cores were slower than one.
# The objects for more local files would outlive Python's young collections, and bring on full ones.
_FILES_AT_ONCE = 100


class Images(DecodedSource):
    """Pictures in the formats that Pillow reads, as a viewer shows them and all of one size.

    The field `image`, `uint8[height, width, channels]`, takes the place of the encoded one. A
    folder also gives `label` and the host field `name`. It needs the `images` extra.

    Args:
        source: A folder, glob pattern or URL, or any source with a field of encoded files or of
            their local paths, such as `Files`, `Tars` or `Table`.
        size: The side of a square, or `(height, width)`.
        crop: `"center"` keeps the largest part in the middle that has the shape of `size`.
            `"random"` keeps another part each epoch. `"stretch"` keeps all, and `"pad"` keeps all
            in its own shape, with a black border.
        area: The least and the most of a picture that a random crop covers.
        ratio: The least and the most that its width is of its height.
        views: How many random crops a row gets. Pictures, masks and boxes gain that first axis.
        resize: What the shorter side is resized to, before `size` is cut from the middle.
        filter: Pillow's `"nearest"`, `"bilinear"`, `"bicubic"` or `"lanczos"`. By default it is
            `"bilinear"` with `resize`, and otherwise a quicker filter that is close to that.
        field: The encoded field, if the source has several that could be meant.
        path: In its place, a local path with the row's columns in it, such as `"train/{id}.jpg"`.
        masks: Encoded fields of class numbers, or a dict of new fields with a `path` for each.
            They become `[height, width]`, by nearest pixel. A border is 255.
        boxes: Fields with 4 numbers for each box. They become `float32` boxes in the result,
            clipped to it, or zeros where none of a box is left. With `[]`, boxes pass unmoved.
        box_format: `"xywh"` or `"xyxy"` in pixels, or `"yxyx"` in fractions. By default it is
            `"xywh"`, and a box that then ends past its picture is an error.
        drawn_on: Whether masks and boxes fit the `"stored"` pixels, and so are turned by EXIF with
            them, or the `"upright"` picture.
        channels: 3 for RGB, 1 for grey, or 4 for RGB and the fourth band, be it alpha or not.
        dtype: `"uint16"` keeps the values of files with more than 8 bits.
        label, classes, storage_options: For a folder, as in `Files`.
        cache_bytes: How many bytes of decoded pictures are kept in memory. By default, all sources
            share a quarter of the process's memory.
        cache_dir: A folder that keeps the decoded pictures, for later epochs and later runs. They
            are several times the size of their files, so the default folder keeps none. For remote
            files it is as in `Files`.

    Attributes:
        KIND: As `Files(root, kind=Images.KIND)`, chooses the files that `Images(root)` would.

    Notes:
        - It reads the first frame or page of whatever the installed Pillow does, such as JPEG, PNG,
          WebP, AVIF and TIFF, known by content. A folder's rows are the files with an extension in
          `KIND.suffixes`, and others that begin as a picture. `skipped` lists the rest.
        - EXIF rotation is applied, and colour profiles are ignored. Transparent parts lie on white,
          unless `channels=4` or `dtype="uint16"`. A TIFF's fourth band is alpha only if the file
          says so. `"uint16"` takes PNG, TIFF, PGM and PPM, and makes a file of 8 bits a bad row.
        - The default filter is antialiased, and on the tests' photograph is within 2 levels of
          Pillow's bilinear one on average. With `resize`, the crop's place is rounded down as in
          transformers, so torchvision's may lie one pixel further on.
        - A file that is empty, cut off, damaged or without a decoder is a bad row, whatever its
          crop. Only PNG has checksums, so slight damage to others can pass.
        - A TIFF of many bands, or of signed, 32-bit or floating-point values, is a bad row too, as
          are a big-endian BigTIFF and some whose bands are stored apart. Decode those with
          `map_rows`. OpenCV reads 16-bit colour and unnamed fourth bands, and warns of GeoTIFF's
          tags unless `OPENCV_LOG_LEVEL=ERROR`.
        - A `path` is relative to the working folder. A float in it needs a format, `{label}` and a
          category give the class's name, and a folder's `{stem}` is `name` without its extension. A
          value that leads out of the path's folder makes a bad row. Such files are looked up at
          each read, so one that is replaced during a run goes unnoticed.
        - A mask of another size than its picture, of colours, or in a lossy format is a bad row.
          One that its own EXIF rotates follows that.
        - A field that is named like boxes is refused unless `boxes` names it or is `[]`. Fractions
          need neither under `crop="stretch"`. A box that cannot be in its format makes a bad row.
        - The caches keep the result or, for a random crop, the whole picture, halved as often as
          the smallest crop allows. They fill up and then stay as they are, and change no pixel.
        - Tiny pictures are read by one thread at a time, since more would only wait for Python's
          lock. The loader's `processes=True` spreads them over the cores.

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
        views: int | None = None,
        resize: int | None = None,
        filter: str | None = None,
        field: str | None = None,
        path: str | os.PathLike[str] | None = None,
        masks: Masks = None,
        boxes: str | Sequence[str] | None = None,
        box_format: str | None = None,
        drawn_on: str = "stored",
        channels: int = 3,
        dtype: DTypeLike = "uint8",
        label: Label | None = "folder",
        classes: Sequence[Class] | None = None,
        cache_bytes: int | None = None,
        cache_dir: CacheDir = None,
        storage_options: StorageOptions = None,
    ) -> None:
        self._crop = Crop.checked(crop, size, area, ratio, resize, filter)
        self._views = None if views is None else arguments.integer("views", views, 1, _MOST_VIEWS)
        if views is not None and crop != "random":
            raise ValueError(f'With crop={crop!r} all views would be equal. Pass crop="random".')
        if (channels := arguments.integer("channels", channels, 1)) not in (1, 3, 4):
            raise ValueError(
                f"channels must be 3 for RGB, 1 for grey or 4 for one more band, not {channels}."
            )
        dtype = np.dtype(arguments.choice("dtype", np.dtype(dtype).name, ("uint8", "uint16")))
        is_upright = arguments.choice("drawn_on", drawn_on, ("stored", "upright")) == "upright"
        pictures.check_installed()
        self._inner = source_or_folder(
            source,
            self.KIND,
            field,
            path,
            label=label,
            classes=classes,
            cache_bytes=0,  # the memory is for decoded pictures; remote files go to `cache_dir`
            cache_dir=cache_dir,
            storage_options=storage_options,
        )
        rows = sample_rows(self._inner)
        self._files = PictureFiles(self._inner, rows, field, path, masks)
        self._boxes = BoxFields(self._inner, rows, boxes, box_format, self._crop, self._views)
        self._layering = Layering(
            self._crop, channels, dtype, self._files.mask_types, bool(self._boxes.names), is_upright
        )
        self._cache = PictureCache(self._layering, cache_bytes, cache_dir)
        self._lock = ReadLock(_QUICK_SECONDS)
        self._results = ["image", *self._files.mask_types, *self._boxes.names]

    def header(self, row: int) -> pictures.ImageHeader:
        """Returns the `format`, `mode`, `height` and `width` of a row's file, undecoded."""
        row = arguments.integer("row", row, 0, len(self) - 1)
        (file,) = self._files.picture.files(Request.of(np.array([row])))
        with file.open() as stream:
            return pictures.read_header(stream, file.name)

    def fetch(self, request: Request) -> Fields:
        """Decodes the pictures that are not in the cache, and crops them all."""
        picture, count = self._files.picture, len(request.rows)
        if not any(map(request.wants, self._results)):
            return picture.others(request)
        out = Crops(self._layering, count, self._views or 1)
        in_parts = picture.of_files and self._inner.description.bottleneck != "latency"
        with self._lock.held_for(count):
            if in_parts:
                for start in range(0, count, _FILES_AT_ONCE):
                    part = request.take(slice(start, start + _FILES_AT_ONCE))
                    self._fill(out, start, part._replace(fields=frozenset()))
            else:
                fields = self._fill(out, 0, request)
        if in_parts:
            fields = picture.others(request)
        lead = (count, self._views) if self._views else (count,)
        layers = [layer.reshape(*lead, *layer.shape[1:]) for layer in out.layers]
        boxes = self._boxes.move(fields, request.rows, out.frames, out.boxes)
        return dict(zip(self._results, layers, strict=False)) | fields | boxes

    def describe(self) -> Description:
        """Keeps all that is known of the other fields."""
        inner, settings = self._inner.description, self._settings()
        changed = {*self._results, *self._files.picture.replaced}
        return dataclasses.replace(
            self._boxes.describe(inner),
            kind="Images",
            runs=lambda key: None if key in changed else inner.runs(key),
            fingerprint=lambda: digest([fingerprint_of(inner), settings]),
            bottleneck="latency" if inner.bottleneck == "latency" else "cpu",
            loads=self._loads_unless(self._cache.holds),
            serial=False,
            caches_rows=True,
            random_stages=inner.random_stages + (self._crop.kind == "random"),
            exact=False,
        )

    def _settings(self) -> list[Any]:
        """Returns what the fingerprint covers. Saved states hold it, so defaults add nothing."""
        crop, layering, boxes = self._crop, self._layering, self._boxes
        options = {
            "views": self._views,
            "resize": crop.resize,
            "filter": crop.filter,
            "masks": {name: field.name for name, field in self._files.masks.items()},
            "boxes": boxes.names and [*boxes.names, boxes.format or "xywh"],
            "upright": layering.is_upright,
            "uint16": layering.dtype.itemsize == 2,
        }
        given = [[name, value] for name, value in options.items() if value]
        return [self._files.picture.name, crop[:5], layering.channels, *given]

    def _find(
        self, request: Request, held: Held
    ) -> tuple[Sequence[Hashable], dict[int, Sequence[Encoded]], Fields]:
        """Returns the rows' keys in memory, the files that may be needed, and other fields."""
        rows = request.rows.tolist()
        # After `map_rows`, a row may hold another file each epoch.
        rows_vary = self._inner.description.random_stages > 0
        missing = [at for at, row in enumerate(rows) if rows_vary or row not in held.pictures]
        if len(missing) == len(rows):
            files, fields = self._files.files_and_others(request)
        else:
            fields, some = self._files.picture.others(request), np.array(missing, np.int64)
            lacking = request.take(some)._replace(fields=frozenset())
            files = self._files.files_and_others(lacking)[0] if missing else []
        keys = [" ".join(file.key for file in own) for own in files] if rows_vary else rows
        return keys, dict(zip(missing, files, strict=True)), fields

    def _fill(self, out: Crops, first: int, request: Request) -> Fields:
        """Crops each row into `out`, from place `first` on. Returns the other wanted fields.

        A row's layers come from memory, or else from `cache_dir`, or else from its files.
        """
        cache, layering, inner = self._cache, self._layering, self._inner.description
        keys, files, fields = self._find(request, held := cache.held)
        is_random = self._crop.kind == "random"
        rngs = generators(request, inner.random_stages) if is_random else itertools.repeat(None)
        entries = {at: cache.entries(own) for at, own in files.items()} if cache.has_folder else {}
        saved = {at for at, own in entries.items() if cache.is_saved(own)}
        data = self._files.contents(request, {at: f for at, f in files.items() if at not in saved})
        sound, slots = self._sound(request)
        rows = zip(keys, rngs, *sound[slots].T.tolist(), strict=False)
        for at, (key, rng, version, height, width) in enumerate(rows):
            check_cancelled()
            layers, boxes, is_sound = held.get(key), None, False
            if layers is None:
                is_sound = version == _version(files[at][0])
            if rng and is_sound and height * width * layering.channels > held.room:
                # Memory will not keep it, so only the rows of its crops are needed.
                boxes = self._drawn(height, width, rng)
                bottom = max(map(_BOTTOM, boxes))
                if entries:
                    layers = cache.load_rows(entries[at], width, min(map(_TOP, boxes)), bottom)
                else:
                    layers = layering.decode(data[at], bottom)
            if layers is None:
                if at not in saved or (layers := cache.load(entries[at])) is None:
                    if at in saved:  # but damaged, or just evicted
                        data |= self._files.contents(request, {at: files[at]})
                    layers = layering.decode(data[at])
                    # Remote files are smaller and dearer, so the first epoch leaves them the room.
                    if entries and (is_sound or inner.bottleneck != "latency"):
                        cache.save(entries[at], layers)
                sound[slots[at]] = _version(files[at][0]), *layers[0].shape[:2]
                held.put(key, layers)
            if rng and boxes is None:
                boxes = self._drawn(len(layers[0]), layers[0].shape[1], rng)
            out.put(first + at, layers, boxes)
        return fields

    def _drawn(self, height: int, width: int, rng: np.random.Generator) -> list[IntegerBox]:
        boxes = [self._crop.random_box(height, width, rng)]
        while self._views and len(boxes) < self._views:
            boxes.append(self._crop.random_box(height, width, rng))
        return boxes

    def _sound(self, request: Request) -> tuple[Int32[np.ndarray, "rows 3"], Rows]:
        """Returns a table of the files that are known to be sound, and the rows' places in it.

        It has the version, height and width of those that this process has had whole, and
        zeros for the others. Where rows cannot be noted, it is a blank one for this read.
        """
        table, rows = None, request.rows
        if len(self) <= _MOST_NOTED_ROWS and not self._inner.description.random_stages:
            table = self._cache.notes(len(self))
        if table is None:
            return np.zeros((len(rows), 3), np.int32), np.arange(len(rows))
        return table, rows


def _version(file: Encoded) -> int:
    """Returns a number, never 0, that changes if a row's file is replaced during a run."""
    content = file.content
    return (len(content) if isinstance(content, bytes) else hash(content.stamp)) % (2**31 - 1) + 1
