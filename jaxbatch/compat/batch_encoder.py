"""Byte blocks for file-type classification, under their legacy names.

Encodings are `int32` JAX arrays. New code is faster with `jb.Loader`, `jb.FileBlocks` and
`jb.encode`, which expand the bytes inside the training step.
"""

import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float32, Int32, Integer, UInt8

from jaxbatch import arguments
from jaxbatch.ops.byte_codes import SCHEMES, as_bytes, decode, encode
from jaxbatch.permutation import MAX_SEED, Use, fold, make_key
from jaxbatch.plan.orders import Shuffle
from jaxbatch.sources.core.probing import runs_of
from jaxbatch.sources.core.protocol import Rows
from jaxbatch.sources.custom import as_source
from jaxbatch.sources.file_blocks import FileBlocks
from jaxbatch.storage.listing import StrPath, list_files, portable_name

_READ_ROWS = 256


def _encode_blocks(scheme: str, blocks: Iterable[Any]) -> Int32[Array, "blocks size width"]:
    if getattr(blocks, "ndim", None) != 2:
        rows = [as_bytes(block) for block in blocks]
        for place, row in enumerate(rows):
            if row.ndim != 1 or row.shape != rows[0].shape:
                raise ValueError(
                    f"Block {place} has shape {row.shape}, and block 0 has {rows[0].shape}. "
                    "Pass a list of blocks of one size, with short ones padded with zeros."
                )
        blocks = np.stack(rows) if rows else np.zeros((0, 512), np.uint8)
    return encode(as_bytes(blocks), scheme, dtype=jnp.int32)


xs_encoder_one_hot = functools.partial(_encode_blocks, "one_hot")
xs_encoder_8bits01 = functools.partial(_encode_blocks, "8bits01")
xs_encoder_8bits_11 = functools.partial(_encode_blocks, "8bits_11")
xs_encoder_16bits = functools.partial(_encode_blocks, "16bits")
xs_encoder_264bits = functools.partial(_encode_blocks, "264bits")


def decode_8bits_11(blocks: ArrayLike) -> Int32[Array, "blocks size"]:
    """Undoes `xs_encoder_8bits_11`."""
    return decode(blocks, "8bits_11").astype(jnp.int32)


def one_hot(arr: Integer[ArrayLike, "*shape"], num_categories: int) -> Float32[Array, "*shape n"]:
    """Adds an axis of size `num_categories`, with 1 at each value's place."""
    count = arguments.integer("num_categories", num_categories, 1)
    if not isinstance(arr, jax.core.Tracer):
        arr = as_bytes(arr) if isinstance(arr, bytes | bytearray) else np.asarray(arr)
        wrong = arr[(arr < 0) | (arr >= count) | (arr != np.floor(arr))]
        if wrong.size:
            raise ValueError(f"arr holds {wrong[0]}, but the categories are 0 to {count - 1}.")
    # Widened, or 300 categories would wrap around when compared with uint8.
    return jax.nn.one_hot(arr.astype(np.int32), count, dtype=jnp.float32)


def mk_ys_encoder(cat_to_ix: Mapping[Any, int]) -> Callable[[Iterable[Any]], Int32[Array, "n c"]]:
    """Returns a function from category names to one-hot rows."""

    def ys_encoder(cats: Iterable[Any]) -> Int32[Array, "n c"]:
        try:
            numbers = np.array([cat_to_ix[category] for category in cats], np.int32)
        except KeyError as error:
            raise ValueError(
                f"Unknown category {error}. cat_to_ix has {arguments.listed(cat_to_ix)}."
            ) from None
        return one_hot(numbers, len(cat_to_ix)).astype(jnp.int32)

    return ys_encoder


class BatchEncoder:
    """An iterator of `(xs, ys)` that several threads may share.

    It lasts as long as the sampler. A finite sampler's last batch may be short.

    Args:
        sampler: An iterable of objects with `.block` and `.category`, that has
            `.dataset.cat_to_ix`.
        batch_size: The blocks in a batch.
        xs_encoder: A scheme's name, or a function of the list of blocks.

    >>> sampler = BlockSampler(Dataset.new_from_folders("corpus/"))
    >>> xs, ys = next(BatchEncoder(sampler, 4, "16bits"))
    >>> xs.shape, ys.shape
    ((4, 512, 16), (4, 2))
    """

    def __init__(
        self, sampler: Any, batch_size: int, xs_encoder: str | Callable[..., Any] = "one_hot"
    ) -> None:
        if not callable(xs_encoder):
            scheme = arguments.choice("scheme", xs_encoder, SCHEMES)
            xs_encoder = globals()[f"xs_encoder_{scheme}"]
        self.sampler = sampler
        self.batch_size = arguments.integer("batch_size", batch_size, 1)
        self.xs_encoder: Any = xs_encoder
        self.ys_encoder = mk_ys_encoder(sampler.dataset.cat_to_ix)
        self._samples = iter(sampler)
        self._lock = threading.Lock()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[Any, Int32[Array, "batch categories"]]:
        with self._lock:
            taken = itertools.islice(self._samples, self.batch_size)
            samples = [(sample.block, sample.category) for sample in taken]
        if not samples:
            raise StopIteration
        blocks, categories = zip(*samples, strict=True)
        return self.xs_encoder(list(blocks)), self.ys_encoder(list(categories))


class Dataset:
    """A set of files, each with its extension, in the case it is written in, as its category.

    Attributes:
        filenames: The set of paths.
        categories: The sorted categories. That of a file without an extension is `""`.
        cat_to_ix: Each category's place among them.
    """

    def __init__(self, filenames: Iterable[StrPath]) -> None:
        if isinstance(filenames, str | os.PathLike):
            raise TypeError(
                f"filenames must be a list of files, but it is {filenames!r}. "
                "For a folder, use Dataset.new_from_folders."
            )
        self.filenames = {os.fspath(name) for name in filenames}
        self.categories = sorted({_category(name) for name in self.filenames})
        self.cat_to_ix = {category: number for number, category in enumerate(self.categories)}

    @classmethod
    def new_from_folders(cls, *folders: StrPath) -> Self:
        """Takes the files in and below the folders, less hidden ones."""
        return cls(file.path for file in list_files(folders).files)

    def __len__(self) -> int:
        return len(self.filenames)


class Sample(NamedTuple):
    """One block, and its file's category."""

    block: UInt8[np.ndarray, " size"]
    category: str


class BlockSampler:
    """An endless iterator of aligned blocks, with a short last block padded with zeros.

    Args:
        dataset: The files. Empty ones give no blocks.
        group_by: `"by_file"` takes a random block from each file in turn, and `"by_sector"` makes
            every block equally likely.
        seed: Decides the blocks and their order.
        block_size: The bytes in a block.
    """

    def __init__(
        self, dataset: Dataset, group_by: str = "by_file", *, seed: int = 0, block_size: int = 512
    ) -> None:
        self.dataset = dataset
        self.group_by = arguments.choice("group_by", group_by, ("by_file", "by_sector"))
        self._seed = arguments.integer("seed", seed, 0, MAX_SEED)
        self._source = FileBlocks(dataset.filenames, block_size=block_size, label=_category)
        self._reads = self._plan_reads()
        self._ready: Iterator[Sample] = iter(())
        self._lock = threading.Lock()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Sample:
        with self._lock:
            sample = next(self._ready, None)
            if sample is None:
                fields = self._source.read(next(self._reads))
                names = [str(self._source.classes[label]) for label in fields["label"]]
                self._ready = map(Sample, fields["block"], names)
                sample = next(self._ready)
            return sample

    def _plan_reads(self) -> Iterator[Rows]:
        files = runs_of(as_source(self._source), "file")
        first_rows, by_file = files.starts(), self.group_by == "by_file"
        size = len(first_rows) if by_file else len(self._source)
        order = Shuffle(size, self._seed)
        for turn in itertools.count():
            for start in range(0, size, _READ_ROWS):
                picks = order.rows(turn, np.arange(start, min(start + _READ_ROWS, size)))
                if by_file:
                    chance = fold(make_key(self._seed, Use.MEMBERS, turn), picks)[0]
                    picks = first_rows[picks] + (chance * files.counts[picks] >> 32)
                yield picks


def _category(path: StrPath) -> str:
    return portable_name(os.path.splitext(path)[1][1:])
