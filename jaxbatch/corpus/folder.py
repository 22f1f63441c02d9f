"""The output folder: its names, its `config.json`, and which of its shards are finished."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from jaxbatch import arguments
from jaxbatch.corpus.job import Job
from jaxbatch.storage.atomic import replacing

VERSION = 3
SPLITS = ("train", "dev")
_TEMPORARY = re.compile(r"\.\w+\.shard(\d+)\..+\.tmp")


class ShardSummary(NamedTuple):
    """A finished shard or token file."""

    path: Path
    instances: int
    tokens: int
    bad_records: int
    reused: bool


class OutputFolder:
    """The folder that `prepare` writes to, for one set of settings.

    Args:
        version: The `format_version` of its `config.json`.
        settings: All that decides the shards' contents. A shard made with the same is finished.
    """

    def __init__(self, root: Path, job: Job, version: int, settings: dict[str, Any]) -> None:
        self.root, self._job, self._config = root, job, root / "config.json"
        self._version, text = version, json.dumps([version, settings], sort_keys=True)
        self._fingerprint = hashlib.sha256(text.encode()).hexdigest()[:32]

    def shards(self) -> list[Path]:
        """Returns the shards and token files that are there, of any run."""
        paths = (path for split in SPLITS for path in sorted((self.root / split).glob("*")))
        return [path for path in paths if path.match("*.h5") or path.match("part_*.npy")]

    def claim(self) -> None:
        """Makes the folders, and raises if files there would be lost or mixed with the new ones."""
        read_config(self.root)
        stale = [
            str(path)
            for path in self.shards()
            if not self._job.expects(path.parent.name, path.name) and not self.finished(path)
        ]
        if stale:
            raise ValueError(
                "Shards made with other settings would be left among the new ones: "
                f"{arguments.listed(stale, 3)}. Remove them, or choose another folder."
            )
        for split in SPLITS:
            (self.root / split).mkdir(parents=True, exist_ok=True)

    def remove_leftovers(self, rank: int, world_size: int) -> None:
        """Removes a killed run's temporary files, but none that another rank may be writing."""
        for path in [path for split in SPLITS for path in (self.root / split).glob(".*.tmp")]:
            # The remainder gives an owner to the files of a run that had more ranks.
            if (name := _TEMPORARY.fullmatch(path.name)) and int(name[1]) % world_size == rank:
                path.unlink(missing_ok=True)
        if world_size == 1:  # every rank writes this file
            for path in self.root.glob(".config.json.*.tmp"):
                path.unlink(missing_ok=True)

    def note(self, shard: ShardSummary) -> str:
        """Returns the text to store with a shard, by which `finished` recognises it."""
        counts = {name: getattr(shard, name) for name in ("instances", "tokens", "bad_records")}
        return json.dumps({"fingerprint": self._fingerprint, **counts})

    def finished(self, path: Path) -> ShardSummary | None:
        """Returns a file's summary if it is complete and was made with these settings."""
        try:
            note = json.loads(self._job.read_note(path))
            if note.pop("fingerprint") == self._fingerprint:
                return ShardSummary(path, **note, reused=True)
        except (OSError, KeyError, RuntimeError, TypeError, ValueError):
            pass
        return None

    def write_config(self, config: dict[str, Any]) -> dict[str, Any]:
        """Writes `config.json` with the version and fingerprint added, and returns its contents."""
        config = {"format_version": self._version, "fingerprint": self._fingerprint, **config}
        with replacing(self._config) as temporary:
            Path(temporary).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        return config

    def drop_old_config(self) -> None:
        """Removes another run's `config.json`, so that a mixed folder does not look finished."""
        if read_config(self.root).get("fingerprint") != self._fingerprint:
            self._config.unlink(missing_ok=True)


def read_config(root: Path) -> dict[str, Any]:
    """Returns an earlier run's `config.json`, or nothing."""
    try:
        config = json.loads((path := root / "config.json").read_bytes())
        return {"fingerprint": config["fingerprint"], **config}
    except FileNotFoundError:
        return {}
    except (KeyError, TypeError, ValueError):
        raise ValueError(
            f"{str(path)!r} was written by another program. Choose another folder."
        ) from None
