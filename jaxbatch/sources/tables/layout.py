"""Where a table's rows lie: in parts, in their groups, and in the blocks that are cached."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from jaxbatch.columns.blocks import Blocks
from jaxbatch.formats.tables.parts import LoadedPart, Part
from jaxbatch.limits import usable_cores
from jaxbatch.offsets import Numbers, Offsets, part_of
from jaxbatch.sources.tables.fields import Field
from jaxbatch.storage.buffers import bytes_in
from jaxbatch.storage.cache import Cache, Key
from jaxbatch.storage.spans import Spans
from jaxbatch.storage.stored_file import read_spans
from jaxbatch.threads import MAX_THREADS, check_cancelled

_MOST_DECODERS = 8
_RUN_ROWS, _RUN_GROUPS = 2**18, 16

# Takes the bytes of each block of a group in turn. Returns where its file has them, or else -1.
Finder = Callable[[np.ndarray], int]


class Layout:
    """Numbers the rows, groups and blocks of all parts. A block is a piece of a group.

    Attributes:
        rows, blocks: The rows of each part, and of each block.
        part_groups, groups: The groups of each part, and the blocks of each group.
        files: Each part's `file`, or `None`.
        is_loaded: Whether all parts are in memory, so that any row can be had by itself.
        threads: How many groups are decoded at once. Arrow releases the GIL while it decodes.
    """

    def __init__(self, parts: Sequence[Part], cache: Cache) -> None:
        self.parts, self.cache = parts, cache
        self.is_loaded = all(isinstance(part, LoadedPart) for part in parts)
        self.is_remote = any(part.file is not None and part.file.is_remote for part in parts)
        cores = 1 if self.is_loaded else min(usable_cores(), _MOST_DECODERS)
        self.threads = MAX_THREADS if self.is_remote else cores
        self.rows = Offsets([int(part.groups.sum()) for part in parts])
        self.part_groups = Offsets([len(part.groups) for part in parts])
        self.group_rows = np.concatenate([part.groups for part in parts])
        piece_rows = np.repeat([part.piece_rows for part in parts], self.part_groups.counts)
        self.groups = Offsets(-(-self.group_rows // piece_rows))
        self.blocks = Offsets(self.group_rows).split(piece_rows)
        self.group_of_block = np.arange(len(self.group_rows)).repeat(self.groups.counts)
        self.part_of_block = self.part_groups.locate(self.group_of_block)[0]
        self.first_blocks = self.groups.edges[self.part_groups.edges].tolist()  # of each part
        self.files: list[Any] = [part.file for part in parts]
        self.file_keys = [part.key or str(at) for at, part in enumerate(parts)]

    def locate(self, group: int) -> tuple[int, int]:
        """Returns a group's part, and its number there."""
        part = int(part_of(self.part_groups.edges, np.array(group)))
        return part, group - int(self.part_groups.edges[part])

    def runs_of_groups(self, part: int) -> list[list[int]]:
        """Cuts a part's groups into runs that are indexed and kept together, alike everywhere."""
        groups = np.arange(*self.part_groups.edges[part : part + 2])
        groups = groups[self.group_rows[groups] > 0].tolist()
        step = min(max(_RUN_ROWS * len(groups) // self.rows.counts[part], 1), _RUN_GROUPS)
        return [groups[at : at + step] for at in range(0, len(groups), step)]

    def key_of_run(
        self, form: str, part: int, run: list[int], fields: Sequence[Field]
    ) -> Key | None:
        """Names what a read through a run has found of some fields, if that may be kept."""
        place = self.file_keys[part], self.locate(run[0])[1], len(run)
        return self.files[part] and (form, *place, *(field.key for field in fields))

    def fetched(self, fields: Sequence[Field], group: int) -> AbstractContextManager[None]:
        """May fetch some fields of a group now. The result wraps a thread's reads of them."""
        number, own = self.locate(group)
        return self.parts[number].fetched(own, [field.leaves[number] for field in fields])

    def pieces(self, field: Field, group: int) -> Iterator[tuple[int, Numbers, Any, Finder]]:
        """Yields each block of a group, with its rows and its Arrow array."""
        number, own = self.locate(group)
        part, leaf, passed = self.parts[number], field.leaves[number], 0

        def find(values: np.ndarray) -> int:
            nonlocal passed
            passed += values.nbytes
            return part.find(own, leaf, passed - values.nbytes, values)

        arrays = part.pieces(own, leaf) if self.group_rows[group] else ()
        for block, array in enumerate(arrays, int(self.groups.edges[group])):
            check_cancelled()
            yield block, np.arange(*self.blocks.edges[block : block + 2]), array, find

    def take(self, field: Field, rows: Numbers) -> Iterator[tuple[Numbers, Any]]:
        """Yields the places of the rows that each loaded part holds, and their Arrow array."""
        for number, places, own in self.rows.group(rows):
            part = self.parts[number]
            assert isinstance(part, LoadedPart)
            with part.reading():
                yield places, part.take(own, field.leaves[number])

    def row_name(self, row: int) -> str:
        """Names a row by its file and its number there."""
        part, own = self.rows.locate(np.array([row]))
        return self.parts[part[0]].row_name(int(own[0]))


class TableBlocks(Blocks):
    """One field's blocks.

    Args:
        form: Names the layout of a block.
        encode: Makes a block from its rows' numbers, their Arrow array and the group's `Finder`.
            A subclass that overrides `load_group` needs none.
        offsets: Where each block lies in its file as it is, or -1 if it has to be decoded.
    """

    def __init__(
        self,
        layout: Layout,
        field: Field,
        form: str,
        encode: Callable[[Numbers, Any, Finder], np.ndarray] | None,
        offsets: Numbers | None = None,
    ) -> None:
        super().__init__(layout.cache, (), (form, field.key))
        self._layout, self._field, self._encode = layout, field, encode
        self.is_remote, self.threads = layout.is_remote, layout.threads
        self._offsets = offsets if offsets is not None and (offsets >= 0).any() else None
        self._keys: dict[int, Key] = {}

    def key(self, block: int) -> Key:
        """Names a block in a way that does not depend on the other files."""
        if block not in self._keys:
            layout = self._layout
            part = layout.part_of_block[block]
            place = layout.parts[part].piece_rows, block - layout.first_blocks[part]
            self._keys[block] = (*self._name, layout.file_keys[part], *place)
        return self._keys[block]

    def copy(self, blocks: Numbers, spans: Spans, out: np.ndarray) -> None:
        if self._offsets is not None:
            in_file = (offsets := self._offsets[blocks]) >= 0
            own = spans._replace(starts=spans.starts + offsets).take(in_file)
            self.copy_from_files(blocks[in_file], own, out)
            blocks, spans = blocks[~in_file], spans.take(~in_file)
        super().copy(blocks, spans, out)

    def copy_from_files(self, blocks: Numbers, spans: Spans, out: np.ndarray) -> None:
        """Like `copy`, for spans of the files that these blocks come from."""
        layout = self._layout
        read_spans(
            layout.files, layout.part_of_block[blocks], spans, bytes_in(out).data, self.cache
        )

    def in_group(self, group: int) -> list[int]:
        """Returns those of a group's blocks that go through the cache."""
        blocks = range(*self._layout.groups.edges[group : group + 2])
        return [block for block in blocks if self._offsets is None or self._offsets[block] < 0]

    def persists(self, block: int) -> bool:
        return self._layout.parts[self._layout.part_of_block[block]].file is not None

    def group_of(self, block: int) -> int:
        return int(self._layout.group_of_block[block])

    def load_group(self, group: int) -> Iterator[tuple[int, np.ndarray]]:
        assert self._encode is not None
        for block, rows, array, find in self._layout.pieces(self._field, group):
            yield block, self._encode(rows, array, find)
