"""Writes one epoch's shards from its tasks' results, and counts the bad records."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Iterator
from concurrent.futures import Executor
from pathlib import Path

from jaxbatch.corpus.epoch_file import EpochFile, as_json, open_epoch_file
from jaxbatch.corpus.folder import SPLITS, OutputFolder, ShardSummary
from jaxbatch.corpus.instances import Instance, spelled_out
from jaxbatch.corpus.records import Corpus
from jaxbatch.corpus.tasks import RankShare
from jaxbatch.corpus.tokenizer import unpack
from jaxbatch.corpus.workers import in_order
from jaxbatch.errors import DataError
from jaxbatch.progress import Progress
from jaxbatch.terminal import escaped

_SAMPLED_INSTANCES = 20_000  # as JSON, a twentieth of all would be as large as the shard


@dataclasses.dataclass
class Run:
    """One rank's work."""

    corpus: Corpus
    share: RankShare
    folder: OutputFolder
    executor: Executor | None
    workers: int
    max_bad_share: float
    progress: bool
    _reported: set[str] = dataclasses.field(default_factory=set)  # splits that have had a pass

    def epoch(self, epoch: int) -> list[ShardSummary]:
        """Returns the epoch's shards, after writing those that are not finished."""
        splits = SPLITS if epoch == 0 else ("train",)
        paths = {split: self.folder.path(split, epoch, self.share.rank) for split in splits}
        shards = {s: shard for s in splits if (shard := self.folder.finished(paths[s]))}
        bad = {split: shards[split].bad_records if split in shards else 0 for split in splits}
        self._check(bad)
        with contextlib.ExitStack() as stack:
            # Train is opened last to be finished first, since it is the likelier to fill the disk.
            files = {
                split: stack.enter_context(self._open(paths[split]))
                for split in reversed(splits)
                if split not in shards
            }
            if files:
                self._fill(epoch, files, bad)
            for split, file in files.items():
                shards[split] = ShardSummary(
                    paths[split], file.instances, file.tokens, bad[split], False
                )
                file.writer.attrs.update(self.folder.stamp(shards[split]))
        return [shards[split] for split in splits]

    @contextlib.contextmanager
    def _open(self, path: Path) -> Iterator[EpochFile]:
        with open_epoch_file(path, sample=self.share.rank == 0) as file:
            yield file
        self.folder.drop_old_config()

    def _fill(self, epoch: int, files: dict[str, EpochFile], bad: dict[str, int]) -> None:
        work, tasks = functools.partial(self.share.run, epoch), self.share.tasks(self.corpus, files)
        total, hidden = self.share.count(files), None if self.progress else True
        with (
            contextlib.closing(in_order(work, tasks, self.executor, 2 * self.workers)) as results,
            Progress(desc=f"Epoch {epoch}", total=total, unit=" records", disable=hidden) as bar,
        ):
            for outcomes in results:
                for split, instances, problem in outcomes:
                    for instance in instances:
                        files[split].add(instance, self._sample_line(files[split], instance))
                    if problem:
                        if split not in self._reported:
                            bar.write(escaped(problem), file=sys.stderr)
                        bad[split] += 1
                        self._check(bad, f" The last was {problem}")
                bar.update(len(outcomes))
        self.corpus.check_unchanged()
        self._reported.update(files)

    def _sample_line(self, file: EpochFile, instance: Instance) -> str | None:
        if not file.wants_sample or file.instances >= _SAMPLED_INSTANCES:
            return None
        return as_json(spelled_out(instance, unpack(self.share.tokenizer)))

    def _check(self, bad: dict[str, int], detail: str = "") -> None:
        count, records = sum(bad.values()), len(self.share.numbers)
        if count and count / records > self.max_bad_share:
            raise DataError(
                f"Stopped at {count:,} bad of {records:,} records, which is over the limit of "
                f"{self.max_bad_share * 100:g}%. Fix them, or raise max_bad_share to skip them."
                + detail
            )
