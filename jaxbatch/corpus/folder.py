"""The output folder: its names, its `config.json`, and which of its shards are finished."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import h5py

from jaxbatch import arguments
from jaxbatch.storage.atomic import replacing

CONFIG_VERSION = 1
SPLITS = ("train", "dev")
_NAME = re.compile(r"epoch_(\d+)\.shard(\d+)\.h5")
_TEMPORARY = re.compile(r"\.\w+\.shard(\d+)\..+\.tmp")
_STAMP = "prepare"  # the attribute in which a shard says how it was made


class ShardSummary(NamedTuple):
    """A finished shard."""

    path: Path
    instances: int
    tokens: int
    bad_records: int
    reused: bool


class OutputFolder:
    """The place of one run's files.

    Args:
        settings: All that decides the shards' contents. A shard made with the same is finished.
    """

    def __init__(self, root: Path, settings: dict[str, Any]) -> None:
        self._root, self._config = root, root / "config.json"
        text = json.dumps([CONFIG_VERSION, settings], sort_keys=True)
        self._fingerprint = hashlib.sha256(text.encode()).hexdigest()[:32]

    def path(self, split: str, epoch: int, rank: int) -> Path:
        return self._root / split / f"epoch_{epoch}.shard{rank}.h5"

    def claim(self, epochs: int, world_size: int) -> None:
        """Makes the folders, unless files there would be lost or be mixed up with the new ones."""
        self._config_fingerprint()
        stale = []
        for path in sorted(path for split in SPLITS for path in (self._root / split).glob("*.h5")):
            name = _NAME.fullmatch(path.name)
            most = epochs if path.parent.name == "train" else 1
            planned = name and int(name[1]) < most and int(name[2]) < world_size
            if not planned and not self.finished(path):
                stale.append(str(path))
        if stale:
            raise ValueError(
                "Shards made with other settings would be left among the new ones: "
                f"{arguments.listed(stale, 3)}. Remove them, or choose another folder."
            )
        for split in SPLITS:
            (self._root / split).mkdir(parents=True, exist_ok=True)

    def remove_leftovers(self, rank: int, world_size: int) -> None:
        """Removes a killed run's temporary files, but none that another rank may be writing."""
        for path in [path for split in SPLITS for path in (self._root / split).glob(".*.tmp")]:
            # The remainder gives an owner to the files of a run that had more ranks.
            if (name := _TEMPORARY.fullmatch(path.name)) and int(name[1]) % world_size == rank:
                path.unlink(missing_ok=True)
        if world_size == 1:  # every rank writes this file
            for path in self._root.glob(".config.json.*.tmp"):
                path.unlink(missing_ok=True)

    def stamp(self, shard: ShardSummary) -> dict[str, str]:
        """The attributes from which `finished` knows the shard again."""
        counts = {name: getattr(shard, name) for name in ("instances", "tokens", "bad_records")}
        return {_STAMP: json.dumps({"fingerprint": self._fingerprint, **counts})}

    def finished(self, path: Path) -> ShardSummary | None:
        try:
            with h5py.File(path, "r") as file:  # which fails on a truncated one
                stamp = json.loads(file.attrs[_STAMP])
            if stamp.pop("fingerprint") == self._fingerprint:
                return ShardSummary(path, **stamp, reused=True)
        except (OSError, KeyError, RuntimeError, TypeError, ValueError):
            pass
        return None

    def write_config(self, config: dict[str, Any]) -> dict[str, Any]:
        config = {"format_version": CONFIG_VERSION, "fingerprint": self._fingerprint, **config}
        with replacing(self._config) as temporary:
            Path(temporary).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        return config

    def drop_old_config(self) -> None:
        """A folder that holds shards of two runs must not pass for a finished one."""
        if self._config_fingerprint() != self._fingerprint:
            self._config.unlink(missing_ok=True)

    def _config_fingerprint(self) -> str | None:
        try:
            return json.loads(self._config.read_bytes())["fingerprint"]
        except FileNotFoundError:
            return None
        except (KeyError, TypeError, ValueError):
            raise ValueError(
                f"{str(self._config)!r} was written by another program. Choose another folder."
            ) from None
