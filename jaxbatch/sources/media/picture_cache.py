"""Keeps the decoded layers of pictures: in memory, and in a folder if one is named."""

from collections.abc import Hashable, Sequence

import numpy as np
from jaxtyping import Int32

from jaxbatch.columns.pinned import SlabCache
from jaxbatch.formats.images import pictures
from jaxbatch.formats.images.layers import Layering, Layers
from jaxbatch.sources.core.fingerprints import digest
from jaxbatch.sources.media.encoded import Encoded
from jaxbatch.storage.cache import ENTRY_BYTES, Cache, CacheDir, Key

_ENTRY_VERSION = 2  # of a picture in `cache_dir`. Raise it with any change to the pixels.


class PictureCache:
    """Each layer is an entry, in memory and in the folder."""

    def __init__(self, layering: Layering, cache_bytes: int | None, cache_dir: CacheDir) -> None:
        self._layering, self._memory = layering, Cache(cache_bytes, False)
        self._kept = SlabCache(self._memory)
        self._folder = Cache(0, False if cache_dir is None else cache_dir)
        self._settings = digest([_ENTRY_VERSION, repr(layering), pictures.decoder_versions()])

    @property
    def has_folder(self) -> bool:
        """Whether it has a `cache_dir`."""
        return self._folder.has_folder

    @property
    def held(self) -> "Held":
        """The rows that are in memory."""
        return Held(self._kept, self._layering.count)

    def holds(self, key: Hashable) -> bool:
        """Whether a row is in memory."""
        return key in self._kept.arrays

    def notes(self, rows: int) -> Int32[np.ndarray, "rows 3"] | None:
        """Returns a table of zeros at first, which this process keeps for its user."""
        return self._memory.pin("notes", 0, lambda: np.zeros((rows, 3), np.int32))

    def entries(self, files: Sequence[Encoded]) -> list[Key]:
        """Returns the keys in the folder of the layers that these files give."""
        keys = [file.key for file in files]
        return [("picture", self._settings, *keys, n) for n in range(self._layering.count)]

    def is_saved(self, entries: Sequence[Key]) -> bool:
        """Whether the folder has all of these, though they could be damaged."""
        return all(map(self._folder.has, entries))

    def save(self, entries: Sequence[Key], layers: Layers) -> None:
        """Writes layers to the folder, if it has room."""
        for entry, layer in zip(entries, layers, strict=True):
            self._folder.put(entry, np.ascontiguousarray(layer), persist=True, no_evict=True)

    def load(self, entries: Sequence[Key]) -> Layers | None:
        """Reads layers from the folder, or returns `None` if one is damaged or gone."""
        layers = [self._folder.peek(entry) for entry in entries]
        return None if any(layer is None for layer in layers) else layers

    def load_rows(self, entries: Sequence[Key], width: int, top: int, bottom: int) -> Layers | None:
        """As `load`, but it reads only these rows of the pixels, and leaves those above unset."""
        layers = [np.empty(*layout) for layout in self._layering.layouts(bottom, width)]
        for entry, layer in zip(entries, layers, strict=False):
            part = top * layer.strides[0], layer[top:].data.cast("B")
            if not self._folder.copy_parts(entry, [part]):
                return None
        frame = self.load(entries[len(layers) :])
        return None if frame is None else [*layers, *frame]


class Held:
    """The layers in memory, for one read.

    Attributes:
        pictures: Has the key of each row that it holds.
        room: About how many more bytes of one row's layers would be kept.
    """

    def __init__(self, kept: SlabCache, count: int) -> None:
        self._kept, self.pictures, self._others = kept, kept.arrays, range(1, count)
        self.room = kept.room - count * ENTRY_BYTES

    def get(self, key: Hashable) -> Layers | None:
        """Returns a row's layers, if it has them."""
        if (pixels := self.pictures.get(key)) is None:
            return None
        if not self._others:
            return (pixels,)
        return [pixels, *[self.pictures[key, number] for number in self._others]]

    def put(self, key: Hashable, layers: Layers) -> None:
        """Keeps a row's layers, if they all fit. The picture comes last, and stands for all."""
        if layers[0].nbytes <= self.room and sum(layer.nbytes for layer in layers) <= self.room:
            for number in self._others:
                self._kept.put((key, number), layers[number])
            if all((key, number) in self.pictures for number in self._others):
                self._kept.put(key, layers[0])
