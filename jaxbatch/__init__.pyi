from jaxbatch.errors import DataError as DataError
from jaxbatch.host.pickles import load_pickle as load_pickle
from jaxbatch.host.pickles import save_pickle as save_pickle
from jaxbatch.host.statistics import mean_std as mean_std
from jaxbatch.loader.batch import Batch as Batch
from jaxbatch.loader.loader import Loader as Loader
from jaxbatch.loader.orders import Balanced as Balanced
from jaxbatch.ops.byte_codes import decode as decode
from jaxbatch.ops.byte_codes import embed as embed
from jaxbatch.ops.byte_codes import encode as encode
from jaxbatch.ops.masking import masked_mean as masked_mean
from jaxbatch.ops.moments import Moments as Moments
from jaxbatch.ops.moments import moments as moments
from jaxbatch.ops.normalization import normalize as normalize
from jaxbatch.ops.normalization import unnormalize as unnormalize
from jaxbatch.sources.arrays import Arrays as Arrays
from jaxbatch.sources.file_blocks import FileBlocks as FileBlocks
from jaxbatch.sources.protocol import Source as Source
from jaxbatch.sources.records import Records as Records
from jaxbatch.sources.splitting import split as split

__version__: str
