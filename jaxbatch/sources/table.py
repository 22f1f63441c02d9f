"""A source over Parquet, Arrow, CSV and JSON files, data frames and Hugging Face data sets."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from jaxbatch import arguments
from jaxbatch.columns.column import ArrayColumn, Bottleneck, Column
from jaxbatch.errors import extra
from jaxbatch.sources.core.base import BaseSource
from jaxbatch.sources.core.description import Description, with_time_axes
from jaxbatch.sources.core.fingerprints import digest
from jaxbatch.sources.core.protocol import Fields, Request, Rows
from jaxbatch.sources.core.runs import Runs, check_plannable, column_runs
from jaxbatch.storage.cache import Cache, CacheDir
from jaxbatch.storage.listing import StorageOptions, portable_name

_REBUILT = ("_reader", "_labels", "_columns")  # a worker gets these from the cache


class Table(BaseSource):
    """The rows of a table, with a field for each column.

    Lists that differ in length are variable-length fields, and a struct's members are named
    `outer/inner`. Text, bytes, dates and integers that need 64 bits are host fields.

    Args:
        data: Parquet, Arrow, CSV, TSV or JSON: a file, a pattern, a folder, a URL or a list of
            these. Or a `save_to_disk` folder, an Arrow table, a pandas or Polars frame, or a
            Hugging Face data set.
        fields: The columns to read. By default, all that have any value.
        label: A column whose values are numbered, as the field `label`. It takes that column's
            place, unless `fields` names the column too.
        classes: The values in the order of their numbers. By default they are Hugging Face's class
            names, or else sorted.
        categories: Columns of text or whole numbers whose values are numbered in sorted order, each
            under its own name. Or a dict of each one's values in the order of their numbers, such
            as another table's `categories`.
        stack: For each new field, the columns that lie side by side in it as `float32`. It takes
            their place, unless `fields` names them too.
        missing: The value that takes the place of a null, by field. Any other null is an error.
        fill: The value that pads a variable-length field, by field. The default is 0, or -100 for
            `labels`.
        width: The width to pad lists of numbers to, or a dict of that by field. They are then not
            measured before the first step, which would read them all. But there are no buckets and
            no packing, and a row that is too long or has a null is found only when it is read.
        dtypes: A numeric type or `str` to convert to, by field.
        separator, decimal, skip_lines, names, encoding: For CSV, where the defaults do not do: the
            character between cells, the decimal mark, the count of lines above the header, the
            column names of a file without a header, and the encoding, which JSON takes too.
        quoted: For CSV, whether quotes enclose cells. If `False`, they are plain text.
        cache_bytes: The most memory that decoded columns take. By default, all sources share a
            quarter of the process's memory.
        cache_dir: The folder that keeps them too, or `False` for none.
        storage_options: Passed to fsspec, for URLs.

    Attributes:
        fields: The name of each field.
        files: The path of each file.
        classes: The name of each number in `label`, or `None`.
        faults: The reason for each broken line of JSON, and for each row with a null among its
            numbers, up to 1,000 a column.

    Notes:
        - A file in a folder such as `year=2024/` gains the field `year`. Files may differ in the
          order and width of their columns. Dates are in UTC, and unions and intervals are left out.
        - A folder or pattern that mixes splits or formats is refused, as is one in a Delta Lake,
          Iceberg or Hudi table, whose files also hold outdated rows. List the files to read.
        - Without `classes`, or with a list of `categories`, two spellings of a value are an error,
          and so is lacking one that a local split beside the file has. Labels that look like
          amounts, being numbers of which most come only once, are refused.
        - `7`, `7.0` and `"7"` are one category, but CSV's `007` and `1.10` stay as they are typed.
          A value in `missing` is a category even if no row is null. `concat` and `mix` refuse
          tables that number a column differently, or stack columns in another order.
        - A stack takes numbers, booleans, categories and equally long lists, which it flattens. One
          of a CSV file or a frame that does not fit in memory is joined again for each read.
        - Without a `width`, a first run reads through each list column to index its lengths. The
          cache folder keeps that index and every inflated block. An uncompressed local Arrow file
          is read in place, but for columns that need decoding.
        - With a `width`, opening Parquet reads the footers, and a loader the first row group. Still
          read whole are `label`, `categories`, lists of lists, lists that a dict of widths leaves
          out, and numbers unless the footer says that they have no nulls. One number is the width
          of every list without a fixed size, and those must be equally long within a row.

    >>> table = Table({"ids": [[5], [6, 7, 8]], "mood": ["sad", "glad"]}, label="mood")
    >>> batch = jb.Loader(table, 2, order="sequential")[0]
    >>> batch["ids"].tolist(), batch["label"].tolist(), table.classes
    ([[5, 0, 0], [6, 7, 8]], [1, 0], ('glad', 'sad'))
    >>> people = {"age": [31, 45], "sex": ["m", "f"]}
    >>> table = Table(people, categories=["sex"], stack={"x": ["age", "sex"]})
    >>> table.read([0, 1])["x"].tolist(), table.categories
    ([[31.0, 1.0], [45.0, 0.0]], {'sex': ['f', 'm']})
    """

    SUFFIXES = (
        *(".parquet", ".parq", ".pq", ".arrow", ".arrows", ".feather", ".ipc"),
        *(".csv", ".tsv", ".csv.gz", ".tsv.gz"),
    )

    def __init__(
        self,
        data: Any,
        *,
        fields: Sequence[str] | None = None,
        label: str | None = None,
        classes: Sequence[Any] | None = None,
        categories: Sequence[str] | Mapping[str, Sequence[Any]] | None = None,
        stack: Mapping[str, Sequence[str]] | None = None,
        missing: Mapping[str, Any] | None = None,
        fill: Mapping[str, float] | None = None,
        width: int | Mapping[str, int] | None = None,
        dtypes: Mapping[str, Any] | None = None,
        separator: str | None = None,
        decimal: str | None = None,
        skip_lines: int | None = None,
        names: Sequence[str] | None = None,
        encoding: str | None = None,
        quoted: bool | None = None,
        cache_bytes: int | None = None,
        cache_dir: CacheDir = None,
        storage_options: StorageOptions = None,
    ) -> None:
        with extra("tables", "Table"):
            from jaxbatch.formats.tables.csv_header import CsvOptions
            from jaxbatch.sources.tables import labels, opening
            from jaxbatch.sources.tables.categories import checked_categories, with_categories
            from jaxbatch.sources.tables.fields import choose_fields, with_width
            from jaxbatch.sources.tables.stacks import checked_stack, with_members_hidden

        missing, dtypes = _by_field("missing", missing), _by_field("dtypes", dtypes)
        chosen = None if fields is None else [*map(str, arguments.distinct("fields", fields))]
        if not isinstance(label, str | None):
            raise TypeError(f"label must be the name of a column, but it is {label!r:.80}.")
        if classes is not None:
            classes, label = arguments.distinct("classes", classes), label or "label"
            classes = [one.item() if isinstance(one, np.generic) else one for one in classes]
        given, self._stack = checked_categories(categories), checked_stack(stack)
        if label in given:
            raise ValueError(f"label numbers {label!r} already. Leave it out of categories.")
        named = {member: "stack" for members in self._stack.values() for member in members}
        named |= dict.fromkeys(given, "categories")
        needed = None
        if chosen is not None:
            chosen = [name for name in chosen if name not in self._stack]
            needed = [n for n in dict.fromkeys([*chosen, *named, label]) if n is not None]
        self._cache = Cache(cache_bytes, cache_dir)
        texts = [name for name, dtype in dtypes.items() if np.dtype(dtype).kind == "U"]
        texts += [name for name, own in given.items() if any(isinstance(v, str) for v in own or ())]
        # A column that is given a number, as its filling or as a class, holds numbers.
        samples = [*missing.items(), *((label, one) for one in classes or ())]
        samples += [(name, own[0]) for name, own in given.items() if own]
        numbers = [*dtypes, *{name for name, one in samples if isinstance(one, Number)}]
        csv = CsvOptions(
            separator,
            decimal,
            skip_lines,
            names,
            encoding,
            quoted,
            texts,
            [*missing, label],
            numbers,
            categories=[*given],
            label=label,
        ).checked()
        self._parts, self._mark = opening.open_parts(
            data, needed, csv, storage_options, self._cache
        )
        found = choose_fields(self._parts, needed, missing, dtypes, label, named)
        found = with_members_hidden(found, self._stack, chosen or (), label)
        self._fields = with_categories(self._parts, found, given, csv, self._cache)
        if width is not None:
            self._fields = with_width(self._fields, width)
        self._width = width
        self._label, self._given_classes, self._size = label, classes, self._reader.size

        self.files = tuple(part.path for part in self._parts if part.path is not None)
        is_kept = label != "label" and label in (chosen or ())
        shown = (name for name, field in self._fields.items() if not field.hidden)
        self._plain = [*(name for name in shown if name != label or is_kept), *self._stack]
        if label is not None and "label" in self._plain:
            raise ValueError(
                f"label={label!r} would replace the column 'label'. Leave that out of fields."
            )
        self.fields = (*self._plain, *["label"] * (label is not None))
        class_names = None
        if label is not None:
            class_names = self._labels.classes
            if classes is None:
                labels.check_other_splits(self._reader, label, class_names, csv)
        elif "label" in given:
            class_names = self._fields["label"].categories if "label" in self._plain else None
        elif "label" in self._plain and "label" not in self._stack:
            class_names = labels.stored_classes(self._parts, self._fields["label"])
        plain = {name: self._reader.columns[name] for name in self._plain}
        lists = {n: c for n, c in plain.items() if c.field.leaf.depth and c.is_numeric}
        fill = _by_field("fill", fill)
        for name in fill:
            arguments.choice("list column in fill", name, lists)
        uniform = [n for n, c in lists.items() if None not in c.shape and not c.field.leaf.tensor]
        super().__init__(
            self._columns,
            classes=class_names,
            categories={name: self._fields[name].categories for name in given},
            stacks=self._stack,
            fill={name: value for name, value in fill.items() if None in lists[name].shape},
            uniform_lists={name: fill.get(name) for name in uniform},
        )

    def __len__(self) -> int:
        return self._size

    @property
    def categories(self) -> dict[str, list[Any]]:
        """The value that each number stands for, by column. Give it to the other splits."""
        return {name: list(own) for name, own in self._facts["categories"].items()}

    def fetch(self, request: Request) -> Fields:
        if not request.once:
            return super().fetch(request)
        wanted = [*filter(request.wants, self._plain)]
        fields = {n: self._reader.columns[n].take(request.rows, once=True) for n in wanted}
        has_label = self._label is not None and request.wants("label")
        return fields | ({"label": self._labels.numbers[request.rows]} if has_label else {})

    def version(self) -> str | None:
        """Returns a string that changes with any value in the rows, if the files can tell."""
        if not all(keys := [part.key for part in self._parts]):
            return None
        constants = [dict(part.constants) for part in self._parts]
        fields = [field.key for field in self._fields.values()]
        stacks = [self._stack, self._plain] if self._stack else []
        return digest([keys, constants, fields, self._label, ascii(self.classes), *stacks])

    def runs(self, key: str) -> Runs | None:
        """Returns a column that has one value a row, without reading the others."""
        if key == "label" and self._label is not None:
            return column_runs(key, self._labels.numbers)
        if key in self._stack or key not in self._fields or self._fields[key].leaf.depth:
            return None
        check_plannable(len(self))
        return self._reader.runs(key)

    def fingerprint(self) -> str:
        """Depends on the size, classes, categories, stacks and lengths, and on the end rows.

        So the rows may move to another format or other files, if their names sort as text does.
        With a `width`, each file's name, rows and size stand in for the lengths and last row.
        """
        parts: list[object] = [len(self), ascii(self.classes), *self._mark]
        ends = np.array([0, len(self) - 1] if self._width is None else [0])
        for name in sorted(self._plain):
            column = self._reader.columns[name]
            parts += [name, column.lengths, column.take_unchecked(ends)]
        parts += sorted([name, *map(str, own)] for name, own in self.categories.items())
        parts += sorted([name, members] for name, members in self._stack.items())
        if self._width is not None:
            parts += [[int(p.groups.sum()), p.file and p.file.size] for p in self._parts]
            parts += [portable_name(path).split("/")[-1] for path in self.files]
        return digest([*parts, None if self._label is None else self._labels.numbers])

    def describe(self) -> Description:
        """Adds the rows with nulls, the row groups, and what a read waits for."""
        layout = self._reader.layout
        groups = layout.group_rows[layout.group_rows > 0]
        waits: Bottleneck = "latency" if layout.is_remote else "cpu"
        fits, description = self._reader.fits(), super().describe()
        if self._width is not None:
            description = self._with_width(description, self._width)
        is_costly = layout.is_remote or not (fits or layout.is_loaded)
        return dataclasses.replace(
            description,
            loads=functools.partial(self._reader.loads, self._plain) if is_costly else None,
            lazy=self._width is not None and not layout.is_loaded,
            faults=self._reader.faults(self._plain),
            block_rows=None if self._reader.order is not None or not self.files else groups,
            bottleneck="memory" if fits else waits,
        )

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in super().__getstate__().items() if k not in _REBUILT}

    def _with_width(self, description: Description, width: Any) -> Description:
        """Lengths are known for all fields or none, so a measured one gives just its longest."""
        axes = {name: 0 for name, column in self._columns.items() if None in column.shape}
        if isinstance(width, Mapping):
            measured = description.lengths or {}
            width = {name: max(int(own.max()), 1) for name, own in measured.items()} | dict(width)
        return with_time_axes(description, axes, None, width, self._facts["fill"])

    @functools.cached_property
    def _reader(self) -> Any:
        from jaxbatch.sources.tables.reading import TableReader

        return TableReader(self._parts, self._fields, self._cache, self._stack)

    @functools.cached_property
    def _columns(self) -> dict[str, Column]:  # type: ignore[override]
        columns = {name: self._reader.columns[name] for name in self._plain}
        return columns | (
            {} if self._label is None else {"label": ArrayColumn(self._labels.numbers)}
        )

    @functools.cached_property
    def _labels(self) -> Any:
        from jaxbatch.sources.tables.labels import number_labels

        return number_labels(self._reader, str(self._label), self._given_classes)


class ColumnSummary(NamedTuple):
    """A column's stored type in words, whether batches hold it, and the rows where it is null."""

    type: str
    is_numeric: bool
    nulls: Rows


def summarize_columns(table: Table) -> dict[str, ColumnSummary]:
    """Describes each column of a table. It reads all text, since no index lists its nulls."""
    return {
        name: ColumnSummary(column.field.leaf.contents, column.is_numeric, column.null_rows())
        for name, column in table._reader.stored.items()
    }


def steps_by_field(table: Table) -> dict[str, tuple[Any, ...]]:
    """Returns the way from a row to each field's values, as in `Leaf.steps`."""
    return {name: (own.leaf.path[0], *own.leaf.steps) for name, own in table._fields.items()}


def rows_by_file(table: Table) -> Rows:
    """Returns the count of rows in each of a table's `files`."""
    return table._reader.layout.rows.counts


def _by_field(argument: str, given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping | None):
        raise TypeError(f"{argument} must be a dict by field, but it is {given!r:.80}.")
    return dict(given or {})
