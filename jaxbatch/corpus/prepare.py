"""Turns a corpus into shards or token files: a pass to count and hash it, then those that write."""

import dataclasses
import os
import sys
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from pathlib import Path
from typing import Any, NamedTuple

from jaxbatch import arguments
from jaxbatch.corpus.dev_split import DevSplit, HashSplit, ShuffleSplit
from jaxbatch.corpus.flat_job import FlatJob
from jaxbatch.corpus.folder import VERSION, OutputFolder, ShardSummary, read_config
from jaxbatch.corpus.instances import InstanceBuilder
from jaxbatch.corpus.job import Job
from jaxbatch.corpus.masked_job import MaskedJob
from jaxbatch.corpus.recipe import DEV_SHARE, MAX_BAD_SHARE, Recipe
from jaxbatch.corpus.records import Corpus, SourceCorpus
from jaxbatch.corpus.writing import RankWriter, pool
from jaxbatch.errors import DataError
from jaxbatch.formats.text.tokenizer import load_tokenizer
from jaxbatch.permutation import MAX_SEED, MAX_SIZE
from jaxbatch.sources.core.protocol import Source
from jaxbatch.sources.custom import SourceLike, as_source
from jaxbatch.storage.listing import StrPath
from jaxbatch.terminal import escaped

_EXECUTOR_WORKERS = 16


class Summary(NamedTuple):
    """What `prepare` did for one rank."""

    records: int
    bad_records: int
    shards: list[ShardSummary]
    config: dict[str, Any]


def prepare(
    inputs: StrPath | Iterable[StrPath] | SourceLike,
    out: StrPath,
    *,
    tokenizer: Any,
    flat: bool = False,
    eos: str | None = None,
    format: str = "auto",
    column: str = "text",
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
    """Tokenizes a corpus into `train/` and `dev/`, and describes the result in `config.json`.

    The corpus is streamed. The files are the same for any workers or executor, and a shard that
    was finished with the same corpus and settings is kept. A bad record is reported on standard
    error and skipped.

    Args:
        inputs: Any source with text, or files or folders of tables, JSON lines or plain text.
        out: The folder to write to.
        tokenizer: A `tokenizer.json`, a name on the Hugging Face Hub, or a `tokenizers.Tokenizer`.
        flat: Whether to write token files for `TokenFile`, rather than masked-LM shards.
        eos: The token after each document in a flat file, by default the tokenizer's own.
        format: `"jsonl"`, `"lines"`, `"paragraphs"`, `"documents"` or `"parquet"`. `"auto"` looks
            at each file.
        column: The text's field, key or column.
        encoding: That of the files without a byte-order mark, by default UTF-8.
        epochs: The training shards to write, each with its own cells and masks.
        seed: Decides the dev split, the cells, the contexts and the masks.
        dev_share: Each record's chance of going to dev. Its text and the seed decide, so it keeps
            its side as the corpus grows.
        max_bad_share: With more bad records than this, it stops with a `DataError`.
        workers: The processes to spawn, by default none. With `executor`, how many of its workers
            to keep busy, by default 16.
        executor: Any `concurrent.futures.Executor`. Its workers need no access to the files.
        rank, world_size: For a job array: which of how many jobs this is.
        progress: Whether to show a bar on a terminal.
        **recipe: `context`, `max_length`, `max_context`, `max_cell`, `masks`, `mask_rate`,
            `column_mask_rate` and `max_predictions`.

    Notes:
        - Text gives `[CLS] text [SEP]`, in as many instances as it needs. A table gives `[CLS]
          context [SEP] cell [SEP] ... cell [SEP]`, with token type 1 from its first cell. `[CLS]`
          and `[SEP]` stand for what the tokenizer's template puts around a text.
        - A cell is `name | type | value`, with a random non-empty value of its column, or else its
          `sample_value`. Columns past `max_length` are dropped whole, but the first is cut to fit.
        - `context="nearest"` gives one instance, with the tokens nearest the table on a random
          side. `"windows"` gives one for each window of whole sentences, from both sides.
        - Masked are the name and type of a fifth of the columns, rounded up, and 15% of a context
          or text, at least one token. Under `max_predictions` the columns come first. Of the masked
          tokens, 80% become `[MASK]`, 10% a random token that is not special, and 10% stay.
        - Text is put in Unicode's form NFC, and a `[SEP]` in it stays text. Instances are in the
          corpus's order. Only a document of over 100,000 characters in the format `"documents"` is
          dealt to both train and dev, in pieces.
        - A folder's README, licence and `dataset_info.json` are reported and passed over. An
          archive, a binary file and a file with no good record are errors, before anything is
          written.
        - Each job of an array reads the whole corpus and tokenizes its share. The first to end
          writes `config.json`, without which `TokenFile` and `TokenShards` refuse a local folder.
    """
    known = [field.name for field in dataclasses.fields(Recipe)]
    for name in recipe.keys() - set(known):
        raise TypeError(f"Unknown option {name!r}. Instances take {arguments.listed(known)}.")
    instance_recipe = Recipe(**recipe)
    epochs = arguments.integer("epochs", epochs, 1, 10_000)
    _check_kind(flat, eos, instance_recipe, epochs)
    seed = arguments.integer("seed", seed, 0, MAX_SEED)
    dev_share = arguments.number("dev_share", dev_share, 0, 1)
    max_bad_share = arguments.number("max_bad_share", max_bad_share, 0, 1)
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

    source, paths = None, list[StrPath]()
    if isinstance(inputs, Source | Mapping):
        if format != "auto" or encoding is not None:
            raise ValueError("format and encoding are for files. With a source, leave them out.")
        source = as_source(inputs)
    else:
        paths += [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    _check_apart(paths, Path(out))
    encoder = load_tokenizer(tokenizer)
    before = read_config(Path(out))
    earlier = before.get("files", ()) if before.get("format_version") in (1, 2) else ()
    if flat:
        eos_id = encoder.end_of_text(eos or getattr(tokenizer, "eos_token", None))
        separator = encoder.tokens[eos_id]
    else:
        # This refuses an unsuitable tokenizer before the corpus is read.
        InstanceBuilder(encoder, instance_recipe)
        separator = None
    corpus = (
        Corpus(paths, format, encoding, column=column, separator=separator, earlier=earlier)
        if source is None
        else SourceCorpus(source, column, separator)
    )
    if corpus.passed_over:
        names = arguments.listed(corpus.passed_over, 3)
        print(escaped(f"Not documents, and so passed over: {names}"), file=sys.stderr)
    hashed = HashSplit(seed, dev_share)
    records, corpus_hash, part_starts = corpus.survey(hashed, progress)
    if not 0 < records <= MAX_SIZE:
        raise DataError(
            f"Found {records:,} records in {arguments.listed(corpus.paths, 3)}, but a corpus needs "
            f"from 1 to {MAX_SIZE:,}."
        )
    shuffled = ShuffleSplit(seed, dev_share, records)
    job: Job
    if flat:
        job = FlatJob(encoder.packed, column, eos_id, records, part_starts, world_size)
    else:
        job = MaskedJob(encoder.packed, instance_recipe, column, seed, epochs, records, world_size)
    settings = {
        **job.settings,
        "seed": seed,
        "world_size": world_size,
        "records": records,
        "dev_records": shuffled.dev_records,
        "corpus_sha256": corpus_hash,
        "tokenizer_sha256": encoder.hashes.saved,
    }
    # These count only where they change the files, so that a rerun keeps the ones that are right.
    unusual = {} if column == "text" else {"column": column}
    revision = {} if encoder.revision == 1 else {"tokenizer_revision": encoder.revision}
    folder = OutputFolder(Path(out), job, job.shuffled_version, settings | unusual | revision)
    dev: DevSplit = shuffled
    if not _was_shuffled(folder, before, corpus_hash, dev_share):
        dev = hashed
        if dev.dev_records == records and dev_share < 1:
            raise DataError(
                f"All {records:,} of the records fell to dev, which leaves none to train on. Add "
                "more, or use another seed, or set dev_share to 0."
            )
        settings |= {
            "dev_share": dev_share,
            "dev_records": dev.dev_records,
            "vocabulary_sha256": encoder.hashes.vocabulary,
        }
        folder = OutputFolder(Path(out), job, VERSION, settings | unusual | revision)
    folder.claim()
    folder.remove_leftovers(rank, world_size)

    writer = RankWriter(corpus, job, dev, folder, rank, max_bad_share, progress)
    with pool(executor, workers) as running:
        shards = writer.write(running, workers)
    config = {
        "tokenizer": os.fspath(tokenizer) if isinstance(tokenizer, str | os.PathLike) else None,
        "vocab_size": encoder.vocab_size,
        "special_tokens": encoder.special,
        "files": corpus.names,
        "format": format,
        **({"column": column} if flat else {"epochs": epochs}),
        **settings,
    }
    return Summary(writer.records, writer.bad_records, shards, folder.write_config(config))


def _was_shuffled(
    folder: OutputFolder, config: dict[str, Any], corpus_hash: str, dev_share: float
) -> bool:
    """Whether a shuffle chose the folder's dev records, so that a rerun must use one too."""
    if not config:
        return any(map(folder.finished, folder.shards()))
    if config.get("format_version") not in (1, 2):
        return False
    if config.get("corpus_sha256") != corpus_hash and (dev_share or config.get("dev_records")):
        raise ValueError(
            f"{str(folder.root)!r} was prepared from other records, by a release whose dev split "
            "depends on all records. So documents would change sides. Prepare only the new files "
            "into another folder, and give the source a list of both. Or, for a new split that "
            "will last, prepare the whole corpus into another."
        )
    return True


def _check_kind(flat: bool, eos: str | None, recipe: Recipe, epochs: int) -> None:
    """Raises if an option belongs to the other kind of output."""
    if not isinstance(flat, bool):
        raise TypeError(f"flat must be True or False, but it is {flat!r}.")
    if not flat and eos is not None:
        raise ValueError("eos has no use without flat, which writes flat token files.")
    given, usual = vars(recipe) | {"epochs": epochs}, vars(Recipe()) | {"epochs": 1}
    if flat and (name := next((n for n in given if given[n] != usual[n]), None)):
        raise ValueError(f"{name} is for masked-LM shards, and has no use with flat. Leave it out.")


def _check_apart(inputs: list[StrPath], out: Path) -> None:
    """Raises if the output folder is a file, or lies inside an input."""
    if out.exists() and not out.is_dir():
        raise ValueError(f"The output must be a folder, but {str(out)!r} is a file.")
    for path in inputs:
        if out.resolve().is_relative_to(Path(path).resolve()):
            raise ValueError(
                f"The output folder {str(out)!r} is inside the input {os.fspath(path)!r}, so a "
                "rerun would read it as part of the corpus. Choose another folder."
            )
