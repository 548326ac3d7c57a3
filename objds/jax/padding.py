"""Pads a batch under `max_tokens` to a shape that its width alone decides, since JAX compiles for each shape."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from objds.errors import ConfigError, DataError
from objds.labels import MASK, TOKENS
from objds.schema import DataAttribute


def is_sequence(attribute: DataAttribute) -> bool:
    return attribute.shape[:1] == (None,)


class Padding:
    def __init__(self, attributes: Sequence[DataAttribute], options: Mapping[str, Any]) -> None:
        self._sequences = [one.name for one in attributes if is_sequence(one)]
        self._max_tokens, self._multiple = options["max_tokens"], options.get("multiple_of", 1)
        self._length: Any = options.get("length")
        if not isinstance(self._length, str) or self._length not in self._sequences:
            raise ConfigError(
                f"In a JAX stream, length names one of the batch's sequences, {self._sequences}, and not "
                f"{self._length!r:.80}."
            )

    def padded(self, batch: Mapping[str, Any], real: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The batch, filled with zeros, and a mask that is true for each real token."""
        lengths = np.array(list(map(len, batch[self._length])))
        width = -(-max(1, int(lengths.max())) // self._multiple) * self._multiple
        rows, padded = self._max_tokens // width, {}
        for name, column in batch.items():
            if name not in self._sequences:
                padded[name] = np.zeros((rows, *column.shape[1:]), column.dtype)
                padded[name][: len(column)] = column
                continue
            padded[name] = np.zeros((rows, width, *column[0].shape[1:]), column[0].dtype)
            for line, values in zip(padded[name], column, strict=False):
                if len(values) > width:
                    raise DataError(
                        f"A row has {len(values):,} of {name!r}, in a batch whose {self._length!r} is padded to "
                        f"{width:,}. Name the longest attribute as the length."
                    )
                line[: len(values)] = values
        mask = np.arange(width) < np.pad(lengths * real, (0, rows - len(lengths)))[:, None]
        if self._length == TOKENS and MASK in self._sequences:  # The rows were stored padded.
            mask &= padded[MASK] != 0
        return padded, mask
