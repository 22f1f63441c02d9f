"""Runs a job's tasks on workers, writes their results in order, and counts the bad records."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from jaxbatch.corpus.dev_split import DevSplit
from jaxbatch.corpus.folder import OutputFolder, ShardSummary
from jaxbatch.corpus.job import Job, OpenFile, Pass, make_tasks
from jaxbatch.corpus.records import Corpus
from jaxbatch.corpus.text_formats import Record
from jaxbatch.errors import DataError
from jaxbatch.formats.text.tokenizer import use_one_thread
from jaxbatch.progress import Progress
from jaxbatch.terminal import escaped
from jaxbatch.threads import result_of

Result = TypeVar("Result")
_MAX_WORKERS_ON_WINDOWS = 61  # a process there can wait for no more


class RankWriter:
    """Writes the files of one rank.

    Attributes:
        records: How many of the corpus's records are this rank's.
    """

    def __init__(
        self,
        corpus: Corpus,
        job: Job,
        dev: DevSplit,
        folder: OutputFolder,
        rank: int,
        max_bad_share: float,
        progress: bool,
    ) -> None:
        self._corpus, self._job, self._dev, self._folder = corpus, job, dev, folder
        self._rank, self._max_bad_share, self._progress = rank, max_bad_share, progress
        self._passes = job.passes(rank)
        self.records = sum(map(len, {one.numbers for one in self._passes}))
        # By records and split, since a later epoch finds the same bad ones again.
        self._bad: dict[tuple[range, str], int] = {}
        self._reported: set[tuple[range, str]] = set()
        self._unread: Iterator[tuple[int, Record]] = enumerate(corpus)
        self._next_number = 0

    @property
    def bad_records(self) -> int:
        """The number of bad records found so far."""
        return sum(self._bad.values())

    def write(self, executor: Executor | None, workers: int) -> list[ShardSummary]:
        """Returns all of the rank's files, after writing those that are not finished."""
        return [shard for one in self._passes for shard in self._write(one, executor, workers)]

    def _write(self, one: Pass, executor: Executor | None, workers: int) -> list[ShardSummary]:
        paths = {split: self._folder.root / split / name for split, name in one.names.items()}
        shards = {s: shard for s in paths if (shard := self._folder.finished(paths[s]))}
        self._bad |= {(one.numbers, s): shards[s].bad_records if s in shards else 0 for s in paths}
        self._check_bad_share()
        with contextlib.ExitStack() as stack:
            # Train is opened last to be finished first, since it is the likelier to fill the disk.
            files = {
                split: stack.enter_context(self._open(paths[split]))
                for split in reversed(paths)
                if split not in shards
            }
            if files:
                self._run_tasks(one, files, executor, workers)
            for split, file in files.items():
                bad = self._bad[one.numbers, split]
                shards[split] = ShardSummary(paths[split], file.instances, file.tokens, bad, False)
                file.set_note(self._folder.note(shards[split]))
        return [shards[split] for split in paths]

    @contextlib.contextmanager
    def _open(self, path: Path) -> Iterator[OpenFile]:
        with self._job.open(path, self._rank) as file:
            yield file
        self._folder.drop_old_config()

    def _run_tasks(
        self, one: Pass, files: dict[str, OpenFile], executor: Executor | None, workers: int
    ) -> None:
        if one.numbers.start < self._next_number:
            self._unread = enumerate(self._corpus)
        self._next_number = one.numbers.stop
        tasks = make_tasks(self._unread, one.numbers, self._dev, files)
        total = sum(split in files for split in self._dev.of(one.numbers))
        hidden = None if self._progress else True
        with (
            contextlib.closing(ordered_map(one.work, tasks, executor, 2 * workers)) as results,
            Progress(desc=one.title, total=total, unit=" records", disable=hidden) as bar,
        ):
            for outcomes in results:
                for split, instances, problem in outcomes:
                    for instance in instances:
                        files[split].add(instance)
                    if problem:
                        if (one.numbers, split) not in self._reported:
                            bar.write(escaped(problem), file=sys.stderr)
                        self._bad[one.numbers, split] += 1
                        self._check_bad_share(f" The last was {problem}")
                bar.update(len(outcomes))
        self._corpus.check_unchanged()
        self._reported.update((one.numbers, split) for split in files)

    def _check_bad_share(self, detail: str = "") -> None:
        if self.bad_records and self.bad_records / self.records > self._max_bad_share:
            raise DataError(
                f"Stopped at {self.bad_records:,} bad of {self.records:,} records, which is over "
                f"the limit of {self._max_bad_share * 100:g}%. Fix them, or raise max_bad_share "
                f"to skip them.{detail}"
            )


@contextlib.contextmanager
def pool(executor: Executor | None, workers: int) -> Iterator[Executor | None]:
    """Yields the caller's executor, which stays open, or else processes if `workers` is over 1."""
    if executor is not None or workers == 1:
        yield executor
        return
    if sys.platform == "win32":
        workers = min(workers, _MAX_WORKERS_ON_WINDOWS)
    # Spawned, since a fork would copy the threads' locks of JAX or the tokenizer.
    context = multiprocessing.get_context("spawn")
    with _Workers(workers, context, _init_worker) as processes:
        yield processes


class _Workers(ProcessPoolExecutor):
    """Starts each process with Ctrl-C blocked, since it can ignore that only after its imports."""

    def submit(self, fn: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Future[Result]:
        if sys.platform == "win32":
            return super().submit(fn, *args, **kwargs)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            return super().submit(fn, *args, **kwargs)  # which may start a process
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def ordered_map(
    function: Callable[[Any], Result], tasks: Iterable[Any], executor: Executor | None, ahead: int
) -> Generator[Result, None, None]:
    """Yields `function(task)` in order, with at most `ahead` tasks submitted at a time.

    `Executor.map` would take all the tasks at once, and so hold the whole corpus in memory.
    """
    if executor is None:
        yield from map(function, tasks)
        return
    pending: deque[Future[Result]] = deque()
    try:
        for task in tasks:
            pending.append(executor.submit(function, task))
            if len(pending) >= ahead:
                yield result_of(pending.popleft())
        while pending:
            yield result_of(pending.popleft())
    finally:
        for future in pending:
            future.cancel()


def _init_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to answer
    threading.Thread(target=_end_with_parent, daemon=True).start()
    use_one_thread()


def _end_with_parent() -> None:
    """Exits when the parent does, since a killed parent's workers would wait for ever."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
