"""From files on disk to fixed-shape, masked batches inside a jitted JAX step."""

from jaxbatch.errors import DataError
from jaxbatch.loader.batch import Batch
from jaxbatch.loader.loader import Loader
from jaxbatch.loader.orders import Balanced
from jaxbatch.ops.byte_codes import decode, embed, encode
from jaxbatch.ops.masking import masked_mean
from jaxbatch.sources.arrays import Arrays
from jaxbatch.sources.file_blocks import FileBlocks
from jaxbatch.sources.protocol import Source
from jaxbatch.sources.records import Records
from jaxbatch.sources.splitting import split

__version__ = "0.1.0"

__all__ = [
    "Arrays",
    "Balanced",
    "Batch",
    "DataError",
    "FileBlocks",
    "Loader",
    "Records",
    "Source",
    "decode",
    "embed",
    "encode",
    "masked_mean",
    "split",
]
