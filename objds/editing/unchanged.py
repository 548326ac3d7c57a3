"""Lets the video frames that a function of `map` returns untouched keep their packets."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xxhash

from objds.schema import Schema
from objds.sources.reader import Reader


def decoded_videos(reader: Reader) -> list[str]:
    """The video attributes that a reader gives as plain pixels."""
    videos = (one.name for one in reader.attributes if one.datatype.needs_earlier_rows)
    return [name for name in videos if reader.decoding.given.get(name, True) is True]


class UnchangedFrames:
    def __init__(
        self, reader: Reader, indices: range, batch: Mapping[str, Any], schema: Schema | None
    ) -> None:
        """`batch` is what the reader gave for these indices, before any function has seen it.

        `schema` is that of the new dataset, once it is known.
        """
        self._given: dict[int, tuple[np.ndarray, int, Any]] = {}
        others = {one.name for one in schema or () if not one.datatype.needs_earlier_rows}
        self._names = [name for name in decoded_videos(reader) if name not in others]
        # A substitute's pixels are not those of the row's own packets.
        if self._names and reader.decoding.on_error == "raise":
            frames = reader.with_options(columns=self._names).take(indices, decode=False)
            for name in self._names:
                for pixels, frame in zip(batch[name], frames[name], strict=True):
                    self._given[id(pixels)] = pixels, _digest(pixels), frame

    def compressed(self, batch: Mapping[str, Any]) -> Mapping[str, Any]:
        lists = {name: batch[name] for name in self._names if isinstance(batch.get(name), list)}
        return {**batch, **{name: list(map(self._frame, values)) for name, values in lists.items()}}

    def _frame(self, value: Any) -> Any:
        _, digest, frame = self._given.get(id(value), (None, None, None))
        return frame if frame is not None and _digest(value) == digest else value


def _digest(pixels: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(pixels.data, seed=hash(pixels.shape) % 2**64)
