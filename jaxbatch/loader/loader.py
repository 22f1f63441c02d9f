"""The `Loader`: its arguments, its position in a run, and the loops that advance it."""

import contextlib
import copy
import json
import weakref
from collections.abc import Awaitable, Callable, Generator, Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Int32

from jaxbatch import arguments
from jaxbatch.device.batch import Batch
from jaxbatch.device.resident import Resident
from jaxbatch.errors import warn
from jaxbatch.loader.checkpoints import read_state, write_state
from jaxbatch.loader.delivery import Delivered, Loop, Stats, deliver
from jaxbatch.loader.mixture_state import SavedRun
from jaxbatch.loader.pipeline import Pipeline, ReadOptions
from jaxbatch.loader.preloading import load_onto_device
from jaxbatch.loader.resuming import timeline_after
from jaxbatch.loader.state import make_state, parse_state
from jaxbatch.permutation import MAX_SEED, MAX_SIZE
from jaxbatch.plan.mixture.run import Run
from jaxbatch.plan.schedule import OrderArgument, Ordering
from jaxbatch.plan.shapes import Budget, ShapeOptions
from jaxbatch.plan.timeline import MAX_STEP, Timeline, before_rebatch_error
from jaxbatch.read.bad_rows import RowError
from jaxbatch.sources.core.base import original_of
from jaxbatch.sources.core.fingerprints import digest
from jaxbatch.sources.custom import SourceLike

_ROWS_TO_WARN_OF = 8


class Loader:
    """Batches of a few known shapes, each a pure function of the data, the seed and the step.

    Args:
        source: A source, or a dict of arrays.
        batch_size: The rows in every batch, or a `Budget` of tokens or frames. An epoch's last
            batch is filled up with rows whose `batch.valid` is false.
        seed: Decides the order and `batch.rngs`.
        order: `"shuffle"`, `"sequential"`, a `Balanced`, a `Weighted` or a `BlockShuffle`.
        drop_last: Whether to leave out a last batch that would need filler.
        buckets: For a variable-length source, the most widths to pad to, or the widths.
        multiple_of: What every width must be a multiple of.
        max_width: What no width may exceed, or a dict of that by field.
        pack: A width. Whole sequences then share rows of that width, in place of buckets.
        max_segments: The most sequences in a packed row. It fixes the shape of `batch.index`, which
            otherwise depends on the data.
        too_long: For a sequence longer than the widest width, whether to `"raise"`, `"split"` it
            into several, `"truncate"` it, `"keep_end"`, `"crop"` it at a place that changes each
            epoch, or `"drop"` it.
        padding_side: Whether the padding goes on the `"right"` or, for generation, on the `"left"`.
        transform: A pure function of a `Batch`. The loader jits it and yields its result.
        sharding: How the batch axis, and then perhaps the time axis, lies on devices. Each process
            reads only its own rows, and all must make the loader together.
        microbatches: A count `k`, which makes every array `[k, batch_size / k, ...]`, for
            `lax.scan`. `transform` and `sharding` then apply to each microbatch.
        prefetch: How many reads the workers run ahead, at least. A read holds one batch, or
            several up to 16 MiB. With 0 nothing is read early, and by default there is no thread.
        workers: How many reads run at once. By default it is chosen from the source and the cores.
            A data set that is not known to be thread-safe is still read one call at a time.
        processes: Whether the workers are processes, for rows whose work is done in Python.
        on_error: Whether to `"raise"` on a row that cannot be read, or to `"mask"` it: the row
            becomes invalid, with a warning and an entry in `errors`.

    Notes:
        - Making it reads a few evenly spaced rows, for their types and shapes. It refuses a
          `float64` field of values that `float32` would merge, such as timestamps: subtract an
          offset, turn on x64, or convert the field yourself.
        - A shuffle cuts each bucket into batches, and what is left of one moves up to the next, so
          only the last batch has filler. In order, a batch takes the narrowest width that fits.
          Other orders bucket all of an epoch at its first step. A rare width may first come in a
          later epoch.
        - Unsigned variable-length `labels` become `int32`, to hold -100. A sequence of length 0 is
          a valid row with an empty mask.
        - Each piece of a split row has its own key, and counts as a row in weights. The source must
          know its lengths, and one that is not tokenized text reads the whole row for its pieces.
          `predict` and `resident` refuse split rows.
        - `transform` is traced when a shape is first needed, which fixes the globals and attributes
          that it reads. The process keeps the latest 128 compiled programs, but none with a
          callback or a constant over 1 MiB. The transfer and `transform` run in your thread.
        - Microbatches hold the same rows as a plain batch. `transform` gets each under `vmap`, and
          they share one `batch.step`. `predict` refuses them.
        - Under a sharding of time, a variable-length field is split along its time axis, and any
          other `[B, T, ...]` array if the devices divide `T`. A `TokenFile`'s `tokens` stay whole,
          and the results of `lm_inputs` and `mlm_inputs` are split, except inside `shard_map`.
        - If several processes hold copies of a row, `on_error="mask"` adds a collective to each
          batch so that they agree.
        - Reading ahead takes the larger of `prefetch + 4` reads and about 32 MiB a worker, up to
          512 MiB, and the process keeps up to 256 MiB of freed buffers. On one CPU device a large
          field shares the memory of its read, so copy batches of which you keep many scattered
          ones.
        - Worker processes last across epochs, divide `cache_bytes`, and end with the loader or your
          process. They get no accelerator. One that dies is a `RuntimeError` at its step, after
          which `stream()` goes on with no batch lost.
        - If the source is stuck in a call when a loop ends, the loader waits 3 seconds and then
          leaves its thread to end by itself.

    >>> loader = Loader({"x": np.arange(10)}, batch_size=4)
    >>> [int(batch.valid.sum()) for batch in loader]
    [4, 4, 2]
    """

    def __init__(
        self,
        source: SourceLike,
        batch_size: int | Budget,
        *,
        seed: int = 0,
        order: OrderArgument = "shuffle",
        drop_last: bool = False,
        buckets: int | Sequence[int] | Sequence[Mapping[str, int]] = 8,
        multiple_of: int = 1,
        max_width: int | Mapping[str, int] | None = None,
        pack: int | None = None,
        max_segments: int | None = None,
        too_long: str = "raise",
        padding_side: str = "right",
        transform: Callable[[Batch], Any] | None = None,
        sharding: jax.sharding.Sharding | None = None,
        microbatches: int | None = None,
        prefetch: int = 2,
        workers: int | None = None,
        processes: bool = False,
        on_error: str = "raise",
    ) -> None:
        if not isinstance(batch_size, Budget):
            batch_size = arguments.integer("batch_size", batch_size, 1, MAX_SIZE)
        ordering = Ordering(order, arguments.integer("seed", seed, 0, MAX_SEED), bool(drop_last))
        shapes = ShapeOptions(
            buckets, multiple_of, max_width, pack, max_segments, too_long, padding_side
        )
        if not isinstance(processes, bool):
            raise TypeError(
                f"processes must be True or False, not {processes!r}. workers counts them."
            )
        mask = arguments.choice("on_error", on_error, ("raise", "mask")) == "mask"
        reading = ReadOptions(
            arguments.integer("prefetch", prefetch, 0, 1024), workers, processes, mask
        )
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be a function of a Batch, but it is {transform!r}.")
        if microbatches is not None:
            microbatches = arguments.integer("microbatches", microbatches, 1, MAX_SIZE)
        self._pipeline = Pipeline(
            source, batch_size, ordering, shapes, reading, transform, sharding, microbatches
        )
        self._timeline, self._step = self._pipeline.timeline, 0
        self._mid_epoch = False  # whether the next loop goes on from `_step`, wherever that is
        self._jumps = 0  # how often `step` has been set, which running loops follow
        self._stats = Stats()
        self._errors: dict[int, RowError] = {}
        self._loops: weakref.WeakSet[Loop] = weakref.WeakSet()

    def __len__(self) -> int:
        """Returns the number of steps in a whole epoch."""
        return self._timeline.epoch_of(self._step).schedule.steps(0)

    def __getitem__(self, step: int) -> Any:
        """Returns the batch at any step from 0 up, and leaves the loader's state as it is."""
        step = arguments.integer("step", step, 0, MAX_STEP - 1)
        ((_, batch),) = self._batches(self._timeline, step, step + 1, Stats(), ahead=False)
        return batch

    def __iter__(self) -> Loop:
        """Yields the next whole epoch or, right after resuming, the rest of that one."""
        return self._track(Loop(self._advancing(self._next_epoch)))

    def stream(self, start: int | None = None, stop: int | None = None) -> Loop:
        """Yields `self[start]`, `self[start + 1]`, ..., up to but not including `stop`.

        `start` defaults to `self.step`. Without `stop`, it goes on from epoch to epoch.
        """
        given = start is not None
        start = self._step if start is None else arguments.integer("start", start, 0, MAX_STEP)
        end = MAX_STEP if stop is None else arguments.integer("stop", stop, 0, MAX_STEP)
        count = None if stop is None else max(end - start, 0)

        def steps() -> tuple[int, int]:  # the step may be set or loaded before the first batch
            return self._step if self._mid_epoch and not given else start, end

        return self._track(Loop(self._advancing(steps), count))

    def rows(self, step: int) -> Int32[np.ndarray, "batch ..."]:
        """Returns the whole of `self[step].index` as planned, with no read, device or collective.

        So it also has any row that the batch masks or drops once it is read.

        >>> Loader({"x": [5, 6, 7]}, 2, order="sequential").rows(1).tolist()
        [2, -1]
        """
        step = arguments.integer("step", step, 0, MAX_STEP - 1)
        pipeline = self._pipeline
        (plan,) = self._timeline_from(step).plans(step, step + 1, pipeline.arranged(np.arange))
        rows = plan.slots.rows if pipeline.shapes.packed else plan.slots.rows[:, 0]
        return pipeline.placement.layout.stacked(rows)

    def steps_of(self, row: int, stop: int, *, start: int = 0) -> list[int]:
        """Returns the steps from `start` up to `stop` whose `rows` hold a row.

        A long shuffle finds a row at once. With a plain loader's buckets, packing, dropped rows or
        weighted order, or for a small source that comes round often, it plans every step.

        >>> Loader({"x": [5, 6, 7]}, 2, order="sequential").steps_of(2, 6)
        [1, 3, 5]
        """
        row = arguments.integer("row", row, 0, self._pipeline.description.size - 1)
        start = arguments.integer("start", start, 0, MAX_STEP)
        stop = arguments.integer("stop", stop, 0, MAX_STEP)
        return self._timeline_from(start).steps_of(row, start, stop)

    def drawn(self, step: int) -> tuple[int, ...]:
        """Returns how many rows each of a mixture's sources has given before a step.

        Each piece of a row that is split counts as one.

        >>> Loader(jb.mix([{"x": [1, 2]}, {"x": [3]}], [3, 1]), 4).drawn(10**9)
        (3000000000, 1000000000)
        """
        step, source = arguments.integer("step", step, 0, MAX_STEP - 1), self._pipeline.description
        if source.shares is None:
            raise TypeError(f"drawn is for a mixture from jb.mix, and this is a {source.kind}.")
        return tuple(self._timeline_from(0).drawn(step, source.shares.firsts))

    @property
    def source(self) -> Any:
        """The source, with a dict wrapped in `Arrays`."""
        return original_of(self._pipeline.source)

    @property
    def batch_size(self) -> int | Budget:
        """The rows in every batch, or the budget."""
        return self._pipeline.batch_size

    @property
    def workers(self) -> int:
        """How many reads run at once."""
        return self._pipeline.prefetcher.workers

    @property
    def widths(self) -> tuple[Any, ...]:
        """The widths that batches are padded to, rising. A fixed-size source has none.

        If the fields differ in length, each is a dict by field.
        """
        return self._pipeline.shapes.public_widths()

    @property
    def specs(self) -> tuple[Any, ...]:
        """What the loader yields in each shape, with a `jax.ShapeDtypeStruct` for each array.

        `step.lower(params, spec).compile()` for each of them leaves nothing to compile later.
        """
        return self._pipeline.specs(self._timeline)

    @property
    def step(self) -> int:
        """The step after the last batch that a loop or a stream handed out.

        Set it to skip steps or to go back. A running loop goes on from there, and so does the next.
        """
        return self._step

    @step.setter
    def step(self, step: int) -> None:
        self._step, self._mid_epoch = arguments.integer("step", step, 0, MAX_STEP - 1), True
        self._jumps += 1

    @property
    def epoch(self) -> int:
        """The epoch, counted from 0, that the next loop over the loader will be in."""
        return self._timeline.epoch_of(self._next_epoch()[0]).number

    @property
    def errors(self) -> list[RowError]:
        """The rows that `on_error="mask"` has made invalid so far, each once."""
        return list(self._errors.values())

    @property
    def stats(self) -> Stats:
        """The time that loops and streams have spent so far, and their share of padding."""
        return copy.copy(self._stats)

    def state_dict(self) -> dict[str, Any]:
        """Returns `step` and a fingerprint of the data and settings, as a small dict for JSON."""
        step, timeline, pipeline = self._step, self._timeline, self._pipeline
        run = (
            SavedRun.of(timeline, step, pipeline.identities) if isinstance(timeline, Run) else None
        )
        return make_state(step, timeline, pipeline.fingerprint(timeline), run)

    def load_state_dict(
        self, state: Mapping[str, Any], *, rebatch: bool = False, remix: bool = False
    ) -> None:
        """Goes on from a saved state, or raises if it came from other data or settings.

        Args:
            rebatch: Whether the batch size may differ. The step count goes on, and the rest of the
                epoch holds exactly the rows that it has not seen. A mixture with buckets begins a
                new epoch, from its cursors.
            remix: Whether this loader's mixture may have other weights, or more or fewer sources.
                Each source goes on where it stood, so no row is repeated or skipped.

        Notes:
            - Load it before you start a loop, since one that is running goes on as it was.
            - With shuffled buckets, a `Budget` or `per_class`, `rebatch` works only at an epoch's
              end, unless the source is a mixture. `rows` and `steps_of` then refuse the earlier
              steps.
            - With `remix`, each change begins a new epoch. The seed, the order, `pack`, the
              variable-length fields and the rows that `too_long` drops must stay. Sources that look
              alike are matched in order, and to remove only one of them is an error.
            - Earlier steps replay while their sources are present, each with a weight above 0 at
              some step. With `pack`, give `max_segments`, or `batch.index` may widen when a source
              joins.
            - A plain loader's state can go on as a mixture that holds its source. With shuffled
              buckets or a budget that works only at an epoch's end, so begin such a run with
              `mix([source])`.
        """
        with self._pipeline.on_all_hosts() as facts:
            saved = parse_state(state)
            timeline = timeline_after(saved, self._pipeline, rebatch, remix)
            facts["step"], facts["origin"] = saved.step, timeline.origin
            if isinstance(timeline, Run):
                facts["edits"] = digest([timeline.stages, [own.place for own in timeline.sources]])
        self._timeline, self._step, self._mid_epoch = timeline, saved.step, True

    async def save(self, directory: Any) -> Awaitable[None]:
        """Takes the state at once and writes it in the background. Orbax's v1 API calls this."""
        return write_state(json.dumps(self.state_dict()), directory)

    async def load(self, directory: Any) -> Awaitable[None]:
        """Goes on from the state that `save` wrote. Orbax's v1 API calls this."""
        # The processes don't compare their states here, since a collective could cross Orbax's.
        saved = parse_state(read_state(directory))
        self._timeline = timeline_after(saved, self._pipeline, rebatch=False, remix=False)
        self._step, self._mid_epoch = saved.step, True
        return _nothing_left_to_do()

    def resident(self) -> Resident:
        """Reads all the data onto the device, where `resident[step]` is `self[step]`."""
        return load_onto_device(self._pipeline, self._timeline, self._report)

    def close(self) -> None:
        """Ends the workers and any unfinished loops. A loop that is dropped ends by itself."""
        for loop in list(self._loops):
            loop.close("its loader was closed")
        self._pipeline.prefetcher.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        settings = self._pipeline.settings(self._timeline)
        shown = ", ".join(f"{n}={value!r}" for n, value in settings.items() if n != "lengths")
        return f"Loader({type(self.source).__name__}, {shown})"

    def _track(self, loop: Loop) -> Loop:
        self._loops.add(loop)
        return loop

    def _timeline_from(self, step: int) -> Timeline:
        """Returns the timeline, or raises if the step comes before a change of batch size."""
        if (origin := self._timeline.origin) and step < origin.step:
            raise before_rebatch_error(origin.step)
        return self._timeline

    def _next_epoch(self) -> tuple[int, int]:
        epoch = self._timeline.epoch_of(self._step)
        if self._mid_epoch or self._step == epoch.start:
            return self._step, epoch.stop
        return epoch.stop, self._timeline.epoch_of(epoch.stop).stop

    def _advancing(self, steps: Callable[[], tuple[int, int]]) -> Generator[Any, None, None]:
        """Yields batches, and keeps the position and the statistics."""
        (start, stop), timeline = steps(), self._timeline
        stats = self._stats
        drops = self._pipeline.shapes.options.too_long == "drop"
        while start < stop:
            jumps = self._jumps
            with contextlib.closing(self._batches(timeline, start, stop, stats)) as batches:
                for host, batch in batches:
                    stats.batches += 1
                    stats.cells += len(host.bookkeeping) * (sum(host.shape.widths) or 1)
                    stats.used += host.used
                    if drops:
                        epoch = timeline.epoch_of(host.step)
                        begins = host.step == epoch.start and not epoch.skip
                        stats.dropped += host.too_long + epoch.schedule.dropped * begins
                    else:
                        stats.truncated += host.too_long
                    self._step, self._mid_epoch = host.step + 1, False
                    yield batch
                    if jumps != self._jumps:
                        break
            start = stop if jumps == self._jumps else self._step

    def _batches(
        self, timeline: Timeline, start: int, stop: int, stats: Stats, ahead: bool = True
    ) -> Delivered:
        return deliver(self._pipeline, timeline, range(start, stop), stats, self._report, ahead)

    def _report(self, errors: tuple[RowError, ...]) -> None:
        new = {error.row: error for error in errors if error.row not in self._errors}
        self._errors |= new
        # After the first few, it warns only when the count reaches a power of two.
        count = len(self._errors)
        has_doubled = count.bit_length() > (count - len(new)).bit_length()
        if new and (count - len(new) < _ROWS_TO_WARN_OF or has_doubled):
            row, step, message = next(iter(new.values()))
            others = f" and {len(new) - 1} more" if len(new) > 1 else ""
            warn(f"Masked row {row}{others} at step {step} ({count:,} in loader.errors). {message}")


def pipeline_of(loader: Loader) -> Pipeline:
    """Returns a loader's stages, for other parts of the package."""
    return loader._pipeline


def first_epoch(loader: Loader, timeline: Timeline | None = None) -> Loop:
    """Yields the host arrays and the batch of each step in epoch 0, without moving the loader.

    Args:
        timeline: The run to follow. By default, a new one with the loader's settings.
    """
    timeline = timeline or loader._pipeline.timeline
    stop = timeline.epoch_of(0).stop
    return loader._track(Loop(loader._batches(timeline, 0, stop, Stats()), stop))


async def _nothing_left_to_do() -> None:
    pass
