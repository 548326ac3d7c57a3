"""Sounds in which each moment can be told from any other."""

import io

import numpy as np
import soundfile


def sweep(seconds, rate=16_000, channels=1):
    """A rising tone, which is the same function of time at every rate."""
    time = np.arange(round(seconds * rate)) / rate
    tone = (0.5 * np.sin(2 * np.pi * (100 + 150 * time) * time)).astype(np.float32)
    return tone if channels == 1 else np.stack([tone, tone / 2], axis=1)


def sound_file(seconds, rate=16_000, channels=1, format="FLAC"):
    soundfile.write(file := io.BytesIO(), sweep(seconds, rate, channels), rate, format=format)
    return file.getvalue()
