"""A source of decoded, cropped and resized pictures."""

import dataclasses
import itertools
from collections.abc import Hashable, Mapping, Sequence

import numpy as np
from jaxtyping import Int32

from jaxbatch import arguments
from jaxbatch.columns.pinned import SlabCache
from jaxbatch.formats.images import pictures
from jaxbatch.formats.images.crops import AREA, RATIO, Crop, IntegerBox
from jaxbatch.formats.images.pictures import Pixels
from jaxbatch.formats.images.resizing import resize_into
from jaxbatch.read_lock import ReadLock
from jaxbatch.sources.core.description import Description
from jaxbatch.sources.core.fingerprints import digest, fingerprint_of
from jaxbatch.sources.core.protocol import Fields, Request, Rows
from jaxbatch.sources.core.seeding import generators
from jaxbatch.sources.custom import SourceLike
from jaxbatch.sources.encoded import (
    Contents,
    DecodedSource,
    Encoded,
    EncodedField,
    source_or_folder,
)
from jaxbatch.sources.file_labels import Class, FileKind, Label
from jaxbatch.storage.buffers import aligned_empty
from jaxbatch.storage.cache import ENTRY_BYTES, Cache, CacheDir, Key
from jaxbatch.storage.listing import Paths, StorageOptions
from jaxbatch.threads import check_cancelled

_ENTRY_VERSION = 1  # of a picture in `cache_dir`. Raise it with any change to the pixels.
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
            `"random"` keeps another part each epoch. `"stretch"` keeps all.
        area: The least and the most of a picture that a random crop covers.
        ratio: The least and the most that its width is of its height.
        field: The encoded field, if the source has several that could be meant.
        channels: 3 for RGB, or 1 for grey.
        label, classes, storage_options: For a folder, as in `Files`.
        cache_bytes: How many bytes of decoded pictures are kept in memory. By default, all sources
            share a quarter of the process's memory.
        cache_dir: A folder that keeps the decoded pictures, for later epochs and later runs. They
            are several times the size of their files, so the default folder keeps none. For remote
            files it is as in `Files`.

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
        self._memory = Cache(cache_bytes, False)
        self._kept, self._lock = SlabCache(self._memory), ReadLock(_QUICK_SECONDS)
        self._folder = Cache(0, False if cache_dir is None else cache_dir)
        self._settings = digest(
            [_ENTRY_VERSION, self._crop, self._channels, pictures.decoder_versions()]
        )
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
        shape = len(request.rows), self._crop.height, self._crop.width, self._channels
        out = aligned_empty(shape, np.dtype(np.uint8))
        with self._lock.held_for(len(out)):
            if not self._field.of_files or self._inner.description.bottleneck == "latency":
                return {"image": out, **self._fill(out, request)}
            for start in range(0, len(out), _FILES_AT_ONCE):
                part = slice(start, start + _FILES_AT_ONCE)
                self._fill(out[part], request.take(part)._replace(fields=frozenset()))
        return {"image": out, **self._field.others(request)}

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
            loads=self._loads_unless(lambda row: row in self._kept.arrays),
            serial=False,
            caches_rows=True,
            random_stages=inner.random_stages + (self._crop.kind == "random"),
            exact=False,
        )

    def _find(self, request: Request) -> tuple[Sequence[Hashable], dict[int, Encoded], Fields]:
        """Returns the rows' keys in memory, the files that may be needed, and other fields."""
        rows, held = request.rows.tolist(), self._kept.arrays
        # After `map_rows`, a row may hold another file each epoch.
        rows_vary = self._inner.description.random_stages > 0
        missing = [at for at, row in enumerate(rows) if rows_vary or row not in held]
        if len(missing) == len(rows):
            files, fields = self._field.files_and_others(request)
        else:
            fields = self._field.others(request)
            files = self._field.files(request.take(np.array(missing))) if missing else []
        keys = [file.key for file in files] if rows_vary else rows
        return keys, dict(zip(missing, files, strict=True)), fields

    def _fill(self, out: np.ndarray, request: Request) -> Fields:
        """Crops each picture into `out`, and returns the other fields that are wanted.

        A picture comes from memory, or else from `cache_dir`, or else from its file.
        """
        keys, files, fields = self._find(request)
        crop, folder, inner = self._crop, self._folder, self._inner.description
        held, room = self._kept.arrays, self._kept.room - ENTRY_BYTES
        is_random = crop.kind == "random"
        rngs = generators(request, inner.random_stages) if is_random else itertools.repeat(None)
        entries = self._entries(files)
        saved = {at for at, entry in entries.items() if folder.has(entry)}
        data = self._field.contents(request, {at: f for at, f in files.items() if at not in saved})
        sound, slots = self._sound(request)
        rows = zip(keys, rngs, *sound[slots].T.tolist(), strict=False)
        for at, (key, rng, version, height, width) in enumerate(rows):
            check_cancelled()
            box = None
            if (pixels := held.get(key)) is None:
                file = files[at]
                is_sound = version == _version(file)
                if rng and is_sound and height * width * self._channels > room:
                    # Memory will not keep it, so only the crop's rows are needed.
                    box = crop.random_box(height, width, rng)
                    if not entries:
                        top = pictures.decode(
                            data[at], file.name, self._channels, crop.spare, box[3]
                        )
                        resize_into(out[at], top.pixels, box)
                        continue
                    if self._crop_saved(out[at], entries[at], width, box):
                        continue
                if at not in saved or (pixels := folder.peek(entries[at])) is None:
                    if at in saved:  # but damaged, or just evicted
                        data |= self._field.contents(request, {at: file})
                    pixels = self._decoded(data[at], file.name)
                    # Remote files are smaller and dearer, so the first epoch leaves them the room.
                    if entries and (is_sound or inner.bottleneck != "latency"):
                        folder.put(entries[at], pixels, persist=True, no_evict=True)
                sound[slots[at]] = _version(file), *pixels.shape[:2]
                if pixels.nbytes <= room:
                    self._kept.put(key, pixels)
            if rng is None:
                out[at] = pixels
            else:
                height, width, _ = pixels.shape
                resize_into(out[at], pixels, box or crop.random_box(height, width, rng))
        return fields

    def _crop_saved(self, out: Pixels, entry: Key, width: int, box: IntegerBox) -> bool:
        """Reads just the box's rows from `cache_dir`. Returns whether they were there."""
        left, top, right, bottom = box
        band = np.empty((bottom - top, width, self._channels), np.uint8)
        if found := self._folder.copy_parts(entry, [(top * band[0].size, band.data.cast("B"))]):
            resize_into(out, band, (left, 0, right, len(band)))
        return found

    def _decoded(self, data: Contents, name: str) -> Pixels:
        """Does all the work that is the same in every epoch."""
        crop = self._crop
        pixels, whole = pictures.decode(data, name, self._channels, crop.spare)
        if crop.kind == "random":
            return pixels
        out = np.empty((crop.height, crop.width, self._channels), np.uint8)
        resize_into(out, pixels, crop.fixed_box(whole))
        return out

    def _entries(self, files: Mapping[int, Encoded]) -> dict[int, Key]:
        """Returns the keys of the files' pictures in `cache_dir`, if there is one."""
        if not self._folder.has_folder:
            return {}
        return {at: ("picture", self._settings, file.key) for at, file in files.items()}

    def _sound(self, request: Request) -> tuple[Int32[np.ndarray, "rows 3"], Rows]:
        """Returns a table of the files that are known to be sound, and the rows' places in it.

        It has the version, height and width of those that this process has had whole, and
        zeros for the others. Where rows cannot be noted, it is a blank one for this read.
        """
        table, rows = None, request.rows
        if len(self) <= _MOST_NOTED_ROWS and not self._inner.description.random_stages:
            table = self._memory.pin("sound", 0, lambda: np.zeros((len(self), 3), np.int32))
        if table is None:
            return np.zeros((len(rows), 3), np.int32), np.arange(len(rows))
        return table, rows


def _version(file: Encoded) -> int:
    """Returns a number, never 0, that changes if a row's file is replaced during a run."""
    content = file.content
    return (len(content) if isinstance(content, bytes) else hash(content.stamp)) % (2**31 - 1) + 1
