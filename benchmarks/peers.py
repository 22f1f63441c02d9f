"""Each other loader, set up for a workload in its fastest documented ways.

All send compact arrays to the workload's jitted `finish`, which is faster for them than expanding
on the host. Each function returns `Epochs` by name, or nothing if the peer cannot do the job.
"""

import importlib
import itertools
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.workloads.base import Fixed, Outputs, Workload

# Gives the next epoch each time it is called. A last array past the outputs marks the valid rows.
Epochs = Callable[[], Iterable[Outputs]]


def by_hand(data: Workload) -> dict[str, Epochs]:
    rng = np.random.default_rng(0)

    def loop(gather: Callable[[np.ndarray], tuple]) -> Epochs:
        return lambda: (data.finish(*gather(rows)) for rows in data.batches(rng))

    found = {"By hand": loop(data.gather)}
    if isinstance(data, Fixed):
        found["By hand, unaligned"] = loop(data.gather_plainly)
    if hasattr(data, "load_and_pad"):
        found["np.load and pad"] = lambda: data.load_and_pad(rng)
    return found


def grain(data: Workload) -> dict[str, Epochs]:
    import grain

    rows, seeds = grain.MapDataset.source(data), itertools.count()

    def epoch(threads: int):
        batches = rows.shuffle(next(seeds)).batch(data.batch, batch_fn=data.collate)
        options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=4 * threads)
        return itertools.starmap(data.finish, batches.to_iter_dataset(options))

    return {"Grain, no threads": lambda: epoch(0), "Grain, 1 thread": lambda: epoch(1)}


def pytorch(data: Workload) -> dict[str, Epochs]:
    from torch.utils.data import DataLoader

    rows = {"batch_size": data.batch, "shuffle": True, "collate_fn": data.collate}
    workers = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "spawn"}
    whole = _WholeBatches(data)
    loaders = {
        "PyTorch, by rows": DataLoader(data, **rows),
        "PyTorch, by rows, 2 workers": DataLoader(data, **rows, **workers),
        "PyTorch, whole batches": DataLoader(whole, None, sampler=whole, collate_fn=tuple),
    }
    epochs = {
        name: lambda loader=loader: itertools.starmap(data.finish, loader)
        for name, loader in loaders.items()
    }
    if isinstance(data, Fixed):
        default = DataLoader(data, data.batch, shuffle=True)
        epochs["PyTorch, by rows, defaults"] = lambda: (
            data.finish(x.numpy(), y.numpy()) for x, y in default
        )
    return epochs


class _WholeBatches:
    """The hand-written loop's batches and gather, as PyTorch's sampler and data set."""

    def __init__(self, data: Workload) -> None:
        self._data, self._rng = data, np.random.default_rng(0)

    def __iter__(self):
        return iter(self._data.batches(self._rng))

    def __getitem__(self, rows):
        return self._data.gather(rows)


def tf_data(data: Workload) -> dict[str, Epochs]:
    import tensorflow as tf

    tf.config.set_visible_devices([], "GPU")
    return {
        f"tf.data, {name}": lambda d=batches.prefetch(tf.data.AUTOTUNE): itertools.starmap(  # noqa: B008
            data.finish, d.as_numpy_iterator()
        )
        for name, batches in data.tf_data(tf).items()
    }


def jax_dataloader(data: Workload) -> dict[str, Epochs]:
    if not isinstance(data, Fixed):
        return {}
    importlib.import_module("torch")  # without which its own import fails, with another error
    import jax_dataloader as jdl

    loader = jdl.DataLoader(jdl.ArrayDataset(data.x, data.labels), "jax", data.batch, shuffle=True)
    return {"jax-dataloader": lambda: itertools.starmap(data.finish, loader)}


def cyreal_loader(arrays, batch_size: int):
    from cyreal.loader import DataLoader
    from cyreal.sources import ArraySource
    from cyreal.transforms import BatchTransform

    return DataLoader([ArraySource(arrays), BatchTransform(batch_size)])


def cyreal_valid(step, batch_size: int, rows: int) -> jax.Array:
    """Flags the rows with which Cyreal fills its last batch. Its own padding is far slower."""
    return step * batch_size + jnp.arange(batch_size) < rows


def cyreal(data: Workload) -> dict[str, Epochs]:
    if not isinstance(data, Fixed):
        return {}
    arrays, seeds = jax.device_put((data.x, data.labels)), itertools.count()
    steps = cyreal_loader(arrays, data.batch).steps_per_epoch

    # The data is an argument, or it would be compiled into the step as a constant.
    @jax.jit(donate_argnums=1)
    def step(arrays, state, number):
        batch, state, _ = cyreal_loader(arrays, data.batch).next(state)
        return (*data.finish(*batch), cyreal_valid(number, data.batch, len(data))), state

    @jax.jit
    def start(arrays, seed):
        return cyreal_loader(arrays, data.batch).init_state(jax.random.key(seed))

    def epoch():
        state = start(arrays, next(seeds))
        for number in range(steps):
            batch, state = step(arrays, state, number)
            yield batch

    return {"Cyreal, jitted next": epoch}


PEERS = {
    "By hand": by_hand,
    "Grain": grain,
    "PyTorch": pytorch,
    "tf.data": tf_data,
    "jax-dataloader": jax_dataloader,
    "Cyreal": cyreal,
}
