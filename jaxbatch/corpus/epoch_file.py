"""Writes a shard, and beside it a sample of its instances for people to read."""

import contextlib
import errno
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from jaxbatch.formats.tokens.shard_writer import ShardWriter
from jaxbatch.storage.atomic import replacing

_SAMPLE_EVERY = 20


class EpochFile:
    """An open shard, and how much has gone into it."""

    def __init__(self, writer: ShardWriter, sample: IO[str] | None) -> None:
        self.writer, self._sample = writer, sample
        self.instances = 0

    @property
    def wants_sample(self) -> bool:
        """Whether the next instance belongs in the sample."""
        return self._sample is not None and self.instances % _SAMPLE_EVERY == 0

    def add(self, instance: Mapping[str, Any], sample_line: str | None = None) -> None:
        self.writer.add(
            instance["token_ids"],
            segment_a_length=instance["segment_a_length"],
            masked_lm_positions=instance["masked_lm_positions"],
            masked_lm_label_ids=instance["masked_lm_label_ids"],
        )
        self.instances += 1
        if self._sample and sample_line:
            self._sample.write(sample_line + "\n")


@contextlib.contextmanager
def open_epoch_file(path: Path, *, sample: bool) -> Iterator[EpochFile]:
    """The sample closes before the shard and is renamed after it, so a full disk stops both."""
    with naming_a_full_disk(path), contextlib.ExitStack() as stack:
        temporary = sample and stack.enter_context(replacing(path.with_suffix(".sample.json")))
        writer, file = stack.enter_context(ShardWriter(path)), None
        if temporary:
            file = stack.enter_context(
                open(temporary, "w", encoding="utf-8", errors="backslashreplace")
            )
        yield EpochFile(writer, file)


@contextlib.contextmanager
def naming_a_full_disk(path: Path) -> Iterator[None]:
    """Adds `path` to the error of a write, which names no file."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) and error.filename is None:
            error.filename = str(path)
        raise


def as_json(value: Any) -> str:
    """Spells out arrays as lists, and whatever else JSON lacks as text."""
    return json.dumps(
        value,
        ensure_ascii=False,
        skipkeys=True,  # such as tuples, which must not cost the instance its place in the shard
        default=lambda item: item.tolist() if hasattr(item, "tolist") else str(item),
    )
