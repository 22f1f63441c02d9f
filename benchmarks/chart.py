"""Draws the headline benchmark: jaxbatch's speed over the best peer's, on each workload."""

import re
from pathlib import Path

from benchmarks.timing import Result, Target

_COLOURS = {"first epoch": "#9fc0e6", "later epochs": "#2a6fbb"}


def draw(results: list[Result], path: Path) -> None:
    """Draws the workloads that ran with default settings against another library, if any did."""
    pattern = re.compile(rf"(?!kept )(.+), ({'|'.join(_COLOURS)}): against ([^:]+):.*")
    ratios: dict[str, dict[str, float]] = {}
    for result in results:
        if isinstance(result, Target) and (match := pattern.fullmatch(result.name)):
            ratios.setdefault(f"{match[1]}\n({match[3]})", {})[match[2]] = result.value
    if not ratios:
        return
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 3.8), layout="constrained")
    axes = figure.add_subplot()
    for shift, (epochs, colour) in zip((-0.2, 0.2), _COLOURS.items(), strict=True):
        places = [place + shift for place in range(len(ratios))]
        bars = axes.bar(places, [own[epochs] for own in ratios.values()], 0.4, color=colour)
        bars.set_label(epochs)
        axes.bar_label(bars, fmt="%.1f", fontsize=9)
    axes.axhline(1, color="#444", linewidth=0.8, zorder=0)
    axes.set_xticks(range(len(ratios)), list(ratios), fontsize=9)
    axes.set_title("Speed over the fastest peer's, with data of ten times the cache", loc="left")
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)
