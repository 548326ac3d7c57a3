"""The type audio: a sound file, with its number of samples, channels and rate beside it."""

import io
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from objds.datatypes.arrays import to_array
from objds.datatypes.binary import MediaFile
from objds.datatypes.casts import Refused
from objds.datatypes.previews import Preview, Sound
from objds.errors import import_extra

_MOST_CHANNELS, _HIGHEST_RATE = 256, 2**20
_MOST_VALUES = 2**31
_PLAYED_SECONDS, _PLAYED_RATE = 10, 22_050
_MP3_HEADER = re.compile(rb"(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(?P<size>.{4})", re.DOTALL)
_MP3_TAG_BYTES = 128
_MP3_SLACK_SAMPLES, _MP3_SLACK_BYTES = 2304, 4096
"""Two frames of an encoder's padding."""


def soundfile() -> Any:
    return import_extra("soundfile", "audio", "The type audio")


def resampled(samples: np.ndarray, rate: int, wanted: int) -> np.ndarray:
    if rate == wanted or not len(samples):
        return samples
    result: np.ndarray = import_extra("soxr", "audio", "Resampling").resample(samples, rate, wanted)
    return result


@contextmanager
def opened_sound(file: bytes | memoryview) -> Iterator[Any]:
    library = soundfile()
    try:
        with library.SoundFile(io.BytesIO(file)) as sound:
            if sound.frames * sound.channels > _MOST_VALUES:  # Or its header leaves the length open.
                raise ValueError(f"it has over {_MOST_VALUES:,} samples, or doesn't say how many")
            yield sound
    except library.LibsndfileError as error:
        raise ValueError(error.error_string) from None


class Audio(MediaFile):
    names = ("audio",)
    feature = "audio"
    shape_width = 3
    length_unit = "seconds"
    varying_axes = (0,)
    hugging_face = "Audio"

    def shapes_of(self, stored: Sequence[Any]) -> list[tuple[int, ...]]:
        return [_facts(file, "it") for file in stored]

    def lengths(self, sizes: np.ndarray, shapes: Any) -> np.ndarray:
        seconds: np.ndarray = shapes[:, 0] / np.maximum(shapes[:, 2], 1)
        return seconds

    def require_valid(self, file: bytes, what: str) -> None:
        _facts(file, what, to_end=True)

    def file_from(self, value: Any) -> bytes:
        if isinstance(value, Mapping) and {"array", "sampling_rate"} <= value.keys():
            given, rate = value["array"], value["sampling_rate"]
        else:
            raise Refused(
                "expected a path, a file's bytes, or {'array': samples, 'sampling_rate': rate}, got "
                + type(value).__name__
            )
        samples = to_array(given)
        if not isinstance(rate, int | np.integer) or not 0 < rate <= _HIGHEST_RATE:
            raise Refused(f"sampling_rate is a whole number of up to {_HIGHEST_RATE:,}, not {rate!r:.40}")
        is_shaped = samples.ndim == 1 or (samples.ndim == 2 and 0 < samples.shape[1] <= _MOST_CHANNELS)
        if not is_shaped or not (samples.dtype.kind == "f" or samples.dtype == np.int16):
            raise Refused(
                f"samples are floats or int16 of shape (samples,) or (samples, channels), not {samples.dtype} of "
                f"shape {samples.shape}"
            )
        is_float, file = samples.dtype.kind == "f", io.BytesIO()
        samples = samples.astype(np.float32) if is_float else samples
        soundfile().write(file, samples, int(rate), "FLOAT" if is_float else "PCM_16", format="WAV")
        return file.getvalue()

    def filler(self) -> bytes:
        return self.file_from({"array": np.zeros(0, np.int16), "sampling_rate": 16_000})

    def suits(self, inferred: Any) -> bool:
        return super().suits(inferred) or inferred.takes_lists

    def decode(self, stored: memoryview) -> Any:
        with opened_sound(stored) as sound:
            return sound.read(dtype="float32")

    def preview(self, raw: Any) -> Preview:
        with opened_sound(raw) as sound:
            samples = sound.read(_PLAYED_SECONDS * sound.samplerate, "float32", always_2d=True).mean(axis=1)
            rate, note = sound.samplerate, _described(sound.frames, sound.channels, sound.samplerate)
        played = np.nan_to_num(resampled(samples, rate, _PLAYED_RATE)).clip(-1, 1)
        soundfile().write(mp3 := io.BytesIO(), played, _PLAYED_RATE, format="MP3")
        return Sound(samples, mp3.getvalue(), note)

    def brief(self, raw: Any) -> str:
        try:
            return f"<audio of {_described(*_facts(raw, 'it'))}>"
        except Refused:
            return super().brief(raw)


def _facts(file: bytes, what: str, to_end: bool = False) -> tuple[int, int, int]:
    try:
        with opened_sound(file) as sound:
            if to_end and sound.format == "FLAC" and sound.frames:
                sound.seek(sound.frames - 1)  # Fails if the file was cut short.
            if to_end and sound.format == "MP3" and not _ends_as_stated(sound, file):
                raise Refused(
                    f"{what} is an MP3 file whose header gives a wrong length, or none. "
                    "`ffmpeg -i OLD.mp3 -c copy NEW.mp3` mends that without loss"
                )
            return sound.frames, sound.channels, sound.samplerate
    except ValueError as error:
        raise Refused(
            f"{what} is damaged, or no WAV, FLAC, MP3 or Ogg file ({str(error).rstrip('.')})"
        ) from None


def _ends_as_stated(mp3: Any, file: bytes) -> bool:
    """libsndfile trusts the header, or guesses from the first frame's bit rate, and reads no further than that."""
    header = _MP3_HEADER.search(file)
    if header and abs(header.start() + int.from_bytes(header["size"]) - len(file)) <= _MP3_TAG_BYTES:
        return True
    is_reached = len(mp3.read(dtype="int16")) >= 0.99 * mp3.frames - _MP3_SLACK_SAMPLES
    rest = mp3.name.read(_MP3_SLACK_BYTES + 1)
    goes_on = len(rest) > _MP3_SLACK_BYTES and rest.startswith(b"\xff")  # With a frame, and not with tags.
    return is_reached and not goes_on


def _described(samples: int, channels: int, rate: int) -> str:
    kind = {1: "mono", 2: "stereo"}.get(channels, f"{channels} channels")
    return f"{samples / rate:.1f} s, {rate / 1000:g} kHz, {kind}"
