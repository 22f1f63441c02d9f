"""Resamples a recording in blocks, so that any part has exactly the values that the whole has.

A resampler's rounding depends on where its input begins. Each block therefore always comes from
the same stretch of input, with a margin on either side that is wider than the filter.
"""

import math

import numpy as np

from jaxbatch.formats.audio import AudioHeader, Compact, as_floats, libraries

_BLOCK_SAMPLES = 2**15
_MARGIN_SAMPLES = 256  # at the lower of the two rates


class Resampler:
    """A recording at `rate`, as `count` blocks of `size` samples. The last ends at `length`."""

    def __init__(self, header: AudioHeader, rate: int) -> None:
        self._header, self._rate = header, rate
        # Blocks and margins are whole periods, after which the two rates' samples line up again.
        common = math.gcd(header.rate, rate)
        self._period_in, self._period_out = header.rate // common, rate // common
        shorter = min(self._period_in, self._period_out)
        self._margin = 0 if header.rate == rate else -(-_MARGIN_SAMPLES // shorter)
        self._periods = -(-_BLOCK_SAMPLES // self._period_out)
        self.size = self._periods * self._period_out
        self.length = resampled_length(header, rate)
        self.count = -(-self.length // self.size)

    def frames_for(self, first: int, last: int) -> tuple[int, int]:
        """Returns where the input of these blocks, both included, starts and stops."""
        start = max(first * self._periods - self._margin, 0) * self._period_in
        stop = ((last + 1) * self._periods + self._margin) * self._period_in
        return start, min(stop, self._header.frames)

    def block(self, number: int, decoded: Compact, offset: int) -> Compact:
        """Makes a block from input that begins at frame `offset`."""
        start, stop = self.frames_for(number, number)
        samples = decoded[start - offset : stop - offset]
        if self._header.rate == self._rate:
            return samples
        samples = as_floats([samples])
        if stop == self._header.frames:  # soxr rounds the length, where it must be rounded up
            samples = np.append(samples, np.zeros(-(-self._header.rate // self._rate), np.float32))
        resampled = libraries()[2].resample(samples, self._header.rate, self._rate, "HQ")
        skipped = number * self.size - start // self._period_in * self._period_out
        count = min(self.size, self.length - number * self.size)
        return resampled[skipped : skipped + count]


def resampled_length(header: AudioHeader, rate: int) -> int:
    """Returns a recording's samples at another rate, rounded up."""
    return -(-header.frames * rate // header.rate)
