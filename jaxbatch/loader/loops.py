"""The iterators that a loader hands out."""

import contextlib
from collections.abc import Generator, Iterator
from typing import Any


class Loop(Iterator[Any]):
    """Batches that end only when all have come. A loop that is cut short raises instead.

    Args:
        count: How many batches there are, if that is known.
    """

    def __init__(self, batches: Generator[Any, None, None], count: int | None = None) -> None:
        self._batches, self._count = batches, count
        self._cut_short: str | None = None

    def __next__(self) -> Any:
        if self._cut_short:
            self._end()
            raise self._error()
        try:
            return next(self._batches)
        except StopIteration:
            raise
        except BaseException as error:
            if self._cut_short:  # by another thread, while this one was waiting
                raise self._error() from error
            if not self._batches.gi_running:  # type: ignore[attr-defined]
                self._cut_short = f"it raised {type(error).__name__}"
            raise

    def __len__(self) -> int:
        """Returns the number of batches in a bounded stream, for a progress bar."""
        if self._count is None:
            raise TypeError("Only a stream with a stop has a length. An epoch's is len(loader).")
        return self._count

    def __bool__(self) -> bool:
        return True

    def close(self, reason: str = "it was closed") -> None:
        """Ends the loop's threads. If it is waiting in another thread, that happens next there."""
        if self._batches.gi_frame is not None:  # type: ignore[attr-defined]
            self._cut_short = reason
            self._end()

    def _end(self) -> None:
        with contextlib.suppress(ValueError):  # it is running in another thread
            self._batches.close()

    def _error(self) -> RuntimeError:
        return RuntimeError(
            f"This loop has no more batches, since {self._cut_short} before its end. To go on "
            "from loader.step, start another with loader.stream()."
        )
