"""HDF5 epochs for masked-LM pretraining on tables, under their legacy names.

New code is shorter with `jaxbatch prepare` or `jb.prepare`, which stream the corpus.
"""

import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxbatch import arguments
from jaxbatch.corpus.instances import (
    Instance,
    InstanceBuilder,
    RandomChoices,
    choose_contexts,
    with_token_text,
)
from jaxbatch.corpus.masked_job import as_json, open_epoch_file
from jaxbatch.corpus.parsing import RecordTable, parse
from jaxbatch.corpus.recipe import CONTEXTS, Recipe
from jaxbatch.corpus.records import Corpus
from jaxbatch.corpus.text_formats import Record
from jaxbatch.errors import DataError
from jaxbatch.formats.text.tokenizer import Tokenizer, load_tokenizer
from jaxbatch.progress import Progress
from jaxbatch.storage.listing import StrPath


def generate_for_epoch(
    table_db: Any, indices: Iterable[int], epoch_file: StrPath, input_formatter: Any, args: Any
) -> None:
    """Writes the instances of `table_db[i]`, for each of `indices`, to the shard `epoch_file`.

    An example that fails is reported on standard error, and the rest go on.

    Args:
        args: With `args.is_master`, one instance in 20 also goes to a `.sample.json` file.
            `args.seed`, by default 0, and the name of `epoch_file` seed the context sampler.
    """
    path, seed = Path(epoch_file), getattr(args, "seed", 0)
    with open_epoch_file(path, sample=args.is_master) as file:
        for index in Progress(indices, desc=path.name, unit=" tables"):
            example, storing = None, False
            try:
                example = table_db[index]
                sampler = ContextSampler(f"{seed}/{path.name}/{index}")
                for instance in input_formatter.get_pretraining_instances_from_example(
                    example, sampler
                ):
                    line = as_json(instance) if file.wants_sample else None
                    input_formatter.remove_unecessary_instance_entries(instance)
                    storing = True
                    file.add(instance, line)
                    storing = False
            except Exception as error:
                if storing and isinstance(error, OSError):  # the disk's fault, not the example's
                    raise
                report = f"Example {index} failed: {_describe(example)}\n{traceback.format_exc()}"
                Progress.write(report, file=sys.stderr)


class ContextSampler:
    """Chooses the contexts of an example whose `.context` is its tokenized `(before, after)`."""

    def __init__(self, seed: int | str = 0) -> None:
        self.choices = RandomChoices(seed)

    def __call__(
        self, example: Any, max_context_length: int, context_sample_strategy: str = "nearest"
    ) -> Iterator[list[Any]]:
        most = arguments.integer("max_context_length", max_context_length, 1)
        strategy = arguments.choice("context strategy", context_sample_strategy, CONTEXTS)
        before, after = example.context
        return iter(choose_contexts(strategy, before, after, most, self.choices, list))


class Example:
    """A table.

    Attributes:
        uuid: Its name.
        columns: Each with `.name`, `.type` and its non-empty `.values`.
        context: The sentences before and after it, as lists of token ids.
    """

    def __init__(self, table: RecordTable, tokenizer: Tokenizer) -> None:
        self._table, self.uuid, self.columns = table, table.uuid, table.columns
        self.context = tokenizer.encode(table.before), tokenizer.encode(table.after)

    def serialize(self) -> dict[str, Any]:
        return self._table._asdict() | {"columns": [column._asdict() for column in self.columns]}


class TableDatabase(Sequence[Example]):
    """The tables in JSON-lines files, whose text it holds in memory.

    A bad line is reported on standard error and left out.
    """

    def __init__(
        self, inputs: StrPath | Iterable[StrPath], tokenizer: Any, *, encoding: str | None = None
    ) -> None:
        self._tokenizer = load_tokenizer(tokenizer)
        self._records: list[Record] = []
        for record in Corpus(inputs, "jsonl", encoding):
            try:
                _table(record)
                self._records.append(record)
            except DataError as error:
                print(record.report(error), file=sys.stderr)

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> Example:  # type: ignore[override]
        return Example(_table(self._records[index]), self._tokenizer)


class InputFormatter:
    """Builds the instances of `jb.prepare`, and takes its options for them."""

    def __init__(self, tokenizer: Any, **recipe: Any) -> None:
        self._tokenizer, self._recipe = load_tokenizer(tokenizer), Recipe(**recipe)
        self._builder = InstanceBuilder(self._tokenizer, self._recipe)

    def get_pretraining_instances_from_example(
        self, example: Example, context_sampler: ContextSampler
    ) -> list[Instance]:
        assert self._recipe.max_context is not None
        found = list(context_sampler(example, self._recipe.max_context, self._recipe.context))
        instances = self._builder.with_contexts(example.columns, found, context_sampler.choices)
        return [with_token_text(instance, self._tokenizer) for instance in instances]

    def remove_unecessary_instance_entries(self, instance: Instance) -> None:
        """Drops the spelled-out tokens, which only the sample file needs."""
        instance.pop("tokens", None)
        instance.pop("masked_lm_labels", None)


def _table(record: Record) -> RecordTable:
    table = parse(record)
    if isinstance(table, str):
        raise DataError("it holds text, but no table.")
    return table


def _describe(example: Any) -> str:
    try:
        return "it could not be read." if example is None else as_json(example.serialize())
    except Exception as error:  # a broken example may not serialize either
        return f"{example!r}, whose serialize() raised {error!r}"
