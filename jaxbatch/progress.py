"""The progress bar of long jobs."""

from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


class Progress(tqdm):  # type: ignore[misc]
    """A `tqdm` that by default shows only on a terminal, after 2 seconds, and leaves no trace."""

    monitor_interval = 0  # or tqdm starts a thread that never ends

    def __init__(self, iterable: Iterable[Any] | None = None, **options: Any) -> None:
        super().__init__(iterable, **{"delay": 2, "leave": False, "disable": None} | options)
