"""A source over `tf.train.Example`s: TFRecord and ArrayRecord files, and TFDS folders."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from jaxbatch import arguments
from jaxbatch.columns.column import ArrayColumn
from jaxbatch.errors import DataError, extra
from jaxbatch.offsets import grouped, part_of
from jaxbatch.sources.core.base import BaseSource
from jaxbatch.sources.core.checks import row_count
from jaxbatch.sources.core.classes import NO_CLASSES, Labels, number_classes
from jaxbatch.sources.core.description import Description, Load
from jaxbatch.sources.core.fingerprints import digest
from jaxbatch.sources.core.probing import Scan
from jaxbatch.sources.core.protocol import Fields, Request, Rows
from jaxbatch.sources.core.runs import Runs, check_plannable, column_runs
from jaxbatch.sources.file_labels import check_same_classes
from jaxbatch.storage.cache import Cache, CacheDir
from jaxbatch.storage.listing import Paths, StorageOptions
from jaxbatch.storage.splits import other_splits_of_file


class TFExamples(BaseSource):
    """The `tf.train.Example`s in TFRecord or ArrayRecord files, or in a folder that TFDS prepared.

    Numbers are fields, and lists that differ in length are variable-length. Bytes, text and
    integers that need 64 bits are host fields. `Images`, `Audio` and `tokenize` take those that
    hold pictures, recordings or text. It needs the `records` extra, and no TensorFlow.

    Args:
        paths: A TFDS folder. Or files, plain or gzipped: a path, a folder, a pattern or a list of
            these. Each may be a URL.
        split: One of a TFDS folder's splits. It may be left out if there is only one.
        fields: The features to read, by default all. `objects` stands for `objects/bbox` and the
            others inside it.
        label: A feature whose values are numbered, as the field `label`. It takes that feature's
            place, unless `fields` names the feature too.
        classes: The values in the order of their numbers. By default they are TFDS's class names,
            or else sorted.
        missing: The number that a record gets if it lacks a feature of a fixed size, by feature.
            Any other such record is a bad row.
        cache_bytes: The most memory that parsed features take. By default, all sources share a
            quarter of the process's memory.
        cache_dir: The folder that keeps them too, or `False` for none.
        storage_options: Passed to fsspec, for URLs.

    Attributes:
        fields: The name of each field.
        files: The path of each file.
        splits: The rows in each split of a TFDS folder.
        class_names: For each field of classes, the name of each number.
        classes: The name of each number in `label`, or `None`.

    Notes:
        - Without TFDS, a feature with as many numbers in each record is `int32` or `float32`. One
          with different counts is variable-length, and empty in a record that lacks it. Bytes are
          `None` there, and lists if any record has several. A feature of two types is an error. Of
          a `SequenceExample`, only the context can be read: name its features in `fields`.
        - A folder gives the files named like `a.tfrecord`, `a.tfrec`, `a.record`, `a.array_record`
          or `a-00000-of-00008`, and must have all the shards that those names count. A TFDS path is
          a version's folder, or one above it that holds only that version.
        - TFDS's `Tensor`, `Scalar`, `BBoxFeature` and `Audio` keep their shape and type, but that
          `float64` is stored as `float32` unless it is encoded as bytes. Boxes are fractions: top,
          left, bottom, right. Sound comes with a field such as `speech/sampling_rate`.
        - A `ClassLabel` is `int32`, and one named `label` sets `classes`. An `Image` or a lazy
          `Audio` is the encoded file. `Text` is `str`, and a `Translation` or `FeaturesDict` gives
          a field `outer/inner` for each member. A `Sequence`, `Dataset` or `Video` adds an axis in
          front.
        - A sequence of sequences, an unknown size on any axis but the first, a picture of floats
          and a custom feature cannot be read. The error gives the `fields` that leave them out.
          Where shards are indexed when first needed, integers that need 64 bits are an error in the
          loader.
        - A record whose checksum fails, or that does not suit its features, is a bad row. A damaged
          length or a cut file is an error, since no later record can be found. A cut exactly
          between two records shows only against TFDS's counts.
        - The cache keeps numbers and short bytes. Long ones, such as pictures, are read from the
          file itself if it is a plain TFRecord, or a local ArrayRecord with `group_size:1`. A
          remote ArrayRecord is copied to a temporary file for indexing.

    >>> source = TFExamples("tensorflow_datasets/pets", split="train")
    >>> source.splits, source.classes, source.fields
    ({'train': 32, 'test': 8}, ('cat', 'dog'), ('image', 'label'))
    """

    def __init__(
        self,
        paths: Paths,
        *,
        split: str | None = None,
        fields: Sequence[str] | None = None,
        label: str | None = None,
        classes: Sequence[Any] | None = None,
        missing: Mapping[str, float] | None = None,
        cache_bytes: int | None = None,
        cache_dir: CacheDir = None,
        storage_options: StorageOptions = None,
    ) -> None:
        with extra("records", "TFExamples"):
            from jaxbatch.formats.records.examples.opening import open_examples

        chosen = None if fields is None else [*map(str, arguments.distinct("fields", fields))]
        if not isinstance(label, str | None):
            raise TypeError(f"label must be the name of a feature, but it is {label!r:.80}.")
        if not isinstance(missing, Mapping | None):
            raise TypeError(f"missing must be a dict by feature, but it is {missing!r:.80}.")
        if classes is not None:
            classes, label = arguments.distinct("classes", classes), label or "label"
            classes = [one.item() if isinstance(one, np.generic) else one for one in classes]
        needed = chosen if chosen is None or label is None else [*dict.fromkeys([*chosen, label])]
        cache = Cache(cache_bytes, cache_dir)
        opened = open_examples(paths, split, needed, missing or {}, cache, storage_options)
        self._shards, columns, self.splits, self.class_names, self._named = opened
        self.files = tuple(own.file.path for own in self._shards.files)
        self._stored, self._label, names = dict(columns), label, self.class_names.get("label")
        if label is not None:
            arguments.choice("feature in label", label, columns)
            if label == "label" or label not in (chosen or ()):
                del columns[label]
            if "label" in columns:
                raise ValueError(
                    f"label={label!r} would replace the feature 'label'. Leave that out of fields."
                )
            names, columns["label"] = self.class_names.get(label), self._stored[label]
            if classes is not None or names is None or columns["label"].shape[1:]:
                names, numbers = self._numbered(label, classes)
                columns["label"] = ArrayColumn(numbers)
                if classes is None:
                    self._check_other_splits(label, names, cache_dir)
        self.fields = tuple(columns)
        every = self.class_names | ({} if names is None else {"label": names})
        self.class_names = {name: own for name, own in every.items() if name in columns}
        uniform = [n for n, c in columns.items() if c.lengths is None and len(c.shape) == 2]
        super().__init__(
            columns, classes=names, uniform_lists={} if self.splits else dict.fromkeys(uniform)
        )
        row_count(self)

    def fetch(self, request: Request) -> Fields:
        if bad := self._shards.bad_among(request.rows):
            raise DataError(self._shards.faults[min(bad)])
        return super().fetch(request)

    def locate(self, row: int) -> tuple[str, int]:
        """Returns the path of a row's file, and the record's number there."""
        row = arguments.integer("row", row, 0, len(self) - 1)
        (file,), (record,) = self._shards.rows.locate(np.array([row]))
        return self.files[file], int(record)

    def runs(self, key: str) -> Runs | None:
        """Returns a field that has one value a row, or else for `"file"` each row's file."""
        if key in self._columns:
            return None if self._columns[key].shape[1:] else self._runs_of(key, self._columns[key])
        return Runs(np.arange(len(self.files)), self._shards.rows.counts) if key == "file" else None

    def version(self) -> str:
        """Returns a string that changes with any value in the rows."""
        files, features = self._shards.files, self._shards.features.values()
        settings = ascii([*features, self.fields, self._label, self.classes])
        return digest([[own.file.key for own in files], settings])

    def fingerprint(self) -> str:
        """Depends on the size, the classes, the fields' shapes and lengths, and the first good row.

        So the records may move to other files, or to the other format.
        """
        shards, parts = self._shards, list[object]([len(self), ascii(self.classes)])
        rows = (np.array([row]) for row in range(len(self)))
        row = next((r for r in rows if not shards.bad_among(r)), None)
        for name, column in sorted(self._columns.items()):
            parts += [name, column.shape, column.lengths, None if row is None else column.take(row)]
        return digest(parts)

    def describe(self) -> Description:
        """Adds the bad rows, the blocks, and what to load ahead of a read."""
        shards, description = self._shards, super().describe()
        counts = shards.rows.counts if shards.by_files else shards.blocks.counts
        is_costly = shards.is_remote or not shards.is_indexed
        return dataclasses.replace(
            description,
            faults=dict(sorted(shards.faults.items())) if shards.is_indexed else {},
            block_rows=counts[counts > 0],
            loads=partial(self._loads, np.append(0, counts.cumsum())) if is_costly else None,
            lazy=not shards.is_indexed,
        )

    def _runs_of(self, name: str, column: Any) -> Runs:
        """A bad row takes a good one's value, so that it stops nothing before its own step."""
        check_plannable(len(column))
        rows, parts = np.arange(len(column)), []
        bad = np.isin(rows, [*self._shards.bad_among(rows)])
        rows[bad] = bad.argmin()
        for some in (scan := Scan(range(len(rows)))):
            parts.append(column.take(rows[some]))
            scan.note({name: parts[-1]})
        return column_runs(name, np.concatenate(parts))

    def _numbered(self, name: str, classes: Sequence[Any] | None) -> Labels:
        column = self._stored[name]
        if name in self._shards.features and self._shards.features[name].shape:
            raise ValueError(
                f"label must name a feature with one class a record, but {name!r} holds lists. "
                "Leave label out to have it as a field."
            )
        try:
            values, counts = self._runs_of(name, column)
        except DataError:
            raise
        except ValueError as error:
            raise ValueError(
                NO_CLASSES.format(name, "fractions, or nothing in a record")
            ) from error
        if isinstance(values[0], bytes):
            values = np.array([value.decode(errors="replace") for value in values], object)
        elif not isinstance(values[0], str):
            values = np.array(values.tolist())
        stated = self.class_names[name] if name in self._named else None
        may_lack, row_name = name in self.class_names, self._shards.row_name
        return number_classes(name, Runs(values, counts), classes, stated, row_name, may_lack)

    def _check_other_splits(self, name: str, classes: Sequence[Any], cache_dir: CacheDir) -> None:
        """Raises if a local split beside this one would number its classes otherwise."""
        if self._shards.is_remote:
            return
        folder = os.path.dirname(self.files[0])
        others: Iterable[tuple[str, str | None]] = [(folder, split) for split in self.splits]
        if not self.splits:
            others = [(path, None) for path in other_splits_of_file(self.files[0])]
        for path, split in others:
            try:
                other = TFExamples(path, split=split, fields=[name], cache_dir=cache_dir)
                theirs = other._numbered(name, None).classes
            except ValueError:  # If it cannot be labelled like this one, they cannot disagree.
                continue
            if other.files[0] not in self.files:
                what = f"{name!r} in {self.files[0]!r}"
                check_same_classes(what, classes, other.files[0], theirs, by_number=True)

    def _loads(self, edges: Rows, rows: Rows) -> Iterator[tuple[Load, Rows]]:
        shards = self._shards
        for number, places in grouped(part_of(edges, rows)):
            blocks = range(*shards.blocks.edges.searchsorted(edges[number : number + 2]))
            run, keys = partial(shards.load, blocks), partial(shards.keys, blocks)
            yield (
                Load(shards.cache, number, int(edges[number + 1] - edges[number]), run, keys),
                places,
            )


def records_by_file(source: TFExamples) -> Rows:
    """Returns the count of rows in each of a source's `files`."""
    return source._shards.rows.counts
