"""The methods by which Orbax saves a loader beside a model. They need no import of Orbax."""

import abc
import json
from collections.abc import Awaitable, Mapping
from typing import Any

import jax

from jaxbatch.errors import DataError


class Checkpointable(abc.ABC):
    """Follows the `StatefulCheckpointable` protocol of Orbax's v1 API."""

    @abc.abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abc.abstractmethod
    def restore_alone(self, state: Mapping[str, Any]) -> None:
        """Loads a state with no collective, which could cross those of Orbax."""

    async def save(self, directory: Any) -> Awaitable[None]:
        """For Orbax to call. The state is taken at once, and written in the background."""
        text = json.dumps(self.state_dict())

        async def write() -> None:
            folder = await directory.await_creation()
            # All have the same state, but with primary_host=None each may have a disk of its own.
            process = jax.process_index()
            try:
                (folder / (f"state.{process}.json" if process else "state.json")).write_text(text)
            except FileNotFoundError:  # On a shared disk, process 0 may have committed the folder.
                if not process:
                    raise

        return write()

    async def load(self, directory: Any) -> Awaitable[None]:
        """For Orbax to call."""
        try:
            if not (file := directory / "state.json").exists():
                file = next(iter(directory.glob("state.*.json")), file)
            state = json.loads(file.read_text())
        except (OSError, ValueError) as error:
            raise DataError(f"{directory} holds no loader's state: {error}.") from error
        self.restore_alone(state)
        return _done()


async def _done() -> None:
    pass
