"""Padded skeleton sequences, under their legacy name.

New code is faster with `jb.Loader(jb.NpyFolder(path, axis=1))`, which compiles a step a few times
rather than at most batches, and sends lengths in place of a mask as large as the batch.
"""

import functools
import random
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Array, Float32

from jaxbatch import arguments
from jaxbatch.columns.padding import Places, pad
from jaxbatch.errors import DataError
from jaxbatch.formats.sequences.features import NamedFiles
from jaxbatch.plan.shapes import ShapeOptions, settle_shapes
from jaxbatch.read.schema import cast
from jaxbatch.sources.custom import as_source
from jaxbatch.sources.npy_folder import NpyFolder
from jaxbatch.storage.listing import StrPath, portable_name

Padded = Float32[Array, "batch features time joints persons"]


class BatchGenerator:
    """Batches from a folder of `.npy` files shaped `(num_features, T, num_joints, num_person)`.

    Args:
        sample_rate: Keeps every `sample_rate`-th frame, from frame 0.
        seed: Decides the shuffles. Python's global generator is left alone.
        buckets: As for `jb.Loader`. A batch is then padded to the narrowest width that it fits in,
            rather than to its longest sequence.

    Attributes:
        list_of_examples: The file names, in the order that batches take them.
        index: The place there of the next batch.
    """

    def __init__(
        self,
        features_path: StrPath,
        sample_rate: int,
        num_features: int,
        num_joints: int,
        num_person: int,
        *,
        seed: int = 42,
        buckets: int | Sequence[int] | None = None,
    ) -> None:
        self.features_path = features_path
        self.sample_rate = arguments.integer("sample_rate", sample_rate, 1)
        self.num_features = arguments.integer("num_features", num_features, 1)
        self.num_joints = arguments.integer("num_joints", num_joints, 1)
        self.num_person = arguments.integer("num_person", num_person, 1)
        self.list_of_examples: list[str] = []
        self.index = 0
        self._random, self._buckets = random.Random(arguments.integer("seed", seed, 0)), buckets

    def read_data(self) -> None:
        """Lists the folder's `.npy` files, in shuffled order."""
        vars(self).pop("_folder", None)
        self.list_of_examples = [f"{name}.npy" for name in self._folder[1]]
        self._random.shuffle(self.list_of_examples)

    def reset(self) -> None:
        """Starts again, in a new order."""
        self.index = 0
        self._random.shuffle(self.list_of_examples)

    def has_next(self) -> bool:
        """Returns whether any examples are left."""
        return self.index < len(self.list_of_examples)

    def num_batches(self, batch_size: int) -> int:
        """Returns the batches in a whole pass, the short last one included."""
        return -(-len(self.list_of_examples) // arguments.integer("batch_size", batch_size, 1))

    def next_batch(self, batch_size: int) -> tuple[Padded, Padded]:
        """Returns the next examples, and a mask that is 1 on their frames and 0 past them."""
        stop = self.index + arguments.integer("batch_size", batch_size, 1)
        names = self.list_of_examples[self.index : stop]
        if not len(names):
            raise IndexError("No examples are left. Call read_data() first, or reset().")
        source, _, widths = self._folder
        features = source.read(np.array([self._row(name) for name in names]))["features"]
        slots, lengths = np.arange(len(names)), features.lengths
        width = next((w for w in widths if w >= lengths.max()), int(lengths.max()))
        places = Places(slots, None, 0 * slots, lengths)
        batch = pad(features, places, len(names), width, np.zeros((), features.dtype))
        batch = cast("features", batch, np.dtype(np.float32))
        mask = np.empty_like(batch)
        mask[...] = (np.arange(width) < lengths[:, None])[:, None, :, None, None]
        self.index = stop
        return jax.device_put((batch, mask))

    @functools.cached_property
    def _folder(self) -> tuple[NpyFolder, dict[str, int], tuple[int, ...]]:
        """The source, each name's row in it, and the widths."""
        shape = (self.num_features, None, self.num_joints, self.num_person)
        names = [n for n in NamedFiles(self.features_path, ".npy").choose(None) if "/" not in n]
        source = NpyFolder(
            self.features_path, axis=1, stride=self.sample_rate, names=names, shape=shape
        )
        widths: tuple[int, ...] = ()
        if self._buckets is not None:
            options = ShapeOptions(buckets=self._buckets)
            widths = settle_shapes(as_source(source).description, 1, options).public_widths()
        return source, {name: row for row, name in enumerate(source.names or ())}, widths

    def _row(self, name: str) -> int:
        stem, rows = portable_name(name).removesuffix(".npy"), self._folder[1]
        if stem not in rows:
            raise DataError(
                f"list_of_examples has {name!r}, which was not among the .npy files of "
                f"{self.features_path!r}. Check the name, or call read_data() again."
            )
        return rows[stem]
