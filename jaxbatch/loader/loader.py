"""The loader, which joins a schedule, a reader and the device."""

import contextlib
import copy
import functools
import inspect
import time
import warnings
import weakref
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, Self

import jax

from jaxbatch import arguments
from jaxbatch.device.batch import Batch
from jaxbatch.device.resident import Resident
from jaxbatch.loader.checkpoints import Checkpointable
from jaxbatch.loader.pipeline import Pipeline
from jaxbatch.loader.preloading import make_resident
from jaxbatch.loader.state import make_state, step_of
from jaxbatch.loader.stats import Stats
from jaxbatch.permutation import MAX_SEED, MAX_SIZE
from jaxbatch.plan.orders import Balanced
from jaxbatch.plan.schedule import MAX_STEP
from jaxbatch.read.prefetch import prefetched
from jaxbatch.read.reader import HostBatch, RowError
from jaxbatch.sources.coercion import SourceLike

Batches = Generator[Any, None, None]


class Loader(Checkpointable):
    """Batches of a few known shapes, each a pure function of the data, the seed and the step.

    Args:
        source: A source, or a dict of arrays.
        batch_size: The rows in every batch. An epoch's last batch is filled up with rows whose
            `batch.valid` is false.
        seed: Decides the order and `batch.rngs`.
        order: `"shuffle"`, `"sequential"` or a `Balanced`.
        drop_last: Whether to leave out a last batch that would need filler.
        buckets: For a variable-length source, the most widths to pad to, or the widths.
        multiple_of: What every width must be a multiple of.
        max_width: What no width may exceed.
        pack: A width. Whole sequences then share rows of that width, in place of buckets.
        max_segments: The most sequences in a packed row. It fixes the shape of `batch.index`, which
            otherwise depends on the data.
        too_long: For a sequence longer than the widest width, whether to `"raise"`, `"truncate"`
            it, or `"crop"` it at a place that changes each epoch.
        transform: A pure function of a `Batch`. The loader jits it and yields its result.
        sharding: How the batch axis lies on devices. Each process reads only its own rows, and
            all must make the loader together.
        prefetch: How many reads a background thread works ahead. A read holds one batch, or
            several up to 16 MiB. With 0 there is no thread and nothing is read early.
        on_error: Whether to `"raise"` on a row that cannot be read, or to `"mask"` it: the row
            becomes invalid, with a warning and an entry in `errors`.

    >>> loader = Loader({"x": np.arange(10)}, batch_size=4)
    >>> [int(batch.valid.sum()) for batch in loader]
    [4, 4, 2]
    """

    def __init__(
        self,
        source: SourceLike,
        batch_size: int,
        *,
        seed: int = 0,
        order: str | Balanced = "shuffle",
        drop_last: bool = False,
        buckets: int | Sequence[int] = 8,
        multiple_of: int = 1,
        max_width: int | None = None,
        pack: int | None = None,
        max_segments: int | None = None,
        too_long: str = "raise",
        transform: Callable[[Batch], Any] | None = None,
        sharding: jax.sharding.Sharding | None = None,
        prefetch: int = 2,
        on_error: str = "raise",
    ) -> None:
        batch_size = arguments.integer("batch_size", batch_size, 1, MAX_SIZE)
        seed = arguments.integer("seed", seed, 0, MAX_SEED)
        self._prefetch = arguments.integer("prefetch", prefetch, 0, 1024)
        mask = arguments.choice("on_error", on_error, ("raise", "mask")) == "mask"
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be a function of a Batch, but it is {transform!r}.")
        sizes: dict[str, Any] = {"buckets": buckets, "pack": pack, "too_long": too_long}
        sizes |= {"multiple_of": multiple_of, "max_width": max_width, "max_segments": max_segments}
        self._pipeline = Pipeline(
            source, batch_size, seed, order, bool(drop_last), transform, sharding, mask, **sizes
        )
        self._step, self._restored = 0, False
        self._stats = Stats()
        self._errors: dict[int, RowError] = {}
        self._iterators: weakref.WeakSet[Batches] = weakref.WeakSet()

    def __len__(self) -> int:
        """Returns the number of steps in an epoch."""
        return self._pipeline.schedule.steps_per_epoch

    def __getitem__(self, step: int) -> Any:
        """Returns the batch at any step from 0 up, and leaves the loader's state as it is."""
        step = arguments.integer("step", step, 0, MAX_STEP - 1)
        (host,) = next(self._pipeline.reader.reads(step, step + 1, ahead=False)).batches
        return self._deliver(host)

    def __iter__(self) -> Batches:
        """Yields the next whole epoch or, right after `load_state_dict`, the rest of that one."""
        return self._track(self._stream(None))

    def stream(self, start: int | None = None, stop: int | None = None) -> Batches:
        """Yields `self[start]`, `self[start + 1]`, ..., up to but not including `stop`.

        `start` defaults to `self.step`. Without `stop`, it goes on from epoch to epoch.
        """
        start = self._step if start is None else arguments.integer("start", start, 0, MAX_STEP)
        stop = MAX_STEP if stop is None else arguments.integer("stop", stop, 0, MAX_STEP)
        return self._track(self._stream((start, stop)))

    @property
    def source(self) -> Any:
        """The source, with a dict wrapped in `Arrays`."""
        return self._pipeline.source.original

    @property
    def batch_size(self) -> int:
        """The rows in every batch."""
        return self._pipeline.batch_size

    @property
    def widths(self) -> tuple[int, ...]:
        """The widths that batches are padded to, rising. A fixed-size source has none."""
        return self._pipeline.sizing.widths

    @functools.cached_property
    def specs(self) -> tuple[Any, ...]:
        """What the loader yields at each width, with a `jax.ShapeDtypeStruct` for each array.

        `step.lower(params, spec).compile()` for each of them leaves nothing to compile later.
        """
        reader, delivery = self._pipeline.reader, self._pipeline.delivery
        return tuple(delivery.spec(reader.filler(width)) for width in self.widths or (0,))

    @property
    def step(self) -> int:
        """The step after the last batch that a loop or a stream handed out."""
        return self._step

    @property
    def epoch(self) -> int:
        """The epoch, counted from 0, that the next loop over the loader will be in."""
        return self._next_epoch()[0] // len(self)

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
        return make_state(self._step, self._pipeline.fingerprint)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from a saved state, or raises if it came from other data or settings."""
        with self._pipeline.together() as facts:
            facts["step"] = step_of(state, self._pipeline.fingerprint)
        self._restore(state)

    def resident(self) -> Resident:
        """Reads all the data onto the device, where `resident[step]` is `self[step]`."""
        return make_resident(self._pipeline, self._report)

    def close(self) -> None:
        """Ends the iterators that are held but not in use. One that is dropped ends by itself."""
        for iterator in list(self._iterators):
            if inspect.getgeneratorstate(iterator) != inspect.GEN_RUNNING:
                iterator.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        settings = self._pipeline.schedule.settings()
        shown = ", ".join(f"{n}={value!r}" for n, value in settings.items() if n != "lengths")
        return f"Loader({type(self.source).__name__}, {shown})"

    def _restore(self, state: Mapping[str, Any]) -> None:
        self._step, self._restored = step_of(state, self._pipeline.fingerprint), True

    def _track(self, iterator: Batches) -> Batches:
        self._iterators.add(iterator)
        return iterator

    def _next_epoch(self) -> tuple[int, int]:
        start = self._step if self._restored else -(-self._step // len(self)) * len(self)
        return start, (start // len(self) + 1) * len(self)

    def _stream(self, steps: tuple[int, int] | None, *, advance: bool = True) -> Batches:
        start, stop = steps or self._next_epoch()
        reads = self._pipeline.reader.reads(start, stop, ahead=self._prefetch > 0)
        if self._prefetch:
            reads = prefetched(reads, self._prefetch)
        stats, clock = self._stats if advance else Stats(), time.perf_counter
        with contextlib.closing(reads):
            asked = clock()
            for read in reads:
                stats.waiting += clock() - asked
                stats.reading += read.seconds
                for host in read.batches:
                    began = clock()
                    batch = self._deliver(host)
                    stats.transferring += clock() - began
                    stats.batches += 1
                    stats.cells += len(host.tags) * (host.width or 1)
                    stats.used += host.used
                    if advance:
                        self._step, self._restored = host.step + 1, False
                    yield batch
                asked = clock()

    def _deliver(self, host: HostBatch) -> Any:
        """Runs in the caller's thread, where JAX's context managers and warning filters apply."""
        if host.errors:
            self._report(host.errors)
        return self._pipeline.delivery(host)

    def _report(self, errors: tuple[RowError, ...]) -> None:
        new = {error.row: error for error in errors if error.row not in self._errors}
        self._errors |= new
        if new:
            row, step, message = next(iter(new.values()))
            others = f" and {len(new) - 1} more" if len(new) > 1 else ""
            warnings.warn(
                f"Masked row {row}{others} at step {step} (see loader.errors). {message}",
                stacklevel=4,
            )
