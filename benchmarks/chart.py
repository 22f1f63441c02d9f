"""Draws the examples a second of each loader, at its fastest, on each workload."""

import re
import textwrap
from collections.abc import Container
from pathlib import Path

from benchmarks.timing import Race, Result


def draw(results: list[Result], path: Path, only: Container[str] | None = None) -> None:
    """Draws a panel for each workload that was raced, or for those named in `only`."""
    pattern = re.compile(r"The (\w+) workload, .* batch (\d+)")
    races = [(r, m) for r in results if isinstance(r, Race) and (m := pattern.fullmatch(r.title))]
    races = [(race, match) for race, match in races if only is None or match[1] in only]
    if not races:
        return
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3 * -(-len(races) // 2)), layout="constrained")
    for place, (race, match) in enumerate(races, 1):
        timings = sorted(race.timings.items(), key=lambda item: item[1].median, reverse=True)
        fastest = {name.partition(": ")[0]: timing for name, timing in timings}
        del fastest["jaxbatch, cache off"]
        names = sorted(fastest, key=lambda name: fastest[name].median, reverse=True)
        axes = figure.add_subplot(-(-len(races) // 2), min(len(races), 2), place)
        for name in names:
            seconds = (max(fastest[name].seconds), fastest[name].median, min(fastest[name].seconds))
            low, rate, high = (int(match[2]) / value / 1000 for value in seconds)
            colour = "#2a6fbb" if name == "jaxbatch" else "#b4b9c0"
            label = textwrap.fill(name, 20)
            axes.barh(label, rate, xerr=[[rate - low], [high - rate]], color=colour, ecolor="#444")
            text = f"{rate:,.0f}" if rate >= 10 else f"{rate:.1f}"
            axes.annotate(f"  {text}", (high, label), va="center", fontsize=9)
        axes.set_title(f"{match[1]}: thousands of examples a second", loc="left", fontsize=11)
        axes.margins(x=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)
