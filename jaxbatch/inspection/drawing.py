"""Draws a report's lengths, class counts and a contact sheet, as far as it has them."""

import functools
import importlib.util
import os
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxbatch.inspection.checking import advised, colour_axis
from jaxbatch.inspection.dataset import Dataset, Report
from jaxbatch.inspection.wording import class_name
from jaxbatch.sources.core.checks import spread
from jaxbatch.storage.atomic import replacing
from jaxbatch.terminal import escaped

_MOST_BARS, _SAMPLES, _COLUMNS_OF_A_WAVEFORM = 40, 16, 200


def check_possible(path: str) -> None:
    """Raises unless a plot can be drawn and saved there."""
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError('--plot needs matplotlib. In the clone, run pip install ".[plot]".')
    if not path.lower().endswith(".png") or not os.path.isdir(os.path.dirname(path) or "."):
        raise ValueError(f"--plot must name a .png file in a folder that exists, not {path!r}.")


def draw(path: str, report: Report, data: Dataset) -> None:
    """Saves a PNG file with one panel below another."""
    from matplotlib.figure import Figure  # unlike pyplot, it needs no display

    panels: list[Callable[[Any], None]] = []
    if report["lengths"]:
        lengths = next(iter(data.lengths().values()))
        panels.append(functools.partial(_lengths, lengths, advised(report["buckets"])))
    if report["classes"]:
        panels.append(functools.partial(_classes, report["classes"], report["class_unit"]))
    images = [name for name, field in report["fields"].items() if _is_image(field["shape"])]
    if images:
        panels.append(functools.partial(_images, data, images[0]))
    if "audio" in report["fields"] and report["formats"]:
        panels.append(functools.partial(_waveforms, data))
    if not panels:
        raise ValueError("There are no lengths, classes or images to draw. Try --label.")
    figure = Figure(figsize=(9, 3.5 * len(panels)), layout="constrained")
    for panel, place in zip(panels, figure.subfigures(len(panels), squeeze=False), strict=True):
        panel(place[0])
    try:
        with replacing(path) as temporary, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            figure.savefig(temporary, format="png", dpi=110)
    except OSError as error:  # not the data's fault, so not its exit status
        raise ValueError(f"--plot cannot write {path!r}: {error.strerror}.") from None


def _lengths(lengths: np.ndarray, entry: Report, place: Any) -> None:
    axes, step = place.subplots(), int(np.ptp(lengths)) // 100 + 1
    axes.hist(lengths, np.arange(lengths.min(), lengths.max() + step + 1, step) - 0.5)
    lines = [axes.axvline(width, color="C1", linewidth=1) for width in entry["widths"]]
    axes.legend(lines[:1], [f"widths at buckets={entry['buckets']}"], loc="upper right")
    axes.set(title=f"Lengths: {entry['padding']:.1%} padding", xlabel="length", ylabel="rows")


def _classes(classes: list[Report], unit: str, place: Any) -> None:
    axes, counts = place.subplots(), [entry["count"] for entry in classes]
    axes.set(title=f"Classes: {len(classes):,}", ylabel=unit)
    if len(classes) > _MOST_BARS:
        axes.stairs(sorted(counts, reverse=True), fill=True)
        axes.set(xlabel="classes, largest first")
        return
    names = [class_name(entry)[:24] for entry in classes]
    axes.bar(range(len(names)), counts)
    turn = 90 if len(names) * max(map(len, names)) > 80 else 0
    axes.set_xticks(range(len(names)), names, rotation=turn, parse_math=False)


def _is_image(shape: list[Any]) -> bool:
    colours = colour_axis(shape)
    sides = [size for axis, size in enumerate(shape) if axis != colours]
    return None not in shape and len(sides) == 2 and min(sides) > 4


def _images(data: Dataset, name: str, place: Any) -> None:
    fields, cells = _contact_sheet(data, name, place)
    images = np.real(fields[name]).astype(np.float64)
    if (colours := colour_axis(images.shape[1:])) is not None:
        images = np.moveaxis(images, colours + 1, -1)[..., :3]
    images = (images - images.min()) / (np.ptp(images) or 1)
    for image, axes in zip(images, cells, strict=False):
        axes.imshow(image, cmap="gray", vmin=0, vmax=1)


def _waveforms(data: Dataset, place: Any) -> None:
    fields, cells = _contact_sheet(data, "audio", place)
    for samples, axes in zip(fields["audio"], cells, strict=False):
        if len(samples):
            starts = spread(len(samples), _COLUMNS_OF_A_WAVEFORM)
            lows, highs = (end.reduceat(samples, starts) for end in (np.minimum, np.maximum))
            axes.fill_between(starts, lows, highs, color="C0", linewidth=0.5)


def _contact_sheet(data: Dataset, name: str, place: Any) -> tuple[dict[str, Any], list[Any]]:
    """Returns evenly spaced rows of the good files, and titled axes for each."""
    good = data.good_rows()
    fields = data.source.read(rows := good[spread(len(good), _SAMPLES)])
    cells, classes = list(place.subplots(2, _SAMPLES // 2).flat), data.source.description.classes
    place.suptitle(f"Samples of {name!r}", parse_math=False)
    for axes in cells:
        axes.set_axis_off()
    for at, row in enumerate(rows):
        title = f"row {row}"
        if data.label is not None:
            label = int(fields[data.label][at].item())
            named = classes and 0 <= label < len(classes)
            title += f"\n{escaped(str(classes[label]))[:14]}" if named else f"\nclass {label}"
        cells[at].set_title(title, fontsize=8, parse_math=False)
    return fields, cells
