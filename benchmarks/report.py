"""Writes results as Markdown tables and as JSON."""

import contextlib
import dataclasses
import importlib.metadata
import os
import platform
from typing import Any

import jax

from benchmarks.timing import Comparison, Missing, Race, Result, Target


def machine() -> dict[str, Any]:
    facts = {
        "backend": jax.default_backend(),
        "device": jax.devices()[0].device_kind,
        "cores": os.cpu_count(),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
    }
    peers = ("grain", "torch", "tensorflow-cpu", "tensorflow", "jax-dataloader", "cyreal")
    for package in ("jaxbatch", "jax", "numpy", *peers):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            facts[package] = importlib.metadata.version(package)
    return facts


def race_table(race: Race) -> str:
    lines = [
        f"### {race.title}\n",
        f"| Contender | Median µs | Range µs | x {race.subject} | Compile ms | Later compiles |",
        "|---|--:|--:|--:|--:|--:|",
    ]
    for name, timing in race.timings.items():
        low, high = min(timing.seconds) * 1e6, max(timing.seconds) * 1e6
        lines.append(
            f"| {name} | {timing.median * 1e6:,.0f} | {low:,.0f} to {high:,.0f} "
            f"| {race.ratio(name):.2f} | {timing.compile_seconds * 1e3:,.0f} "
            f"| {timing.later_compilations} |"
        )
    return "\n".join(lines)


def comparison_table(rows: list[Comparison]) -> str:
    stages = [stage.capitalize() for stage in rows[0].seconds]
    lines = [
        "### Sweep: jaxbatch's seconds, and the peer's time over that\n",
        f"| Case | Peer | Checked | {' | '.join(stages)} |",
        "|---|---|---|" + "--:|" * len(stages),
    ]
    for row in rows:
        cells = (f"{ours:.3g} s, {peer / ours:.2f}x" for ours, peer in row.seconds.values())
        lines.append(f"| {row.name} | {row.peer} | {row.checked} | {' | '.join(cells)} |")
    return "\n".join(lines)


def target_table(results: list[Result]) -> str:
    lines = ["### Targets\n", "| Figure | Measured | Target | |", "|---|--:|---|---|"]
    for result in results:
        if isinstance(result, Missing):
            lines.append(f"| {result.name} | missing | | {result.reason} |")
        elif isinstance(result, Target):
            bounds = {"at least": result.least, "at most": result.most}
            bound = ", ".join(f"{k} {v}{result.unit}" for k, v in bounds.items() if v is not None)
            verdict = "" if not bound else "met" if result.met else "MISSED"
            value = f"{result.value:,.0f}" if result.value >= 100 else f"{result.value:.3g}"
            lines.append(f"| {result.name} | {value}{result.unit} | {bound} | {verdict} |")
    return "\n".join(lines)


def as_json(result: Result) -> dict[str, Any]:
    record = {"kind": type(result).__name__.lower(), **dataclasses.asdict(result)}
    if isinstance(result, Race):
        record["ratios"] = {name: result.ratio(name) for name in result.timings}
    if isinstance(result, Target):
        record["met"] = result.met
    return record
