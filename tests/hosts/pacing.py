"""Runs in each of two processes with two devices, and notes what happens in which order."""

import contextlib
import threading
import time
from unittest import mock

import jax
import numpy as np

import jaxbatch as jb
from jaxbatch.device import collectives
from jaxbatch.device.placement import Placement
from jaxbatch.loader.loader import pipeline_of
from jaxbatch.read.reader import Read


def make():
    """Returns a loader of 4 steps, each of whose rows both processes hold."""
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("model", "data"))
    sharding = jax.NamedSharding(mesh, jax.P("data"))
    return jb.Loader({"x": np.arange(8)}, 2, sharding=sharding, on_error="mask")


def noting(owner, name, note):
    """Patches a function so that it calls `note` first."""
    real = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *args: (note(), real(*args))[1])


def with_one_late(call, late, folder):
    """Holds a process back until the other has warned of it, or has begun a collective.

    Returns:
        The other's warning, and whether the late one had come when each collective began.
    """
    folder.mkdir(exist_ok=True)
    go, come, warned, was_there = folder / "go", folder / "come", [""], []
    is_late = jax.process_index() == late
    with contextlib.ExitStack() as patches:
        if is_late:
            while not go.exists():
                time.sleep(0.01)
            come.touch()
        else:
            for patch in (
                mock.patch.object(collectives, "_WARN_AFTER", 0.05),
                mock.patch.object(collectives, "warn", lambda t: (warned.append(t), go.touch())),
                noting(
                    collectives, "_gather", lambda: (was_there.append(come.exists()), go.touch())
                ),
            ):
                patches.enter_context(patch)
        call()  # On CPUs, JAX 0.12.1 hangs if processes trace a collective from different lines.
    return None if is_late else (warned[-1], was_there)


def order_of_events(platform):
    """Loops over a loader whose reads are all ready, and that takes its devices for `platform`."""
    with mock.patch.object(jax.Device, "platform", platform):
        loader, events = make(), []
    pipeline = pipeline_of(loader)
    hosts = [host for read in pipeline.reads(pipeline.timeline, 0, 4) for host in read.batches]

    def note(event):
        is_main = threading.current_thread() is threading.main_thread()
        events.append(event if is_main else f"{event} in another thread")

    with (
        mock.patch.object(pipeline, "reads", return_value=(read for read in [Read(hosts, 0)])),
        noting(Placement, "put", lambda: note("copy")),
        noting(Placement, "reconcile", lambda: note("collective")),
    ):
        for batch in loader:
            jax.block_until_ready(batch)  # they are CPUs after all
            note("batch")
    return events


def observe(folder):
    out, reconciled = {}, []
    with noting(Placement, "reconcile", lambda: reconciled.append(True)):
        out["late/Loader"] = with_one_late(make, 1, folder / "Loader")
    out["reconciled at the start"], loader = bool(reconciled), make()
    calls = {
        "load_state_dict": (lambda: loader.load_state_dict(loader.state_dict()), 1),
        "resident": (loader.resident, 0),
    }
    out |= {f"late/{name}": with_one_late(*own, folder / name) for name, own in calls.items()}
    return out | {f"order/{platform}": order_of_events(platform) for platform in ("cpu", "gpu")}
