"""Times contenders in turns, after checking that they give the same result."""

import contextlib
import dataclasses
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

Contender = Callable[[], Any]


@dataclasses.dataclass(frozen=True)
class Settings:
    """How long to measure, and on how much data."""

    rounds: int = 7
    turn_seconds: float = 0.2
    scale: float = 1.0


@dataclasses.dataclass
class Timing:
    """One contender's seconds a batch in each round, and its costs outside the steady state."""

    compile_seconds: float
    seconds: list[float] = dataclasses.field(default_factory=list)
    later_compilations: int = 0

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


@dataclasses.dataclass
class Race:
    """Contenders at one job. The table gives their times as multiples of `subject`'s."""

    title: str
    subject: str
    timings: dict[str, Timing]

    def ratio(self, name: str) -> float:
        return self.timings[name].median / self.timings[self.subject].median


@dataclasses.dataclass
class Target:
    """A measured figure, and the bounds that it should lie within, if it has any."""

    name: str
    value: float
    unit: str
    least: float | None = None
    most: float | None = None

    def __post_init__(self) -> None:
        self.value = float(self.value)  # JSON takes no NumPy scalar

    @property
    def met(self) -> bool:
        above = self.least is None or self.value >= self.least
        return above and (self.most is None or self.value <= self.most)


@dataclasses.dataclass
class Missing:
    """A contender that could not run."""

    name: str
    reason: str


@dataclasses.dataclass
class Comparison:
    """jaxbatch's seconds and a peer's at each stage of a job, and what of their results agreed."""

    name: str
    peer: str
    checked: str
    seconds: dict[str, tuple[float, ...]]


Result = Race | Target | Missing | Comparison


@contextlib.contextmanager
def compilations() -> Iterator[dict[str, float]]:
    """Counts XLA's compilations, and adds up the seconds of tracing, lowering and compiling."""
    totals = {"count": 0.0, "seconds": 0.0}

    def listen(event: str, duration: float, **details: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            totals["seconds"] += duration
            totals["count"] += event.endswith("backend_compile_duration")

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield totals
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def race(
    title: str,
    subject: str,
    contenders: dict[str, Contender],
    settings: Settings,
    *,
    outputs: dict[str, Contender] | None = None,
    batches: int = 1,
    tolerance: float = 0.0,
    same_job: bool = True,
) -> Race:
    """Compiles and checks each contender, then times them all in each of several rounds.

    Args:
        contenders: Each call does `batches` batches of work, and the timer waits for its result.
        outputs: Calls whose results must agree with the subject's, by default the contenders.
        tolerance: How far results may differ, as a share of the largest value.
        same_job: False if the contenders work on different data, so that results differ.
    """
    outputs, timings = outputs or contenders, {}
    expected = np.array(outputs[subject]())
    for name, call in contenders.items():
        jax.clear_caches()  # so that no contender's compile time is another's
        with compilations() as first:
            output = np.asarray(outputs[name]())
            if same_job and not _close(output, expected, tolerance):
                raise RuntimeError(f"{title}: {name!r} and {subject!r} give different results.")
            del output
            jax.block_until_ready(call())
        timings[name] = Timing(first["seconds"])
    for call in contenders.values():
        time_turn(call, settings.turn_seconds)  # compiles again, and lets the allocator settle
    names = list(contenders)
    for turn in range(settings.rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            with compilations() as later:
                seconds = time_turn(contenders[name], settings.turn_seconds)
            timings[name].seconds.append(seconds / batches)
            timings[name].later_compilations += int(later["count"])
    return Race(title, subject, timings)


def _close(output: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
    if not tolerance or output.shape != expected.shape:
        return np.array_equal(output, expected)
    return bool(np.abs(output - expected).max() <= tolerance * np.abs(expected).max())


def time_turn(call: Contender, seconds: float) -> float:
    """Returns the mean time of as many calls as fill `seconds`."""
    calls, began = 0, time.perf_counter()
    while not calls or time.perf_counter() - began < seconds:
        jax.block_until_ready(call())
        calls += 1
    return (time.perf_counter() - began) / calls
