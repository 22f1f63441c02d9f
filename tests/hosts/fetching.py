"""Counts the bytes that a cluster of real processes fetches in a first epoch.

Run as a script, it is one of those processes, with a cache folder of its own.
"""

import contextlib
import io
import json
import sys
import tarfile
import tempfile

import jax
import numpy as np
from jax.experimental import multihost_utils

import jaxbatch as jb
from tests.hosts import cluster
from tests.servers import WebServer

WIDTH, BATCH = 512, 256


def write_table(folder, shards, groups, group_rows):
    """Writes Parquet shards of `groups` row groups, with lists of about 1 kB. Returns the rows."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    folder.mkdir()
    rng, rows = np.random.default_rng(0), groups * group_rows
    for shard in range(shards):
        edges = np.append(0, rng.integers(1, WIDTH, rows).cumsum())
        lists = pa.ListArray.from_arrays(edges, rng.random(edges[-1], np.float32))
        table = pa.table({"x": lists, "label": shard * rows + np.arange(1, rows + 1)})
        pq.write_table(table, folder / f"{shard:03}.parquet", group_rows, use_dictionary=False)
    return shards * rows


def write_tars(folder, shards, samples):
    """Writes shards of `samples` arrays of 20 kB, each with a label. Returns the rows."""
    folder.mkdir()
    rng = np.random.default_rng(0)
    for shard in range(shards):
        with tarfile.open(folder / f"{shard:03}.tar", "w") as archive:
            for row in range(shard * samples + 1, (shard + 1) * samples + 1):
                np.save(array := io.BytesIO(), rng.random(5000, np.float32))
                for extension, data in {"npy": array.getvalue(), "cls": b"%d" % row}.items():
                    member = tarfile.TarInfo(f"{row}.{extension}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))
    return shards * samples


def fetched(jobs, hosts):
    """Returns the bytes that all hosts fetch for each job, over those of its files.

    Args:
        jobs: Each has a folder, its count of rows, and the lanes.
    """
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(WebServer(folder)) for folder, _, _ in jobs]
        work = [
            ([f"{server.url}/{file.name}" for file in sorted(folder.iterdir())], rows, lanes)
            for server, (folder, rows, lanes) in zip(servers, jobs, strict=True)
        ]
        cluster.run("tests/hosts/fetching.py", json.dumps(work), processes=hosts)
    return [own.sent / sum(f.stat().st_size for f in own.folder.iterdir()) for own in servers]


def epoch(urls, rows, lanes, cache_dir):
    """Reads an epoch, and checks that the hosts together got each row once."""
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "data")
    if urls[0].endswith(".tar"):
        source = jb.Tars(urls, counts=rows // len(urls), cache_dir=cache_dir)
    else:
        source = jb.Table(urls, width=WIDTH, cache_dir=cache_dir)
    sharding = jax.NamedSharding(mesh, jax.P("data"))
    with jb.Loader(source, BATCH, order=jb.BlockShuffle(lanes=lanes), sharding=sharding) as loader:
        labels = np.concatenate([batch["label"].addressable_data(0) for batch in loader])
    labels = multihost_utils.process_allgather(labels)
    assert np.array_equal(np.sort(labels[labels > 0]), np.arange(1, rows + 1))  # filler has 0


if __name__ == "__main__":
    cluster.join(*sys.argv[2:])
    for job in json.loads(sys.argv[1]):
        with tempfile.TemporaryDirectory() as cache_dir:
            epoch(*job, cache_dir)
