"""Runs the benchmarks on whichever backend JAX finds, and writes tables and JSON."""

import argparse
import dataclasses
import json
from pathlib import Path

from benchmarks import bytes_workload, encoders, graphs, report, scale
from benchmarks.timing import Race, Settings

SUITES = {
    "encoders": encoders.run,
    "bytes": bytes_workload.run,
    "scale": scale.run,
    "graphs": graphs.run,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--json", type=Path, default="benchmark-results.json")
    parser.add_argument("--smoke", action="store_true", help="tiny data: checks, but no figures")
    args = parser.parse_args()
    if not args.json.parent.is_dir():
        parser.error(f"the folder of {args.json} does not exist")
    settings = Settings(rounds=1, turn_seconds=0, scale=0.01) if args.smoke else Settings()

    machine, results = report.machine(), []
    print(", ".join(f"{name} {value}" for name, value in machine.items()), end="\n\n", flush=True)
    for suite in args.only:
        for result in SUITES[suite](settings):
            results.append(result)
            if isinstance(result, Race):
                print(report.race_table(result), end="\n\n", flush=True)
    print(report.target_table(results))
    record = {"machine": machine, "settings": dataclasses.asdict(settings)}
    record["results"] = [report.as_json(result) for result in results]
    args.json.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
