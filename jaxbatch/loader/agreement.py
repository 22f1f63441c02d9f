"""Makes sure, once, that the processes of a sharded loader will plan the same batches."""

import json
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Shaped

from jaxbatch.errors import DataError
from jaxbatch.loader.state import differences


def agree(mesh: Mesh, facts: Mapping[str, Any]) -> None:
    """Raises in every process if any has other `facts`, or an `"error"` among them.

    All processes with a device in `mesh` must call this.
    """
    mine = np.frombuffer(json.dumps(facts).encode(), np.uint8)
    size = max(int(size) for size in _exchange(mesh, np.int32(len(mine))).values())
    texts = _exchange(mesh, np.pad(mine, (0, size - len(mine)), constant_values=ord(" ")))
    found = {process: json.loads(text.tobytes()) for process, text in texts.items()}
    if "error" in facts:
        return  # the caller raises its own
    for process, theirs in found.items():
        if "error" in theirs:
            raise DataError(f"Process {process} could not make its loader. {theirs['error']}")
    # One whose sample could be read, since an unknown sample agrees with any.
    first = min(found, key=lambda process: (found[process]["sample"] is None, process))
    for process, theirs in found.items():
        wording = f"is {{}} in process {first} and {{}} in process {process}"
        if unlike := differences(found[first], theirs, wording):
            raise DataError(
                f"Processes {first} and {process} have different data or settings: "
                f"{'; '.join(unlike)}. Give every process the whole data and the same arguments. "
                "The loader reads only each one's share."
            )


def _exchange(mesh: Mesh, mine: Shaped[Any, "*shape"]) -> dict[int, Shaped[np.ndarray, "*shape"]]:
    """Returns each process's array."""
    devices = Mesh(mesh.devices.reshape(-1), "devices")
    each, everywhere = (NamedSharding(devices, PartitionSpec(axis)) for axis in ("devices", None))
    spread = jax.make_array_from_callback((mesh.size, *mine.shape), each, lambda _: mine[None])
    with jax.set_mesh(devices):
        gathered = np.asarray(jax.jit(lambda x: x, out_shardings=everywhere)(spread))
    processes = (device.process_index for device in devices.devices)
    return dict(sorted(zip(processes, gathered, strict=True), key=lambda pair: pair[0]))
