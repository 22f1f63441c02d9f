"""Runs the benchmarks on whichever backend JAX finds, and writes tables, JSON and a chart."""

import argparse
import dataclasses
import importlib
import json
from pathlib import Path

from benchmarks import chart, report
from benchmarks.timing import Comparison, Race, Settings

FIGURE = Path(__file__).parents[1] / "docs" / "headline.png"
HEADLINE = {
    f"headline-{name.lower().replace(' ', '-')}": f"headline:{name}"
    for name in (
        *("photos", "kept photos", "speech", "table", "tfrecord", "arrayrecord", "TFDS photos"),
        *("weather", "flat", "tokens", "sequences", "bytes"),
    )
}

# Each suite's module, whose `run` takes the settings and what follows a colon.
SUITES = {
    **HEADLINE,
    **{name: f"loaders:{name}" for name in ("bytes", "sequences", "images", "tokens")},
    **{name: name for name in ("photos", "speech", "table", "flat", "text", "storage", "remote")},
    "augmentation": "augmentation",
    "block_shuffle": "block_shuffle",
    "stacking": "stacking",
    "weather": "weather",
    "workers": "workers",
    "growth": "growth",
    "waiting": "waiting",
    "soak": "soak",
    "encoders": "encoders",
    "scale": "scale",
    "mixing": "mixing",
    "buckets": "buckets",
    "hosts": "hosts",
    "statistics": "statistics",
    "writing": "writing",
    "graphs": "graphs",
    "sweep": "sweep.runner",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=["headline", *SUITES], default=list(SUITES))
    parser.add_argument("--json", type=Path, default="benchmark-results.json")
    parser.add_argument("--smoke", action="store_true", help="tiny data: checks, but no figures")
    args = parser.parse_args()
    if not args.json.parent.is_dir():
        parser.error(f"the folder of {args.json} does not exist")
    suites = [own for name in args.only for own in (HEADLINE if name == "headline" else [name])]
    settings = Settings(rounds=1, turn_seconds=0, scale=0.01) if args.smoke else Settings()

    machine, results = report.machine(), []
    print(", ".join(f"{name} {value}" for name, value in machine.items()), end="\n\n", flush=True)
    for suite in suites:
        module, *arguments = SUITES[suite].split(":")
        for result in importlib.import_module(f"benchmarks.{module}").run(settings, *arguments):
            results.append(result)
            if isinstance(result, Race):
                print(report.race_table(result), end="\n\n", flush=True)
    if comparisons := [result for result in results if isinstance(result, Comparison)]:
        print(report.comparison_table(comparisons), end="\n\n")
    print(report.target_table(results))
    record = {"machine": machine, "settings": dataclasses.asdict(settings)}
    record["results"] = [report.as_json(result) for result in results]
    args.json.write_text(json.dumps(record, indent=1) + "\n")
    try:
        chart.draw(results, args.json.with_suffix(".png"))
        if set(HEADLINE) <= set(suites) and not args.smoke:
            chart.draw(results, FIGURE)
    except ImportError as error:
        print(f'\nNo chart: {error}. Install it with pip install ".[bench]".')


if __name__ == "__main__":
    main()
