"""From files on disk to fixed-shape, masked batches inside a jitted JAX step."""

import importlib

__version__ = "0.1.0"

# Names are imported on first use, so that the command and its workers start without JAX.
# Type checkers and editors read the same names from `__init__.pyi`.
_MODULES = {
    "prepare": "corpus.prepare",
    "DataError": "errors",
    "load_pickle": "host.pickles",
    "save_pickle": "host.pickles",
    "mean_std": "host.statistics",
    "ShardWriter": "io.shard_writer",
    "Batch": "loader.batch",
    "Loader": "loader.loader",
    "Balanced": "loader.orders",
    "Resident": "loader.resident",
    "decode": "ops.byte_codes",
    "embed": "ops.byte_codes",
    "encode": "ops.byte_codes",
    "mask_tokens": "ops.masked_lm",
    "mlm_inputs": "ops.masked_lm",
    "masked_mean": "ops.masking",
    "Moments": "ops.moments",
    "moments": "ops.moments",
    "normalize": "ops.normalization",
    "unnormalize": "ops.normalization",
    "length_mask": "ops.padding",
    "pad_ragged": "ops.padding",
    "segment_mask": "ops.segments",
    "Arrays": "sources.arrays",
    "FileBlocks": "sources.file_blocks",
    "mix": "sources.mixing",
    "NpyFolder": "sources.npy_folder",
    "Source": "sources.protocol",
    "Records": "sources.records",
    "Sequences": "sources.sequences",
    "split": "sources.splitting",
    "TokenShards": "sources.token_shards",
}

__all__ = sorted(_MODULES)


def __getattr__(name: str) -> object:
    if name == "mini_tf":
        return importlib.import_module("jaxbatch.mini_tf")
    if name not in _MODULES:
        raise AttributeError(f"module 'jaxbatch' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"jaxbatch.{_MODULES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
