"""Prepares a corpus on a local Dask cluster. For a real one, pass its address to `Client`."""

import argparse

from dask.distributed import Client, LocalCluster

import jaxbatch as jb


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("out")
    parser.add_argument("--tokenizer", default="google-bert/bert-base-uncased")
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()

    cluster = LocalCluster(
        n_workers=args.workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        # Even without a dashboard the scheduler serves its status, by default on a fixed port.
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
    )
    with cluster, Client(cluster) as client:
        summary = jb.prepare(
            args.corpus,
            args.out,
            tokenizer=args.tokenizer,
            executor=client.get_executor(pure=False),  # or Dask hashes every task
            workers=args.workers,
        )
    for shard in summary.shards:
        print(f"{shard.path}: {shard.instances:,} instances")


if __name__ == "__main__":
    main()
