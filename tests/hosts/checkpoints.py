"""Saves and restores a loader with Orbax, in each process of a cluster."""

import contextlib
import os
import time
from pathlib import Path
from unittest import mock

import jax


def restored_steps(make, folder):
    """Returns the step that a new loader has after each way of saving one at step 7."""
    import orbax.checkpoint as ocp  # slow, and only clusters of several processes need it
    from orbax.checkpoint import args, v1

    loader, steps = make(), {}
    loader.step = 7

    def through(manager, save, restore):
        fresh = make()
        with manager:
            manager.save(7, args=save)
            manager.wait_until_finished()
            fresh.load_state_dict(manager.restore(7, args=restore(fresh))["loader"])
        return fresh.step

    def whole_loader(path):
        v1.save_checkpointables(path, {"loader": loader})
        v1.load_checkpointables(path, {"loader": (fresh := make())})
        return fresh.step

    steps["one tree"] = through(
        ocp.CheckpointManager(folder / "tree"),
        args.StandardSave({"loader": loader.state_dict()}),
        lambda fresh: args.StandardRestore({"loader": fresh.state_dict()}),
    )
    steps["v1"] = whole_loader(folder / "v1")

    own_disk = folder / f"disk{jax.process_index()}"
    (own_disk / "json").mkdir(parents=True)
    every_host = ocp.options.MultiprocessingOptions(primary_host=None)
    options = ocp.CheckpointManagerOptions(
        multiprocessing_options=every_host,
        async_options=ocp.AsyncOptions(create_directories_asynchronously=False),
        create=False,
    )
    handlers = {"loader": ocp.JsonCheckpointHandler(multiprocessing_options=every_host)}
    with one_slow_disk():
        steps["json, own disks"] = through(
            ocp.CheckpointManager(own_disk / "json", options=options, item_handlers=handlers),
            args.Composite(loader=args.JsonSave(loader.state_dict())),
            lambda fresh: args.Composite(loader=args.JsonRestore()),
        )
    # Orbax wants one path on all hosts. On Linux, this one is another folder in each process.
    if os.path.isdir(here := Path("/proc/self/cwd")):
        context = v1.Context()
        context.multiprocessing.primary_host = None
        with contextlib.chdir(own_disk), context, one_slow_disk():
            steps["v1, own disks"] = whole_loader(here / "v1")
    return steps


def one_slow_disk():
    """Makes process 1 create its folders well after process 0.

    When Orbax creates them in the background, all processes share one signal that they exist. So
    process 1 would write too early and fail, and process 0 would wait for it at the next barrier.
    """

    def late_mkdir(*args, mkdir=os.mkdir, **options):
        time.sleep(0.3 * jax.process_index())
        mkdir(*args, **options)

    return mock.patch("os.mkdir", late_mkdir)
