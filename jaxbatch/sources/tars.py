"""A source over WebDataset shards, with random access."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from jaxbatch import arguments
from jaxbatch.errors import DataError, SourceError
from jaxbatch.formats.records import tar
from jaxbatch.formats.records.tar_samples import Samples
from jaxbatch.offsets import Offsets, grouped, part_of
from jaxbatch.permutation import MAX_SIZE
from jaxbatch.sources.core.base import BaseSource
from jaxbatch.sources.core.description import Load
from jaxbatch.sources.core.fingerprints import digest
from jaxbatch.sources.core.protocol import Fields, Request, Rows
from jaxbatch.sources.core.runs import Runs, column_runs
from jaxbatch.sources.derived.row_map import Names
from jaxbatch.storage.cache import Cache, CacheDir, Key
from jaxbatch.storage.finding import find_files
from jaxbatch.storage.listing import Paths, StorageOptions, portable_name
from jaxbatch.threads import MAX_THREADS, thread_map

_BLOCK_BYTES = 2**22  # how much of a shard `BlockShuffle` keeps together
_LEAST_SHARE = 0.25  # of a block of large samples that must be wanted, for all to be fetched
_HEAD_SAMPLES = 8  # from which the fields are learned, given `counts`
_INDEX_BYTES = 2**29  # of the shards that were indexed last, given `counts`


class Tars(BaseSource):
    """The samples of WebDataset shards: neighbouring members that share a name up to the dot.

    There is a field for each extension, and `name`. `cls` becomes `label`, `npy` an array and
    `txt` text. The others are bytes, or `None` in a sample that lacks them. Arrays that differ in
    size along one axis are a variable-length field.

    Args:
        paths: A `.tar` or `.tar.gz` file, a folder of them, a pattern such as `"train-*.tar"` or
            `"train-{000..099}.tar"`, or a list of these. Each may be a URL.
        counts: The samples in each shard: one number for all, or a list. A shard is then indexed
            when it is first needed, and not before the first step. The first 8 samples decide the
            fields, and `BlockShuffle` goes by shards.
        cache_bytes: How many bytes of remote or gzipped shards are kept in memory. By default, all
            sources share a quarter of the process's memory.
        cache_dir: The folder that keeps those and each shard's index, `None` for the default, or
            `False` for none.
        storage_options: What fsspec needs to reach a URL, such as credentials.

    Attributes:
        files: The path of each shard.
        names: Each sample's name.
        faults: What is wrong with each sample whose label or array cannot be used, by row. With
            `counts` it is empty, and such a sample is found when it is read.

    Notes:
        - A sample without a usable `cls` or `npy` that others have is a bad row. An extension that
          comes twice starts a new sample, and a sample whose members lie apart is an error.
        - `a.v2.jpg` is the field `v2.jpg` of the sample `a`. A warning tells of names such as
          `cat.0.jpg`, where that is probably not meant.
        - Hidden files, files without an extension, top-level names such as `__meta__` and the
          folders of tools, such as `.git` and `__MACOSX`, are left out.
        - A cut or damaged shard is an error, as are zeros in place of a header, which an unfinished
          download, `cat` or `tar -b` with over 20 blocks leaves. Tar has no checksum for data, so
          zeros within a member or in the last 11 kB go unnoticed.
        - With `counts`, a shard with another count stops the run at the step that needs it, even
          under `on_error="mask"`. Arrays that differ in size among the first samples stay on the
          host. What needs every name or label, such as `Balanced` or `split`, still indexes every
          shard.

    >>> import tarfile
    >>> with tarfile.open("shard.tar", "w") as shard:
    ...     shard.add("corpus")
    >>> sample = Tars("shard.tar")[3]
    >>> sample["name"], sample["txt"][:7], len(sample["jpg"])
    ('corpus/3', 'Line 3.', 20003)
    """

    SUFFIXES = (".tar", ".tar.gz", ".tgz")

    def __init__(
        self,
        paths: Paths,
        *,
        counts: int | Sequence[int] | None = None,
        cache_bytes: int | None = None,
        cache_dir: CacheDir = None,
        storage_options: StorageOptions = None,
    ) -> None:
        self._cache = cache = Cache(cache_bytes, cache_dir)
        self._shards = shards = find_files(paths, storage_options, suffixes=self.SUFFIXES).files
        self.files, self._is_lazy = tuple(shard.path for shard in shards), counts is not None
        # The samples that are known from the start: all, or else the first few.
        if counts is None:
            self._known = known = Samples(shards, indexes := tar.indexes_of(shards, cache), cache)
            self._offsets = known.offsets
            by_shard = any(index.inflated_size is not None for index in indexes)
        else:
            self._offsets, by_shard = Offsets(_checked_counts(counts, len(shards))), True
            self._indexed = Cache(_INDEX_BYTES, False)
            self._known = known = Samples(shards[:1], [self._head()], cache, is_model=True)
        sizes, block = self._offsets.counts, max(_BLOCK_BYTES // (known.row_bytes + 1024), 1)
        cuts = self._offsets.edges if by_shard else np.arange(0, len(self), block)
        self._load_edges = np.union1d(cuts, self._offsets.edges)
        # Indexing downloads a shard, so reads wait for the store only if the shards don't fit.
        waits = sum(shard.size for shard in shards if shard.is_remote) > cache.budget.size
        is_costly = by_shard or any(shard.is_remote for shard in shards)
        super().__init__(
            known.columns,
            names=Names(len(self), self._name_of, self._all_names)
            if self._is_lazy
            else known.names,
            faults={} if self._is_lazy else known.faults,
            block_rows=sizes[sizes > 0] if by_shard else block,
            loads=self._loads if is_costly else None,
            lazy=self._is_lazy,
            bottleneck="latency" if waits else "memory",
        )

    def __len__(self) -> int:
        return self._offsets.total

    def fetch(self, request: Request) -> Fields:
        if request.rows.max() < len(self._known.names):
            self._known.check(request.rows)
            return super().fetch(request)
        shards, places, rows = zip(*self._offsets.group(request.rows), strict=True)
        samples = self._samples_of(shards)
        fields = {
            n: c.empty(len(request.rows)) for n, c in self._columns.items() if request.wants(n)
        }

        def read(at: int) -> None:
            samples[at].check(rows[at])
            for name, out in fields.items():
                out[places[at]] = samples[at].columns[name].take(rows[at])

        waits = self.description.bottleneck == "latency"
        thread_map(read, range(len(shards)), MAX_THREADS if waits else 1)
        return fields

    def locate(self, row: int) -> tuple[str, str]:
        """Returns the path of a row's shard, and the sample's name there."""
        samples, own = self._holder_of(arguments.integer("row", row, 0, len(self) - 1))
        return samples.locate(own)

    def runs(self, key: str) -> Runs | None:
        """Returns every row's `"label"` or `"name"`, or its shard's number for `"file"`."""
        if key == "file":
            return Runs(np.arange(len(self.files)), self._offsets.counts)
        if key == "name":
            return column_runs(key, np.array([*self._all_names()], object))
        if key == "label" and self._known.labels is not None:
            return column_runs(key, np.concatenate([own.labels for own in self._all_samples()]))
        return None

    def fingerprint(self) -> str:
        """Depends on the samples' names and labels, and their members' extensions and sizes.

        With `counts`, it depends on those of the first samples, and on each shard's count, size
        and file name.
        """
        known = self._known
        facts = [known.names, known.labels, list(known.places)]
        files = [[shard.size, portable_name(shard.path).split("/")[-1]] for shard in self._shards]
        shards = [self._offsets.counts, files] * self._is_lazy
        return digest([*facts, *(places[:, 1] for places in known.places.values()), *shards])

    def _head(self) -> tar.TarIndex:
        """Indexes the first samples. If they are all of their shard, it checks that count too."""
        is_all = self._offsets.counts[0] <= _HEAD_SAMPLES
        if not is_all:
            head = tar.head_of(self._shards[0], self._cache, _HEAD_SAMPLES)
        return self._checked_indexes([0])[0] if is_all or len(head.names) < _HEAD_SAMPLES else head

    def _checked_indexes(self, shards: Sequence[int]) -> list[tar.TarIndex]:
        try:
            indexes = tar.indexes_of([self._shards[shard] for shard in shards], self._cache)
        except SourceError:
            raise
        except DataError as error:  # With no index, there is no telling which rows to mask.
            raise SourceError(str(error)) from error
        for shard, index in zip(shards, indexes, strict=True):
            first, stop = self._offsets.edges[shard : shard + 2]
            if len(index.names) != stop - first:
                raise SourceError(
                    f"{self.files[shard]!r} has {len(index.names):,} samples, but counts gives it "
                    f"{stop - first:,}. Pass a list with each shard's own count, or leave out "
                    "counts."
                )
        return indexes

    def _samples_of(self, shards: Sequence[int]) -> list[Samples]:
        """Returns the samples of each of these shards, which are indexed now if need be."""

        def make(keys: Sequence[Any]) -> list[Samples]:
            numbers = [number for (number,) in keys]
            return [
                Samples([self._shards[number]], [index], self._cache, self._known)
                for number, index in zip(numbers, self._checked_indexes(numbers), strict=True)
            ]

        return self._indexed.get_many([(shard,) for shard in shards], make)

    def _all_samples(self) -> list[Samples]:
        return self._samples_of(range(len(self.files))) if self._is_lazy else [self._known]

    def _holder_of(self, row: int) -> tuple[Samples, int]:
        """Returns the samples that a row is among, and its number there."""
        if row < len(self._known.names):
            return self._known, row
        shard = int(part_of(self._offsets.edges, np.array(row)))
        return self._samples_of([shard])[0], row - int(self._offsets.edges[shard])

    def _name_of(self, row: int) -> str:
        samples, own = self._holder_of(row)
        return samples.names[own]

    def _all_names(self) -> Iterator[str]:
        return (name for samples in self._all_samples() for name in samples.names)

    def _loads(self, rows: Rows) -> Iterator[tuple[Load, Rows]]:
        for number, places in grouped(part_of(self._load_edges, rows)):
            first, stop = self._load_edges[number : number + 2].tolist()
            run, keys = partial(self._load, first, stop), partial(self._keys, first, stop)
            # Indexing or inflating a shard takes all of it, however few rows are wanted.
            is_optional = self._known.by_ranges and not self._lacks_index(first)
            least = int((stop - first) * _LEAST_SHARE) * is_optional
            yield Load(self._cache, number, stop - first, run, keys, least), places

    def _lacks_index(self, row: int) -> bool:
        shard = int(part_of(self._offsets.edges, np.array(row)))
        key = tar.index_key(self._shards[shard])
        return self._is_lazy and not (self._indexed.has((shard,)) or self._cache.has(key))

    def _load(self, first: int, stop: int) -> None:
        """Brings these rows of one shard into the cache, as indexing it does too."""
        if self._lacks_index(first):
            self._holder_of(stop - 1)
            return
        data, start, end = self._extent(first, stop)
        data.load(start, end)

    def _keys(self, first: int, stop: int) -> Iterable[Key]:
        data, start, end = self._extent(first, stop)
        return data.keys(start, end).values()

    def _extent(self, first: int, stop: int) -> tuple[tar.ShardBytes, int, int]:
        """Returns the bytes of these rows' shard, and where the rows begin and end in them."""
        samples, last = self._holder_of(stop - 1)
        return samples.extent(last + 1 - (stop - first), last + 1)


def _checked_counts(counts: Any, shards: int) -> list[int]:
    each = list(counts) if np.ndim(counts) else [counts] * shards
    if len(each) != shards:
        raise ValueError(
            f"counts has {len(each):,} numbers, but there are {shards:,} shards. Give one number "
            "for each, in the order of the paths, or one for all."
        )
    return [arguments.integer("Each of counts", count, 1, MAX_SIZE) for count in each]
