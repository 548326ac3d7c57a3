"""AudioDecoder: decodes, resamples and cuts sounds."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from objds.checks import whole_number
from objds.datatypes.audio import opened_sound, resampled, soundfile
from objds.errors import ConfigError, DataError, import_extra
from objds.loading.stages.context import Use, uniform
from objds.loading.stages.decode import each_value
from objds.loading.stages.decoders import ColumnDecoder, FunctionDecoder, StoredColumn, require_type
from objds.schema import DataAttribute

_HIGHEST_RATE = 2**20
_LONGEST_SECONDS = 3600
_SEEKS_EXACTLY = ("WAV", "WAVEX", "RF64", "FLAC")
_FILTER_SAMPLES = 256


class AudioDecoder:
    """Decodes the sounds of an attribute to `float32`, all at one rate.

    Args:
        rate: samples a second.
        mono: give the mean of the channels, as `(samples,)`. Otherwise `(channels, samples)`.
        seconds: cut a random stretch of this length, and fill a shorter sound up with zeros. A mono batch is then
            one array.

    Example:
        >>> dataset = objds.torch.Dataset(config, decode={"audio": AudioDecoder(16_000, seconds=4)})
    """

    def __init__(self, rate: int = 16_000, mono: bool = True, seconds: float | None = None) -> None:
        self.rate = whole_number("rate", rate, 1, _HIGHEST_RATE)
        if mono not in (True, False):
            raise ConfigError(f"mono is True or False, not {mono!r:.80}.")
        if seconds is not None and not (
            isinstance(seconds, Real) and 1 / rate <= seconds <= _LONGEST_SECONDS
        ):
            raise ConfigError(f"seconds is above 0 and at most {_LONGEST_SECONDS:,}, not {seconds!r:.80}.")
        self.mono, self.seconds = bool(mono), None if seconds is None else float(seconds)
        soundfile()
        import_extra("soxr", "audio", "AudioDecoder")

    @property
    def samples(self) -> int | None:
        """The number of samples in a crop of `seconds`, or None without one."""
        return None if self.seconds is None else round(self.seconds * self.rate)

    def __call__(self, data: bytes, rng: np.random.Generator | None = None) -> np.ndarray:
        """One sound file. `rng` chooses the stretch."""
        try:
            return self.decode_at(data, np.random.default_rng(rng).random() if self.seconds else 0)
        except ValueError as error:
            raise DataError(f"This is no valid sound: {error}") from error

    def __repr__(self) -> str:
        return f"AudioDecoder(rate={self.rate}, mono={self.mono}, seconds={self.seconds})"

    def column_decoders(
        self, attribute: DataAttribute, schema: Mapping[str, DataAttribute], decode: Mapping[str, Any]
    ) -> list[ColumnDecoder]:
        require_type(attribute, ("audio", "bytes"))
        is_own_code = type(self).__call__ is not AudioDecoder.__call__
        return [FunctionDecoder(attribute, self) if is_own_code else _Sounds(attribute, self)]

    def decode_at(self, data: bytes | memoryview, place: float) -> np.ndarray:
        """Decode a sound. `place`, from 0 up to 1, chooses where the crop begins."""
        with opened_sound(data) as sound:
            rate, start, stop, skipped = sound.samplerate, 0, -1, 0
            if self.samples is not None:
                length = math.ceil(self.samples * rate / self.rate)
                first = int(place * (max(0, sound.frames - length) + 1))
                margin = _FILTER_SAMPLES * (
                    rate != self.rate
                )  # So that the stretch's ends are resampled well.
                start, stop = max(0, first - margin), first + length + margin
                skipped = round((first - start) * self.rate / rate)
            if start and sound.format in _SEEKS_EXACTLY:
                sound.seek(start)
                start, stop = 0, stop - start
            samples = sound.read(stop, "float32", always_2d=True)[start:]
        if self.mono:
            samples = samples[:, 0] if samples.shape[1] == 1 else sum(samples.T) / samples.shape[1]
        samples = resampled(samples, rate, self.rate)
        if self.samples is not None:
            stretch, samples = (
                samples[skipped : skipped + self.samples],
                np.zeros((self.samples, *samples.shape[1:]), np.float32),
            )
            samples[: len(stretch)] = stretch
        return np.ascontiguousarray(samples.T)


class _Sounds(ColumnDecoder):
    is_heavy = True

    def __init__(self, attribute: DataAttribute, decoder: AudioDecoder) -> None:
        super().__init__(attribute)
        self._decoder = decoder
        self._samples = decoder.samples if decoder.mono else None
        """The samples of each row, if a batch is one array."""

    @property
    def output(self) -> DataAttribute:
        return (
            DataAttribute(self.attribute.name, "float32", self._samples) if self._samples else self.attribute
        )

    @property
    def varying_axes(self) -> tuple[int, ...]:
        return (0,) if self._decoder.mono else (0, 1)

    @property
    def is_random(self) -> bool:
        return self._decoder.seconds is not None

    def decode(self, stored: StoredColumn) -> Any:
        column, rows, context, *_ = stored
        places = uniform(context.keys_for(Use.DECODE), 1)[:, 0] if self.is_random else np.zeros(len(rows))
        sounds = each_value(
            lambda data, at: self._decoder.decode_at(data, places[at]), column, self.attribute, rows
        )
        return np.array(sounds, np.float32).reshape(-1, self._samples) if self._samples else sounds
