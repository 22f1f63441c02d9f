"""Pins an `hf://` path to the commit that is current when it is listed.

A commit never changes, so nothing has to be checked after a read. The Hub limits how often it may
be asked, and a check after each read would soon pass that limit.
"""

import functools
import re
import time
from typing import Any

_REMEMBERED_SECONDS = 10  # a list of shards asks once
_systems: dict[str, Any] = {}


def shared(system: Any) -> Any:
    """Returns the process's one file system with these options.

    The Hub's client makes one for each thread, and each would list the repository again.
    """
    return _systems.setdefault(repr((system.endpoint, system.storage_options)), system)


def pinned(system: Any, location: str) -> str:
    """Returns the same place in a repository's current commit."""
    place = system.resolve_path(location)
    if not hasattr(place, "revision") or is_pinned(location):  # a bucket has no commits
        return location
    when = time.monotonic() // _REMEMBERED_SECONDS
    repository = place.repo_type, place.repo_id, place.revision
    commit = _commit(system.endpoint, system.token, *repository, when)
    kind = "" if place.repo_type == "model" else f"{place.repo_type}s/"
    return f"{kind}{place.repo_id}@{commit}/{place.path_in_repo}".rstrip("/")


def is_pinned(location: str) -> bool:
    """Says whether a place on the Hub lies in a commit."""
    return re.match(r"(?:[^/]+/){0,2}[^/]+@[0-9a-f]{40}(?:/|$)", location) is not None


@functools.lru_cache(16)
def _commit(endpoint: str, token: Any, kind: str, name: str, revision: str, when: float) -> str:
    from huggingface_hub import HfApi

    return str(HfApi(endpoint, token).repo_info(name, repo_type=kind, revision=revision).sha)
