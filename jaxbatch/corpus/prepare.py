"""Turns a corpus into epoch shards: one pass to count and hash it, then one for each epoch."""

import dataclasses
import hashlib
import os
import zlib
from collections.abc import Iterable
from concurrent.futures import Executor
from pathlib import Path
from typing import Any, NamedTuple

from jaxbatch import arguments
from jaxbatch.corpus.folder import OutputFolder, ShardSummary
from jaxbatch.corpus.instances import Builder
from jaxbatch.corpus.recipe import DEV_SHARE, MAX_BAD_SHARE, MAX_DEV_RECORDS, Recipe, share
from jaxbatch.corpus.records import Corpus
from jaxbatch.corpus.run import Run
from jaxbatch.corpus.tasks import RankShare
from jaxbatch.corpus.tokenizer import load_tokenizer
from jaxbatch.corpus.workers import pool
from jaxbatch.errors import DataError
from jaxbatch.permutation import MAX_SEED, MAX_SIZE
from jaxbatch.storage.listing import StrPath

_EXECUTOR_WORKERS = 16


class Summary(NamedTuple):
    """What `prepare` did for one rank."""

    records: int
    bad_records: int
    shards: list[ShardSummary]
    config: dict[str, Any]


def prepare(
    inputs: StrPath | Iterable[StrPath],
    out: StrPath,
    *,
    tokenizer: Any,
    format: str = "auto",
    encoding: str | None = None,
    epochs: int = 1,
    seed: int = 0,
    dev_share: float = DEV_SHARE,
    max_bad_share: float = MAX_BAD_SHARE,
    workers: int | None = None,
    executor: Executor | None = None,
    rank: int = 0,
    world_size: int = 1,
    progress: bool = True,
    **recipe: Any,
) -> Summary:
    """Writes `config.json`, `train/epoch_{e}.shard{rank}.h5` and `dev/epoch_0.shard{rank}.h5`.

    The corpus is streamed. The files are the same for any workers or executor, and a shard that
    was finished with the same corpus and settings is kept. A bad record is reported on standard
    error and skipped.

    Args:
        inputs: Files or folders of JSON lines or plain text, gzipped or not.
        out: The folder to write to.
        tokenizer: A `tokenizer.json`, a name on the Hugging Face Hub, or a `tokenizers.Tokenizer`.
        format: `"jsonl"`, `"lines"` or `"paragraphs"`. `"auto"` looks at each file.
        encoding: That of the files without a byte-order mark, by default UTF-8.
        epochs: The training shards to write, each with its own cells and masks.
        seed: Decides the dev split, the cells, the contexts and the masks.
        dev_share: The share of the records that go to dev, up to 100,000.
        max_bad_share: With more bad records than this, it stops with a `DataError`.
        workers: The processes to spawn, by default none. With `executor`, how many of its workers
            to keep busy, by default 16.
        executor: Any `concurrent.futures.Executor`. Its workers need no access to the files.
        rank, world_size: For a job array: this job takes every `world_size`-th record from `rank`.
        progress: Whether to show a bar on a terminal.
        **recipe: `context`, `max_length`, `max_context`, `max_cell`, `masks`, `mask_rate`,
            `column_mask_rate` and `max_predictions`.
    """
    known = [field.name for field in dataclasses.fields(Recipe)]
    for name in recipe.keys() - set(known):
        raise TypeError(f"Unknown option {name!r}. Instances take {arguments.listed(known)}.")
    how = Recipe(**recipe)
    epochs = arguments.integer("epochs", epochs, 1, 10_000)
    seed = arguments.integer("seed", seed, 0, MAX_SEED)
    dev_share, max_bad_share = share("dev_share", dev_share), share("max_bad_share", max_bad_share)
    world_size = arguments.integer("world_size", world_size, 1, 100_000)
    rank = arguments.integer("rank", rank, 0, world_size - 1)
    if executor is not None and not isinstance(executor, Executor):
        raise TypeError(
            f"executor must be a concurrent.futures.Executor, but it is {executor!r}. "
            "For Dask, pass client.get_executor()."
        )
    if workers is None:
        workers = 1 if executor is None else _EXECUTOR_WORKERS
    workers = arguments.integer("workers", workers, 1, 1_024)

    inputs = [inputs] if isinstance(inputs, str | os.PathLike) else list(inputs)
    corpus = Corpus(inputs, format, encoding)
    _check_apart(inputs, Path(out))
    encoder = load_tokenizer(tokenizer)
    Builder(encoder, how)  # refuses an unsuitable tokenizer before the corpus is read
    records, corpus_hash = corpus.survey(progress)
    if not 0 < records <= MAX_SIZE:
        raise DataError(
            f"Found {records:,} records in {arguments.listed(corpus.paths, 3)}, but a corpus needs "
            f"from 1 to {MAX_SIZE:,}."
        )
    dev_records = min(int(round(records * dev_share, 6)), MAX_DEV_RECORDS)
    own = RankShare(encoder.packed, how, seed, records, dev_records, rank, world_size)
    settings = {
        **dataclasses.asdict(how),
        **{name: getattr(own, name) for name in ("seed", "world_size", "records", "dev_records")},
        "corpus_sha256": corpus_hash,
        "tokenizer_sha256": hashlib.sha256(zlib.decompress(encoder.packed)).hexdigest(),
    }
    if encoder.revision > 1:
        settings["tokenizer_revision"] = encoder.revision
    folder = OutputFolder(Path(out), settings)
    folder.claim(epochs, world_size)
    folder.remove_leftovers(rank, world_size)

    shards: list[ShardSummary] = []
    with pool(executor, workers) as running:
        run = Run(corpus, own, folder, running, workers, max_bad_share, progress)
        for epoch in range(epochs):
            shards += run.epoch(epoch)
    config = {
        "tokenizer": os.fspath(tokenizer) if isinstance(tokenizer, str | os.PathLike) else None,
        "vocab_size": encoder.vocab_size,
        "special_tokens": encoder.special,
        "files": corpus.names,
        "format": format,
        "epochs": epochs,
        **settings,
    }
    bad = sum(shard.bad_records for shard in shards[:2])  # epoch 0 has each record once
    return Summary(len(own.numbers), bad, shards, folder.write_config(config))


def _check_apart(inputs: list[StrPath], out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise ValueError(f"The output must be a folder, but {str(out)!r} is a file.")
    for path in inputs:
        if out.resolve().is_relative_to(Path(path).resolve()):
            raise ValueError(
                f"The output folder {str(out)!r} is inside the input {os.fspath(path)!r}, so a "
                "rerun would read it as part of the corpus. Choose another folder."
            )
