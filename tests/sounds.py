"""Synthetic recordings, written by libsndfile."""

import io

import numpy as np
import soundfile


def sweep(frames, channels=1, seed=0):
    """A rising tone in some noise, different in each channel."""
    rng, times = np.random.default_rng(seed), np.arange(frames)[:, None]
    speeds = rng.uniform(0.02, 0.08, channels)[None]
    tone = 0.4 * np.sin(speeds * times * (1 + times / 2e5))
    return (tone + 0.02 * rng.standard_normal((frames, channels))).astype(np.float32)


def encoded(samples, rate=16_000, format="WAV", subtype=None, **options):
    buffer = io.BytesIO()
    soundfile.write(buffer, samples, rate, subtype, format=format, **options)
    return buffer.getvalue()


def decoded(data):
    return soundfile.read(io.BytesIO(data), always_2d=True)[0].mean(axis=1)
