"""Writes token instances to an HDF5 shard, in constant memory and in one step."""

import contextlib
import os
import reprlib
import tempfile
from collections.abc import Iterator, Sequence
from typing import IO, Any, Self

import numpy as np
from jaxtyping import UInt

from jaxbatch import arguments
from jaxbatch.formats.tokens import shard_format as names
from jaxbatch.formats.tokens.spool import Attributes, Spool, write_hdf5
from jaxbatch.storage.atomic import replacing
from jaxbatch.storage.listing import StrPath

Ids = Sequence[int] | np.ndarray

_INT64, _UINT64 = np.dtype(np.int64), np.dtype(np.uint64)
_ID_BYTES = _UINT64.itemsize
_PENDING_TOKENS = 2**16


class ShardWriter:
    """A context manager that writes one shard, which replaces `path` when the block ends well.

    After an error or Ctrl-C in the block, a full disk or a kill, `path` is as it was.

    Attributes:
        attrs: Numbers, strings or arrays to store as attributes of the file's root.

    An instance with bad ids or positions raises an error and leaves no trace, and the writer stays
    usable. A writer serves one thread. Its memory does not grow, but it needs disk space for twice
    the shard. A kill leaves a hidden `.NAME.RANDOM.tmp`, which you can delete.

    >>> with jb.ShardWriter("epoch_0.shard0.h5") as writer:
    ...     writer.add([101, 103, 102], masked_lm_positions=[1], masked_lm_label_ids=[7592])
    """

    def __init__(self, path: StrPath) -> None:
        self._path = os.fsdecode(path)
        self.attrs = Attributes()
        self._unusable = "is not open. Add instances inside `with ShardWriter(path) as writer:`"
        self._spools: dict[str, Spool] = {}
        self._pending: list[tuple[bytes, int, bytes, bytes]] = []
        self._pending_tokens = self._calls = 0

    def __enter__(self) -> Self:
        if self._spools:
            raise ValueError(f"The writer of {self._path!r} has been used. Make a new one.")
        with contextlib.ExitStack() as stack:
            self._temporary = stack.enter_context(replacing(self._path))
            for name in names.DATASETS:
                file = stack.enter_context(_scratch_file(os.path.dirname(self._temporary)))
                ranges = name in (names.SEQUENCE_OFFSETS, names.MASKED_LM_OFFSETS)
                self._spools[name] = Spool(file, "<u8", (2,)) if ranges else Spool(file, "<u2")
            self._stack = stack.pop_all()
        self._unusable = ""
        return self

    def add(
        self,
        token_ids: Ids,
        *,
        segment_a_length: int | None = None,
        masked_lm_positions: Ids = (),
        masked_lm_label_ids: Ids = (),
    ) -> None:
        """Stores one instance. One that is refused leaves no trace, and the writer goes on.

        Args:
            token_ids: One or more ids from 0 to 2**31 - 1, with any masks already applied.
            segment_a_length: Where token type 1 begins. By default every token has type 0.
            masked_lm_positions: The places in `token_ids` to predict.
            masked_lm_label_ids: The original id at each of those places.
        """
        if self._unusable:
            raise ValueError(f"The writer of {self._path!r} {self._unusable}.")
        self._calls += 1
        try:
            tokens = _as_bytes("token_ids", token_ids)
            length = len(tokens) // _ID_BYTES
            if not length:
                raise ValueError("token_ids is empty, but an instance needs at least one token.")
            first = length if segment_a_length is None else segment_a_length
            if type(first) is not int or not 0 <= first <= length:
                first = arguments.integer("segment_a_length", first, 0, length)
            positions = _as_bytes("masked_lm_positions", masked_lm_positions)
            labels = _as_bytes("masked_lm_label_ids", masked_lm_label_ids)
            if len(positions) != len(labels):
                raise ValueError(
                    f"masked_lm_positions has {len(positions) // _ID_BYTES:,} values and "
                    f"masked_lm_label_ids has {len(labels) // _ID_BYTES:,}. Give one label for "
                    "each position."
                )
            if _exceeds(tokens + labels, names.MAX_ID):
                _check_each("token_ids", token_ids, names.MAX_ID)
                _check_each("masked_lm_label_ids", masked_lm_label_ids, names.MAX_ID)
            if positions and _exceeds(positions, length - 1):
                _check_each("masked_lm_positions", masked_lm_positions, length - 1)
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(
                f"Instance {self._calls - 1:,} for {self._path!r} was not stored: {error}"
            ) from None
        self._pending.append((tokens, first, positions, labels))  # one step: whole or not at all
        self._pending_tokens += length
        if self._pending_tokens >= _PENDING_TOKENS:
            self._flush()

    def __exit__(self, *details: Any) -> None:
        try:
            if details[0] is not None:
                self._stack.__exit__(*details)
                return
            with self._stack:
                if self._unusable:
                    raise OSError(f"The writer of {self._path!r} {self._unusable}.")
                self._flush()
                attributes = {**self.attrs, names.VERSION_ATTRIBUTE: names.VERSION}
                with self._naming_the_shard():
                    write_hdf5(self._temporary, self._spools, attributes)
        finally:
            self._unusable = "is closed. Add instances before its `with` block ends"

    def _flush(self) -> None:
        if not self._pending:
            return
        # A caller may catch what interrupts this, and must not get a misaligned shard for it.
        self._unusable = "failed in an earlier write, so the file is as it was. Write it again"
        tokens, firsts, positions, labels = zip(*self._pending, strict=True)
        columns = {
            names.SEQUENCES: _joined(tokens),
            names.SEQUENCE_OFFSETS: _ranges(self._spools[names.SEQUENCES], tokens),
            names.SEGMENT_A_LENGTHS: _narrowed(np.array(firsts, _UINT64)),
            names.MASKED_LM_POSITIONS: _joined(positions),
            names.MASKED_LM_LABEL_IDS: _joined(labels),
            names.MASKED_LM_OFFSETS: _ranges(self._spools[names.MASKED_LM_POSITIONS], positions),
        }
        with self._naming_the_shard():
            for name, column in columns.items():
                self._spools[name].append(column)
        self._pending, self._pending_tokens, self._unusable = [], 0, ""

    @contextlib.contextmanager
    def _naming_the_shard(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(error.errno, error.strerror, self._path) from None


def _as_bytes(name: str, values: Ids) -> bytes:
    """Copies whole numbers as int64s, in the form that costs least to keep and to join."""
    array = np.asarray(values)
    if array.ndim != 1:
        raise ValueError(f"{name} must be a flat list, but it is {reprlib.repr(values)}.")
    if array.dtype is _INT64:
        return array.tobytes()
    if array.dtype.kind not in "iu" and array.size:
        if array.dtype.kind != "f":
            raise TypeError(f"{name} must hold integers, but it is {reprlib.repr(values)}.")
        _check_each(name, array, names.MAX_ID)
    return array.astype(_INT64).tobytes()


def _exceeds(values: bytes, limit: int) -> bool:
    # This is most of the writer's time. Negative numbers are huge when unsigned, so one pass
    # checks both ends, and on short arrays argmax takes a fraction of the time of max.
    unsigned = np.frombuffer(values, _UINT64)
    return unsigned.item(unsigned.argmax()) > limit


def _check_each(name: str, values: Ids, limit: int) -> None:
    for value in np.asarray(values).tolist():
        if not 0 <= value <= limit or value % 1:
            raise ValueError(
                f"{name} holds {value:,}, but must hold whole numbers from 0 to {limit:,}."
            )


def _narrowed(values: UInt[np.ndarray, " n"]) -> UInt[np.ndarray, " n"]:
    return values.astype(np.uint16 if values.max(initial=0) < 2**16 else np.uint32)


def _joined(rows: Sequence[bytes]) -> UInt[np.ndarray, " n"]:
    return _narrowed(np.frombuffer(b"".join(rows), _UINT64))


def _ranges(spool: Spool, rows: Sequence[bytes]) -> UInt[np.ndarray, "n 2"]:
    """Where `rows` will lie once they are appended to `spool`."""
    edges = np.cumsum([0, *map(len, rows)], dtype=_UINT64) // _ID_BYTES + spool.shape[0]
    return np.stack([edges[:-1], edges[1:]], axis=1)


@contextlib.contextmanager
def _scratch_file(folder: str) -> Iterator[IO[bytes]]:
    """Yields a file without a name, which even a killed process does not leave behind."""
    file = tempfile.TemporaryFile(dir=folder, prefix=".")  # noqa: SIM115
    try:
        yield file
    finally:
        with contextlib.suppress(OSError):  # on a full disk, closing fails to flush what is left
            file.close()
