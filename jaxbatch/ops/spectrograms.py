"""Log-mel spectrograms of padded recordings."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Float32, Float64, Int, Integer

from jaxbatch import arguments
from jaxbatch.ops.inputs import as_integers
from jaxbatch.ops.padding import length_mask
from jaxbatch.ops.time_sharding import whole_along

# Slaney's mel scale is linear up to 1 kHz, and then rises 27 mels for each factor of 6.4.
_KNEE_HZ, _KNEE_MELS, _MELS_PER_LOG = 1000.0, 15.0, 27 / math.log(6.4)


def log_mel(
    audio: Float[ArrayLike, "*batch time"],
    lengths: Integer[ArrayLike, "*batch"] | None = None,
    *,
    rate: int,
    mels: int = 80,
    window: int | None = None,
    hop: int | None = None,
    low: float = 0.0,
    high: float | None = None,
    floor: float = 1e-10,
) -> tuple[Float32[Array, "*batch frames mels"], Int[Array, "*batch"]]:
    """Returns the natural logarithm of the power in each mel band, and each row's count of frames.

    The power is that of librosa's `melspectrogram`: Hann windows, centred on every `hop`-th sample
    with zeros past the ends, and Slaney's bands. A row's frames do not depend on its padding, and
    those past its count are silent: `log(floor)`.

    Args:
        audio: Samples, from -1 to 1.
        lengths: Each row's samples. By default, no row has padding.
        rate: Samples a second.
        mels: How many bands.
        window: The samples in a frame, by default those of 25 ms.
        hop: The samples from one frame to the next, by default those of 10 ms.
        low, high: The range of the bands in Hz, by default up to half of `rate`.
        floor: Less power than this is raised to it, so that silence has a logarithm.

    >>> features, frames = log_mel(jnp.zeros((2, 16_000)), jnp.array([16_000, 800]), rate=16_000)
    >>> features.shape, frames.tolist()
    ((2, 101, 80), [101, 6])
    """
    samples, rate = jnp.asarray(audio), arguments.integer("rate", rate, 1)
    if not samples.ndim or not jnp.issubdtype(samples.dtype, jnp.floating):
        raise TypeError(
            f"audio must be floats with time as the last axis, but it is {samples.dtype} of shape "
            f"{samples.shape}. Divide whole numbers by their full scale, such as 32,768."
        )
    if lengths is None:
        lengths = np.full(samples.shape[:-1], samples.shape[-1])
    if (counts := as_integers("lengths", lengths)).shape != samples.shape[:-1]:
        raise ValueError(
            f"lengths has shape {counts.shape}, but audio of shape {samples.shape} needs "
            f"{samples.shape[:-1]}: one for each row. Packed rows have no spectrogram."
        )
    window = arguments.integer("window", rate // 40 if window is None else window, 2)
    hop = arguments.integer("hop", rate // 100 if hop is None else hop, 1)
    if not 0 <= low < (high := rate / 2 if high is None else high) <= rate / 2:
        raise ValueError(f"low and high must rise from 0 to {rate / 2:g}, not {low} and {high}.")
    if not floor >= np.finfo(np.float32).tiny:
        raise ValueError(f"floor must be a float32 above 0, but it is {floor}.")
    bands = _bands(rate, window, arguments.integer("mels", mels, 1), float(low), float(high))
    return _log_mel(samples, counts, bands, np.float32(floor), window, hop)


@functools.partial(jax.jit, static_argnums=(4, 5))
def _log_mel(
    audio: Array, lengths: Array, bands: Array, floor: Array, window: int, hop: int
) -> tuple[Array, Array]:
    def frames_in(samples: Array | int) -> Array | int:
        return (samples - window % 2) // hop + 1

    audio, lengths = whole_along(audio, -1), jnp.clip(lengths, 0, audio.shape[-1])
    audio = jnp.where(length_mask(lengths, audio.shape[-1]), audio.astype(jnp.float32), 0)
    frames = _frames(audio, int(frames_in(audio.shape[-1])), window, hop)
    hann = np.hanning(window + 1)[:-1].astype(np.float32)
    spectrum = jnp.fft.rfft(frames * hann.reshape((1,) * audio.ndim + (window,)))
    # By default, an accelerator would multiply in fewer bits.
    power = jnp.matmul(spectrum.real**2 + spectrum.imag**2, bands, precision="highest")
    counts = jnp.where(lengths > 0, frames_in(lengths), 0)
    real = length_mask(counts, power.shape[-2])[..., None]
    return jnp.log(jnp.maximum(jnp.where(real, power, 0), floor)), counts


def _frames(
    audio: Float32[Array, "*batch time"], count: int, window: int, hop: int
) -> Float32[Array, "*batch count window"]:
    """Cuts overlapping frames from shifted slices, which is faster than a gather."""
    spanned, batch = -(-window // hop), audio.shape[:-1]
    size = (count + spanned - 1) * hop
    ends = [(0, 0)] * len(batch) + [(window // 2, max(size - audio.shape[-1], 0))]
    hops = jnp.pad(audio, ends)[..., :size].reshape(*batch, count + spanned - 1, hop)
    shifted = [hops[..., shift : shift + count, :] for shift in range(spanned)]
    return jnp.concatenate(shifted, axis=-1)[..., :window]


@functools.lru_cache(maxsize=16)
def _bands(
    rate: int, window: int, mels: int, low: float, high: float
) -> Float32[np.ndarray, "bins mels"]:
    """Returns triangles of area 1, each from the peak before it to the peak after it."""
    peaks = _hertz(np.linspace(_mels(low), _mels(high), mels + 2))
    bins = np.fft.rfftfreq(window, 1 / rate)
    corners = np.lib.stride_tricks.sliding_window_view(peaks, 3)
    bands = np.stack([np.interp(bins, at, [0, 2 / (at[2] - at[0]), 0]) for at in corners], axis=1)
    if empty := int((~bands.any(axis=0)).sum()):
        raise ValueError(
            f"With window={window}, {empty} of the {mels} mel bands hold no frequency. Use fewer "
            "mels or a longer window."
        )
    return bands.astype(np.float32)


def _mels(hertz: float) -> float:
    if hertz < _KNEE_HZ:
        return hertz / _KNEE_HZ * _KNEE_MELS
    return _KNEE_MELS + _MELS_PER_LOG * math.log(hertz / _KNEE_HZ)


def _hertz(mels: Float64[np.ndarray, " n"]) -> Float64[np.ndarray, " n"]:
    above = np.exp((mels - _KNEE_MELS) / _MELS_PER_LOG)
    return _KNEE_HZ * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, above)
