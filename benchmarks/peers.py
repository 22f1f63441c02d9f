"""Each other loader, set up for a workload in its fastest documented ways.

All send compact arrays to the workload's jitted `finish`, which is faster for them than expanding
on the host. Each function returns `Epochs` by the name of the way.
"""

import functools
import importlib
import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.workloads.base import Fixed, Outputs, Workload

# Gives the next epoch each time it is called. A last array past the outputs marks the valid rows.
Epochs = Callable[[], Iterable[Outputs]]

WORKERS = (0, 1, 2)


def by_hand(data: Workload) -> dict[str, Epochs]:
    rng = np.random.default_rng(0)

    def loop(gather: Callable[[np.ndarray], tuple]) -> Epochs:
        return lambda: (data.finish(*gather(rows)) for rows in data.batches(rng))

    found = {"aligned": loop(data.gather)}
    if isinstance(data, Fixed):
        found["unaligned"] = loop(data.gather_plainly)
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

    @functools.cache
    def endless():  # since each new iterator would start new processes
        batches = rows.shuffle(0).batch(data.batch, batch_fn=data.collate).repeat()
        alone = batches.to_iter_dataset(grain.ReadOptions(0, 0))
        return iter(alone.mp_prefetch(grain.MultiprocessingOptions(max(WORKERS))))

    def from_processes():
        batches = itertools.islice(endless(), -(-len(data) // data.batch))
        return (data.finish(*map(np.asarray, batch)) for batch in batches)

    threaded = {f"{count} threads": functools.partial(epoch, count) for count in WORKERS}
    return {**threaded, f"{max(WORKERS)} processes": from_processes}


def pytorch(data: Workload) -> dict[str, Epochs]:
    from torch.utils.data import DataLoader

    found = _with_workers(data, data, batch_size=data.batch, shuffle=True, collate_fn=data.collate)
    if isinstance(data, Fixed):
        default = DataLoader(data, data.batch, shuffle=True)
        found["defaults"] = lambda: (data.finish(x.numpy(), y.numpy()) for x, y in default)
    return found


def pytorch_around_hand(data: Workload) -> dict[str, Epochs]:
    whole = _WholeBatches(data)
    return _with_workers(data, whole, batch_size=None, sampler=whole, collate_fn=tuple)


def _with_workers(data: Workload, dataset, **options) -> dict[str, Epochs]:
    from torch.utils.data import DataLoader

    def epochs(count: int) -> Epochs:
        kept = {"persistent_workers": True, "multiprocessing_context": "spawn"} if count else {}
        loader = DataLoader(dataset, num_workers=count, **options, **kept)
        return lambda: itertools.starmap(data.finish, loader)

    return {f"{count} workers": epochs(count) for count in WORKERS}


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
        name: lambda d=batches.prefetch(tf.data.AUTOTUNE): itertools.starmap(  # noqa: B008
            data.finish, d.as_numpy_iterator()
        )
        for name, batches in data.tf_data(tf).items()
    }


def jax_dataloader(data: Fixed) -> dict[str, Epochs]:
    importlib.import_module("torch")  # without which its own import fails, with another error
    import jax_dataloader as jdl

    loader = jdl.DataLoader(jdl.ArrayDataset(data.x, data.labels), "jax", data.batch, shuffle=True)
    return {"JAX backend": lambda: itertools.starmap(data.finish, loader)}


def cyreal_loader(arrays, batch_size: int):
    from cyreal.loader import DataLoader
    from cyreal.sources import ArraySource
    from cyreal.transforms import BatchTransform

    return DataLoader([ArraySource(arrays), BatchTransform(batch_size)])


def cyreal_valid(step, batch_size: int, rows: int) -> jax.Array:
    """Flags the rows with which Cyreal fills its last batch. Its own padding is far slower."""
    return step * batch_size + jnp.arange(batch_size) < rows


def cyreal(data: Fixed) -> dict[str, Epochs]:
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

    return {"jitted next": epoch}


class Peer(NamedTuple):
    """A contender's ways, the modules that they need, and the workloads that it can do."""

    ways: Callable[..., dict[str, Epochs]]
    needs: tuple[str, ...] = ()
    does: type[Workload] = Workload


BY_HAND = "By hand"
PEERS = {
    BY_HAND: Peer(by_hand),
    "PyTorch around the hand-written code": Peer(pytorch_around_hand, ("torch",)),
    "PyTorch": Peer(pytorch, ("torch",)),
    "Grain": Peer(grain, ("grain",)),
    "tf.data": Peer(tf_data, ("tensorflow",)),
    "jax-dataloader": Peer(jax_dataloader, ("jax_dataloader", "torch"), Fixed),
    "Cyreal": Peer(cyreal, ("cyreal",), Fixed),
}
