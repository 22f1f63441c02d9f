from jaxbatch.corpus.prepare import prepare as prepare
from jaxbatch.errors import DataError as DataError
from jaxbatch.io.shard_writer import ShardWriter as ShardWriter
from jaxbatch.loader.batch import Batch as Batch
from jaxbatch.loader.loader import Loader as Loader
from jaxbatch.loader.orders import Balanced as Balanced
from jaxbatch.loader.resident import Resident as Resident
from jaxbatch.ops.byte_codes import decode as decode
from jaxbatch.ops.byte_codes import embed as embed
from jaxbatch.ops.byte_codes import encode as encode
from jaxbatch.ops.masked_lm import mask_tokens as mask_tokens
from jaxbatch.ops.masked_lm import mlm_inputs as mlm_inputs
from jaxbatch.ops.masking import masked_mean as masked_mean
from jaxbatch.ops.padding import length_mask as length_mask
from jaxbatch.ops.padding import pad_ragged as pad_ragged
from jaxbatch.ops.segments import segment_mask as segment_mask
from jaxbatch.sources.arrays import Arrays as Arrays
from jaxbatch.sources.file_blocks import FileBlocks as FileBlocks
from jaxbatch.sources.mixing import mix as mix
from jaxbatch.sources.npy_folder import NpyFolder as NpyFolder
from jaxbatch.sources.protocol import Source as Source
from jaxbatch.sources.records import Records as Records
from jaxbatch.sources.sequences import Sequences as Sequences
from jaxbatch.sources.splitting import split as split
from jaxbatch.sources.token_shards import TokenShards as TokenShards

__version__: str
