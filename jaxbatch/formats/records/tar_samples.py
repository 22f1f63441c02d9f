"""Makes columns of the samples in indexed tar files: labels, arrays, text and bytes."""

import functools
import io
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxbatch import arguments
from jaxbatch.casting import is_numeric
from jaxbatch.columns.column import ArrayColumn, BytesColumn, Column, ComputedColumn, DecodedColumn
from jaxbatch.columns.files import concatenate
from jaxbatch.columns.ragged import Ragged, Shape, format_shape, without_time
from jaxbatch.errors import DataError, warn
from jaxbatch.formats.records import tar
from jaxbatch.offsets import Numbers, Offsets
from jaxbatch.storage.buffers import aligned_empty
from jaxbatch.storage.cache import Cache
from jaxbatch.storage.stored_file import StoredFile
from jaxbatch.voting import Vote, vote

_LARGE_BYTES = 2**14
_FIX_IT = "Fix the sample."
_LIKE_THE_FIRST = (
    "With counts, every array must be like those of the first samples. If they are meant to "
    "differ, leave out counts."
)
_SAMPLE_BYTES = 128  # what Python spends on a name, and on what is known about its members


class Samples:
    """The samples of some shards.

    Args:
        model: Other samples, whose fields, shapes and types these must have.
        is_model: Whether these will be such a model. The lengths of other shards' arrays are then
            not known, so arrays that differ in size stay on the host.

    Attributes:
        places: By extension, each member's offset in its shard and its size, or -1 twice.
        faults: What is wrong with each sample whose label or array cannot be used, by row.
        row_bytes: The size of an average sample.
        by_ranges: Whether a remote sample that is not in the cache is fetched by itself.
        nbytes: The memory that this object takes.
    """

    def __init__(
        self,
        shards: Sequence[StoredFile],
        indexes: Sequence[tar.TarIndex],
        cache: Cache,
        model: "Samples | None" = None,
        is_model: bool = False,
    ) -> None:
        self.paths, self.offsets = (
            [s.path for s in shards],
            Offsets([len(i.names) for i in indexes]),
        )
        self.names = tuple(name for index in indexes for name in index.names)
        if not self.names:
            raise DataError(
                f"There are no samples in {arguments.listed(self.paths)}. A shard holds files "
                "such as 0001.jpg and 0001.cls."
            )
        extensions = tar.checked_extensions(self.paths, (e for i in indexes for e in i.places))
        if model is not None and (others := sorted(set(extensions) - set(model.places))):
            warn(
                f"{self.paths[0]!r} has members that end in {arguments.listed(others)}, which are "
                f"left out: with counts, the fields are those of the first {len(model.names)} "
                "samples. To have all fields, leave out counts."
            )
        self.places: dict[str, Numbers] = {
            extension: np.concatenate(
                [i.places.get(extension, np.full((len(i.names), 2), -1)) for i in indexes]
            )
            for extension in (extensions if model is None else model.places)
        }
        self.row_bytes = sum(int(p[:, 1].sum()) for p in self.places.values()) // len(self.names)
        self.nbytes = len(self.names) * _SAMPLE_BYTES + 2 * sum(
            p.nbytes for p in self.places.values()
        )
        self.faults: dict[int, str] = {}
        self.labels: np.ndarray | None = None
        # A large sample is worth a request. A small one is fetched with its neighbours.
        is_plain = all(index.inflated_size is None for index in indexes)
        self.by_ranges = self.row_bytes >= _LARGE_BYTES and is_plain
        self._is_model, self._has_model = is_model, model is not None
        # By extension, the shape and type of the arrays, or `None` if they stay on the host.
        self._forms: dict[str, tuple[Shape, np.dtype] | None] = model._forms if model else {}
        self._data = [
            tar.ShardBytes(shard, index.inflated_size, cache)
            for shard, index in zip(shards, indexes, strict=True)
        ]
        self.columns = self._columns_of(indexes)
        if model is None:
            self._warn_of_dots()

    def check(self, rows: Numbers) -> None:
        """Raises if one of these rows has a fault."""
        for row in filter(self.faults.__contains__, rows.tolist()):
            raise DataError(self.faults[row])

    def locate(self, row: int) -> tuple[str, str]:
        """Returns the path of a row's shard, and the sample's name there."""
        return self.paths[self.offsets.locate(np.array([row]))[0][0]], self.names[row]

    def extent(self, first: int, stop: int) -> tuple[tar.ShardBytes, int, int]:
        """Takes neighbours in one shard. Returns its bytes, and where the samples lie in them."""
        places = np.concatenate([own[first:stop] for own in self.places.values()])
        starts, sizes = places[places[:, 0] >= 0].T
        data = self._data[self.offsets.locate(np.array([first]))[0][0]]
        return data, *((int(starts.min()), int((starts + sizes).max())) if starts.size else (0, 0))

    def _columns_of(self, indexes: Sequence[tar.TarIndex]) -> dict[str, Column]:
        """Makes a column of each extension's members."""
        shards = [own.column(exact_ranges=self.row_bytes >= _LARGE_BYTES) for own in self._data]
        data, columns = concatenate(shards), {}
        firsts = Offsets([*map(len, shards)]).edges[:-1].repeat(self.offsets.counts)
        for extension, places in self.places.items():
            column: Column = BytesColumn(data, firsts + places[:, 0], places[:, 1])
            about = (a for i in indexes for a in i.about.get(extension, [None] * len(i.names)))
            if extension == "cls":
                self.labels = self._checked_labels(about)
                continue
            if tar.kind_of(extension) == "npy":
                column = self._arrays(extension, column, about)
            elif tar.kind_of(extension) == "txt":
                decode = functools.partial(self._texts, extension, column)
                column = ComputedColumn(column.shape, column.dtype, decode)
            columns[f".{extension}" if extension in ("name", "label") else extension] = column
        if self.labels is not None:
            columns["label"] = ArrayColumn(self.labels)
        return columns | {"name": ArrayColumn(np.array(self.names, object))}

    def _warn_of_dots(self) -> None:
        """Names a field such as `v2.jpg` if some samples lack it, or such fields outnumber them.

        Then `a.v2` may have been meant as the name.
        """
        dotted, count = [e for e in self.places if "." in e], len(self.names)
        for extension in dotted:
            rows = np.flatnonzero(self.places[extension][:, 0] >= 0)
            if len(rows) < count:
                sign = f"Only {len(rows):,} of the {count:,} samples have that field"
            elif len(dotted) > count and not self._is_model:
                sign = f"There are more such fields ({len(dotted):,}) than samples ({count:,})"
            else:
                continue
            path, name = self.locate(int(rows[0]))
            warn(
                f"A sample's name ends at the first dot, so {f'{name}.{extension}'!r} in {path!r} "
                f"is the field {extension!r} of {name!r}. {sign}. If the dot belongs to the name, "
                "rename such files."
            )
            return

    def _checked_labels(self, labels: Iterable[int | None]) -> np.ndarray:
        numbers = np.zeros(len(self.names), np.int32)
        for row, label in enumerate(labels):
            if label is None or not -(2**31) <= label < 2**31:
                self._blame(row, "cls", "does not hold one whole number of 32 bits")
            else:
                numbers[row] = label
        return numbers

    def _arrays(self, extension: str, members: Column, headers: Iterable[Any]) -> Column:
        """Finds the usual shape. Arrays that have none stay a host field, for `map_rows`."""
        shapes, dtypes = {}, {}
        for row, header in enumerate(headers):
            if header is None or not is_numeric(np.dtype(header[0])):
                self._blame(row, extension, "is not a whole .npy file of numbers")
            else:
                dtypes[row], shapes[row] = header[0], tuple(header[1])
        if extension not in self._forms:
            usual = _usual_shape(list(shapes.values()))
            self._forms[extension] = None
            if usual is not None and self._is_model and None in usual:
                warn(
                    f"The {extension!r} arrays in {self.paths[0]!r} differ in size, and with "
                    "counts their lengths are not known, so batches will lack that field. Leave "
                    "out counts, or pass the field on with jb.map_rows and a width."
                )
            elif usual is not None:
                common = np.result_type(*set(dtypes.values()))
                self._forms[extension] = usual, common.newbyteorder("=")
        if (form := self._forms[extension]) is None:
            return DecodedColumn(members, _loaded)
        shape, dtype = form
        axis = shape.index(None) if None in shape else None
        lengths = None if axis is None else np.zeros(len(members), np.int64)
        unfit = {own for own in set(dtypes.values()) if not np.can_cast(own, dtype)}
        remedy = _LIKE_THE_FIRST if self._has_model or self._is_model else _FIX_IT
        for row, own in shapes.items():
            if (own if axis is None else without_time(own, axis)) != shape:
                self._blame(row, extension, f"has shape {own}, not {format_shape(shape)}", remedy)
            elif dtypes[row] in unfit:
                self._blame(
                    row, extension, f"holds {np.dtype(dtypes[row]).name}, not {dtype}", remedy
                )
            elif lengths is not None and axis is not None:
                lengths[row] = own[axis]
        stack = functools.partial(_stacked, members, shape, dtype, lengths)
        return ComputedColumn((len(members), *shape), dtype, stack, lengths)

    def _blame(self, row: int, extension: str, fault: str, remedy: str = _FIX_IT) -> None:
        path, name = self.locate(row)
        fault = fault if self.places[extension][row, 0] >= 0 else "is missing"
        self.faults[row] = f"{f'{name}.{extension}'!r} in {path!r} {fault}. {remedy}"

    def _texts(self, extension: str, members: Column, rows: Numbers) -> np.ndarray:
        texts = members.take(rows)
        for at, data in enumerate(texts):
            try:
                texts[at] = None if data is None else data.decode("utf-8-sig")
            except UnicodeDecodeError as error:
                path, name = self.locate(int(rows[at]))
                raise DataError(
                    f"{f'{name}.{extension}'!r} in {path!r} is not UTF-8 text at byte "
                    f"{error.start:,}. Save it as UTF-8."
                ) from None
        return texts


def _usual_shape(shapes: list[tuple[int, ...]]) -> Shape | None:
    """Returns the shape of most arrays, with `None` for an axis along which they differ."""
    if not shapes:
        return None
    usual = vote(shapes)
    axes = range(len(usual.winner) if usual.rival is not None else 0)
    votes: list[Vote[Any]] = [usual, *(vote(without_time(s, a) for s in shapes) for a in axes)]
    best = max(votes, key=lambda candidate: candidate.votes)
    return best.winner if best.has_majority else None


def _loaded(members: np.ndarray) -> np.ndarray:
    return np.fromiter((np.load(io.BytesIO(data)) for data in members), object, len(members))


def _stacked(members: Column, shape: Shape, dtype: np.dtype, lengths: Any, rows: Numbers) -> Any:
    arrays = [array.astype(dtype, copy=False) for array in _loaded(members.take(rows))]
    if lengths is not None:
        return Ragged(arrays, lengths[rows], shape, dtype)
    return np.stack(arrays, out=aligned_empty((len(arrays), *arrays[0].shape), dtype))
