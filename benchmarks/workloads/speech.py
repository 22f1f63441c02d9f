"""FLAC clips of synthetic speech, and PyTorch's data set of them. Its workers import no JAX."""

from pathlib import Path

import numpy as np
import soundfile

RATE, CLIPS, SPEAKERS = 16_000, 1024, 8
BUDGET = 60 * RATE


def write(folder: Path, scale: float) -> None:
    """Cuts clips of 1 to 15 s from a minute of voiced syllables in faint noise."""
    rng, times = np.random.default_rng(0), np.arange(60 * RATE) / RATE
    phase = 2 * np.pi * np.cumsum(140 + 40 * np.sin(1.7 * times)) / RATE
    voice = sum(np.sin(k * phase) * (1.2 + np.sin(0.9 * k * times)) / k for k in range(1, 25))
    syllables = np.maximum(np.sin(2 * np.pi * 2.3 * times) + 0.4, 0)
    speech = syllables * (0.08 * voice + rng.normal(0, 0.01, times.size))
    speech = (speech + rng.normal(0, 0.002, times.size)).astype(np.float32)
    for number in range(max(int(CLIPS * scale), SPEAKERS)):
        length = rng.integers(RATE, 15 * RATE + 1)
        clip = speech[rng.integers(speech.size - length) :][:length] * rng.uniform(0.5, 1.5)
        (speaker := folder / str(number % SPEAKERS)).mkdir(exist_ok=True)
        soundfile.write(speaker / f"{number:04}.flac", clip, RATE, "PCM_16")


def index(folder: Path) -> dict[Path, int]:
    """Returns each clip's length, which any loader needs to fill a budget."""
    return {path: soundfile.info(path).frames for path in sorted(folder.glob("*/*.flac"))}


class PaddedClips:
    """Gives a whole batch for `(rows, width)`. A row of -1 is filler."""

    def __init__(self, paths: list[Path]) -> None:
        self._paths = paths

    def __getitem__(self, planned: tuple[list[int], int]) -> tuple[np.ndarray, ...]:
        rows, width = planned
        audio = np.zeros((len(rows), width), np.float32)
        lengths, labels = np.zeros((2, len(rows)), np.int32)
        for at, row in enumerate(rows):
            if row >= 0:
                lengths[at] = len(soundfile.read(self._paths[row], out=audio[at])[0])
                labels[at] = int(self._paths[row].parent.name)
        return audio, lengths, labels
