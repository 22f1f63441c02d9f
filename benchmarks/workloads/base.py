"""What a workload gives the contenders."""

import abc
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar

import jax
import numpy as np

import jaxbatch as jb

Outputs = tuple[jax.Array, ...]


class Workload(abc.ABC):
    """A data set that `write` has put in a folder. An instance is that data as the peers get it.

    Every contender ends with the arrays of `finish`, on the device.
    """

    name: ClassVar[str]
    batch: ClassVar[int]
    # How many times as fast jaxbatch should be as the best library, and as the hand-written loop.
    over_libraries: ClassVar[float]
    over_hand: ClassVar[float]
    outputs: ClassVar[int]  # how many arrays `finish` gives
    rows: int

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __len__(self) -> int:
        return self.rows

    def __reduce__(self) -> tuple:  # a worker process opens the files again
        return type(self), (self.folder,)

    @staticmethod
    @abc.abstractmethod
    def write(folder: Path, scale: float) -> None: ...

    @staticmethod
    @abc.abstractmethod
    def source(folder: Path, **cache: int) -> jb.Source: ...

    @staticmethod
    @abc.abstractmethod
    def transform(batch: jb.Batch) -> Outputs:
        """Gives jaxbatch's outputs."""

    @classmethod
    def loader(cls, folder: Path, **cache: int) -> jb.Loader:
        return cls.loader_of(cls.source(folder, **cache))

    @classmethod
    def loader_of(cls, source: jb.Source) -> jb.Loader:
        def transform(batch: jb.Batch) -> Outputs:
            return *cls.transform(batch), batch.valid

        return jb.Loader(source, cls.batch, transform=transform)

    @abc.abstractmethod
    def __getitem__(self, row: int) -> tuple: ...

    @abc.abstractmethod
    def collate(self, records: list[tuple]) -> tuple[np.ndarray, ...]:
        """Turns records into the arguments of `finish`."""

    @staticmethod
    @abc.abstractmethod
    def finish(*arrays: np.ndarray) -> Outputs: ...

    @abc.abstractmethod
    def gather(self, rows: np.ndarray) -> tuple[np.ndarray, ...]:
        """Fetches a whole batch as an expert would, for `finish`."""

    def batches(self, rng: np.random.Generator) -> Iterable[np.ndarray]:
        """Returns an epoch's batches of rows, as an expert would choose them."""
        order = rng.permutation(self.rows)
        return (order[at : at + self.batch] for at in range(0, self.rows, self.batch))

    @abc.abstractmethod
    def tf_data(self, tf: Any) -> dict[str, Any]:
        """Returns data sets of the arguments of `finish`."""

    @staticmethod
    @abc.abstractmethod
    def checksums(*outputs: np.ndarray) -> np.ndarray:
        """Returns an exact number for each row, which its padding does not change."""


class Fixed(Workload):
    """Rows of one size, each with a label, which the peers hold in memory."""

    outputs = 2
    x: np.ndarray
    labels: np.ndarray

    def __getitem__(self, row):
        return self.x[row], self.labels[row]

    def collate(self, records):
        """Is faster than either Grain's or PyTorch's own."""
        return tuple(np.array(column) for column in zip(*records, strict=True))

    def gather_plainly(self, rows):
        return self.x.take(rows, axis=0), self.labels[rows]

    def gather(self, rows):
        out = aligned((len(rows), *self.x.shape[1:]), self.x.dtype)
        return self.x.take(rows, axis=0, out=out, mode="clip"), self.labels[rows]

    def tf_data(self, tf):
        x, labels = tf.constant(self.x), tf.constant(self.labels)
        rows = tf.data.Dataset.from_tensor_slices((x, labels)).cache()
        numbers = tf.data.Dataset.range(self.rows).shuffle(self.rows).batch(self.batch)
        return {
            "cached": rows.shuffle(self.rows).batch(self.batch),
            "batched gather": numbers.map(lambda at: (tf.gather(x, at), tf.gather(labels, at))),
        }


class Variable(Workload):
    """Rows of different lengths. All contenders pad to jaxbatch's widths, so none recompiles."""

    lengths: np.ndarray

    def __init__(self, folder: Path, widths: np.ndarray | None = None) -> None:
        super().__init__(folder)
        self.widths = self.widths_in(folder) if widths is None else widths

    def __reduce__(self) -> tuple:
        return type(self), (self.folder, self.widths)

    @classmethod
    def widths_in(cls, folder: Path) -> np.ndarray:
        return np.array(jb.Loader(cls.source(folder, cache_bytes=0), 1).widths)

    def set_lengths(self, lengths: Iterable[int]) -> None:
        self.lengths = np.array(lengths, np.int32)
        self.rows = len(self.lengths)
        self._buckets = np.searchsorted(self.widths, self.lengths).astype(np.uint8)

    def width(self, longest: int) -> int:
        return self.widths[self.widths.searchsorted(longest)]

    def batches(self, rng):
        order = rng.permutation(self.rows)
        order = order[np.argsort(self._buckets[order], kind="stable")]
        starts = rng.permutation(np.arange(0, self.rows, self.batch))
        return (order[at : at + self.batch] for at in starts)

    def bucketed(self, rows: Any, **options: Any) -> dict[str, Any]:
        """Takes a `tf.data` set whose rows begin with their lengths."""
        batches = (
            rows.cache()
            .shuffle(self.rows)
            .bucket_by_sequence_length(
                lambda length, *fields: length,
                (self.widths + 1).tolist(),
                [self.batch] * (len(self.widths) + 1),
                pad_to_bucket_boundary=True,
                **options,
            )
        )
        return {"cached and bucketed": batches}


def aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Returns an empty array that JAX reads in place on a CPU, as it does jaxbatch's."""
    memory = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + 64, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % 64)


def lognormal_lengths(count: float, mean: float, sigma: float, longest: int) -> np.ndarray:
    lengths = np.random.default_rng(0).lognormal(mean, sigma, round(count))
    return lengths.clip(16, longest).astype(np.int32)
