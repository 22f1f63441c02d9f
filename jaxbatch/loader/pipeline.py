"""Builds the stages from a step to a batch, and checks that all processes build the same ones."""

import contextlib
import dataclasses
import functools
import json
import typing
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh

from jaxbatch.device.collectives import exchange
from jaxbatch.device.placement import Placement, device_dtype
from jaxbatch.device.transfer import Transfer, Transform
from jaxbatch.errors import DataError
from jaxbatch.loader.mixture_state import SavedSource
from jaxbatch.loader.state import differences
from jaxbatch.plan.block_shuffle import BlockShuffle
from jaxbatch.plan.mixture.mixer import Mixer, has_cursors
from jaxbatch.plan.mixture.run import Run
from jaxbatch.plan.sampling import Balanced, Weighted
from jaxbatch.plan.schedule import Ordering, Schedule
from jaxbatch.plan.shapes import BatchShape, Budget, ShapeOptions, settle_shapes
from jaxbatch.plan.slots import Held, Slots, across_microbatches
from jaxbatch.plan.timeline import MAX_STEP, Timeline
from jaxbatch.read.collation import Collator
from jaxbatch.read.lookahead import Lookahead
from jaxbatch.read.prefetch import Prefetcher
from jaxbatch.read.reader import HostBatch, Read, Reader
from jaxbatch.read.schema import Schema
from jaxbatch.sources.core.description import LABELS, Description
from jaxbatch.sources.core.fingerprints import digest, fingerprint_of, sample_of
from jaxbatch.sources.core.probing import first_results, probe_rows, runs_of
from jaxbatch.sources.custom import SourceLike, as_source

_SLOT_BYTES = 16  # a slot's row number, key and step


class ReadOptions(NamedTuple):
    """The loader's arguments that say how rows are read. `mask` stands for `on_error`."""

    prefetch: int
    workers: int | None
    processes: bool
    mask: bool


class Pipeline:
    """All that a loader makes of its arguments. It has no position, which the `Loader` holds.

    Attributes:
        timeline: The steps of a run that begins with these settings.
    """

    def __init__(
        self,
        source: SourceLike,
        batch_size: int | Budget,
        ordering: Ordering,
        shape_options: ShapeOptions,
        read_options: ReadOptions,
        transform: Transform,
        sharding: Any,
        microbatches: int | None,
    ) -> None:
        self.batch_size, self.prefetch, mask = batch_size, read_options.prefetch, read_options.mask
        self.placement = Placement(sharding, batch_size, microbatches, mask)
        with self.on_all_hosts() as facts:
            facts["microbatches"] = microbatches
            self.source = source = as_source(source)
            self.description = description = source.description
            if not mask:
                _raise_known_faults(description)
            self.schema = schema = Schema(source, device_dtype)
            self.shapes = shapes = settle_shapes(description, batch_size, shape_options)
            self.placement.layout.check(schema, shapes, transform is not None)
            self.collator = Collator(source, schema, shapes)
            self.ordering = self._with_source_facts(ordering)
            self.timeline = self._first_timeline()
            self.arranged(np.arange)(shapes.shapes[0].rows)  # for its check
            if shapes.axes:  # Fail now if every row has a bad length, rather than mask them all.
                first_results(self._read_one, probe_rows(source))
        self.placement.connect()
        in_blocks = isinstance(ordering.order, BlockShuffle) and description.loads is not None
        self._looks_ahead, self._processes = in_blocks and self.prefetch > 0, read_options.processes
        waits = description.bottleneck
        if self._looks_ahead and waits == "latency" and not self._processes:
            # The readers find their blocks in the cache, and only copy unless they decode or map.
            waits = "cpu" if description.random_stages or not description.exact else "memory"
        self._reader = Reader(self.collator, mask)
        self.prefetcher = Prefetcher(
            self._reader,
            dataclasses.replace(description, bottleneck=waits),
            self._slot_bytes(),
            *read_options[:3],
        )
        self.transfer = Transfer(
            description, schema, shapes, self.collator, self.placement, transform
        )

    def plain_timeline(self, ordering: Ordering) -> Timeline:
        """Plans a run over the source's rows as they are numbered, even if it is a mixture."""
        return Timeline({0: Schedule(self.description, self.shapes, ordering)})

    def arranged(self, held: Held) -> Held:
        """Takes some of a batch's slots, and returns the slots of the plan that fill them."""
        lanes = self.ordering.lanes(self.shapes)
        return across_microbatches(held, lanes, self.placement.layout.microbatches)

    def reads(
        self,
        timeline: Timeline,
        start: int,
        stop: int,
        *,
        ahead: bool = True,
        wait: Callable[[], bool] = lambda: True,
    ) -> Generator[Read, None, None]:
        """Yields this host's share of the steps from `start` up to `stop`."""
        held = self.arranged(self.placement.slots)
        plans = timeline.plans(start, stop, held)
        if not (ahead and self._looks_ahead):
            return self.prefetcher.reads(plans, ahead=ahead, wait=wait)
        coming = timeline.plans(start, stop, held)
        own = Lookahead(self.description, coming, start, self._processes)
        return own.beside(self.prefetcher.reads(plans, wait=wait, limit=own.limit), wait)

    def specs(self, timeline: Timeline) -> tuple[Any, ...]:
        """Describes what the loader yields in each shape."""
        segments = timeline.epoch_of(MAX_STEP - 1).schedule.segments
        return tuple(self.transfer.spec(self.filler(own, segments)) for own in self.shapes.shapes)

    def filler(self, shape: BatchShape, segments: int = 1) -> HostBatch:
        """Returns this host's share of a batch that holds no row."""
        slots = Slots.empty(len(self.placement.slots(shape.rows)), segments)
        return self._reader.filler(shape, slots)

    def settings(self, timeline: Timeline) -> dict[str, Any]:
        """Returns all that decides the plans, as a saved state holds it."""
        size, is_run = self.batch_size, isinstance(timeline, Run)
        schedules = typing.cast(dict[int, Schedule], timeline.schedules)
        settings = {
            "rows": self.description.size,
            "batch_size": size if isinstance(size, int) else repr(size),
            "seed": self.ordering.seed,
            "order": str(self.ordering.order) if is_run else schedules[0].name,
            "drop_last": self.ordering.drop_last,
        } | self.shapes.settings()
        if isinstance(timeline, Run):
            return settings | timeline.mixer.shares.settings()
        if self.shapes.axes:
            settings["lengths"] = self.shapes.lengths_digest()
        repeats = any(own.members.repeats for own in schedules.values())
        return settings | ({"take_turns": True} if repeats else {})

    def fingerprint(self, timeline: Timeline) -> dict[str, Any]:
        """Returns the settings and the data that decide the batches."""
        # The fill of `labels` is saved even if it is 0, since a state without it resumes with any.
        held = self.schema.time_axes.keys() & {LABELS}
        fills = {n: str(fill) for n, fill in self.schema.fills.items() if fill or n in held}
        return self.settings(timeline) | self._data | ({"fill": fills} if fills else {})

    @contextlib.contextmanager
    def on_all_hosts(self) -> Iterator[dict[str, Any]]:
        """Makes all processes fail if the block does in one, so that none is left waiting.

        They also fail if they differ in their fingerprints, or in the facts that the block adds.
        """
        mesh = self.placement.mesh
        facts: dict[str, Any] = {}
        try:
            yield facts
            if mesh is not None:
                facts |= self.fingerprint(self.timeline) | {"fields": str(self.schema)}
                if isinstance(run := self.timeline, Run):
                    facts["lengths"] = digest(own.digest for own in run.queues.values())
                facts["copies are reconciled"] = self.placement.reconciles
        except Exception as error:
            if mesh is not None:
                _agree(mesh, {"error": f"{type(error).__name__}: {error}"})
            raise
        if mesh is not None:
            _agree(mesh, facts)

    @functools.cached_property
    def identities(self) -> list[SavedSource]:
        """The fingerprint of each of a mixture's sources, as a saved state holds it."""
        shares = self.description.shares
        return [SavedSource.of(part, shares) for part in shares.parts()] if shares else []

    @functools.cached_property
    def _data(self) -> dict[str, Any]:
        return {"data": fingerprint_of(self.description), "sample": sample_of(self.source)}

    def _first_timeline(self) -> Timeline:
        description, ordering = self.description, self.ordering
        if has_cursors(description, ordering):
            return Run.new(Mixer(description, self.shapes, ordering))
        is_sampled = isinstance(ordering.order, Balanced | Weighted)
        if is_sampled and description.shares and not description.shares.in_rows:
            raise ValueError(
                "This mixture's weights change with the step, or need more rows than a source may "
                "have, and a Balanced or Weighted order would override them. Use one or the other."
            )
        return self.plain_timeline(ordering)

    def _with_source_facts(self, ordering: Ordering) -> Ordering:
        """Adds what the order needs to know of the source, since the plan itself reads nothing."""
        if isinstance(order := ordering.order, Balanced):
            if not isinstance(order.key, str):
                raise TypeError(
                    f'Balanced takes a field\'s name, such as "label", not {order.key!r}.'
                )
            return ordering._replace(runs=runs_of(self.source, order.key))
        if isinstance(order, BlockShuffle):
            pieces = self.shapes.pieces()
            count = self.description.size if pieces is None else int(pieces.sum(dtype=np.int64))
            means = [int(own.sum(dtype=np.int64)) / count for own in self.shapes.lengths or ()]
            size = self.collator.slot_bytes(means or self.shapes.shapes[-1].widths)
            return ordering._replace(row_bytes=size)
        return ordering

    def _slot_bytes(self) -> dict[BatchShape, float]:
        """Returns the memory that reading one slot of each shape takes."""
        # A row that is cut short may still be fetched whole.
        pairs = zip(self.shapes.lengths or (), self.shapes.shapes[-1].widths, strict=False)
        spare = [np.maximum(own - width, 0).mean() for own, width in pairs] or 0
        size = self.collator.slot_bytes
        return {
            shape: size(np.add(shape.widths, spare).tolist()) + _SLOT_BYTES
            for shape in self.shapes.shapes
        }

    def _read_one(self, row: int) -> object:
        slots = Slots.empty(1, 1)
        slots.rows[0] = row
        return self.collator.read(slots, self.shapes.shapes[-1].widths)


def _raise_known_faults(source: Description) -> None:
    if faults := source.faults:
        others = f"source.faults lists all {len(faults):,} bad rows. " if len(faults) > 1 else ""
        first = faults[min(faults)]
        advice = 'With on_error="mask", bad rows are skipped.' * ("on_error=" not in first)
        raise DataError(f"{first} {others}{advice}".rstrip())


def _agree(mesh: Mesh, facts: Mapping[str, Any]) -> None:
    """Raises in every process if any has other `facts`, or an `"error"` among them.

    All processes with a device in `mesh` must call this.
    """
    texts = exchange(mesh, json.dumps(facts))
    found = {process: json.loads(text) for process, text in texts.items()}
    if "error" in facts:
        return  # the caller raises its own
    for process, theirs in found.items():
        if "error" in theirs:
            raise DataError(f"Process {process} could not make its loader. {theirs['error']}")
    # One whose sample could be read, since an unknown sample agrees with any.
    first = min(found, key=lambda process: (found[process]["sample"] is None, process))
    for process, theirs in found.items():
        wording = f"is {{}} in process {first} and {{}} in process {process}"
        if unlike := differences(found[first], theirs, wording):
            raise DataError(
                f"Processes {first} and {process} have different data or settings: "
                f"{'; '.join(unlike)}. Give every process the whole data and the same arguments. "
                "The loader reads only each one's share."
            )
