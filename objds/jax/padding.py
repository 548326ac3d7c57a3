"""Pads a batch under `max_tokens` to a shape that its width alone decides, since JAX compiles for each shape."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from objds.errors import ConfigError, DataError
from objds.labels import MASK, TOKENS
from objds.loading.batchers.lengths import names_attributes
from objds.schema import DataAttribute


def has_varying_length(attribute: DataAttribute) -> bool:
    return attribute.shape[:1] == (None,)


class Padding:
    def __init__(self, attributes: Sequence[DataAttribute], options: Mapping[str, Any]) -> None:
        self._sequences = [one.name for one in attributes if has_varying_length(one)]
        self._max_tokens, self._multiple = options["max_tokens"], options.get("multiple_of", 1)
        self._max_rows, length = options.get("max_rows") or self._max_tokens, options.get("length")
        self._has_one_length = isinstance(length, str)
        self._lengths = cast(Any, [length] if self._has_one_length else length)
        if not (names_attributes(self._lengths) and set(self._lengths) <= set(self._sequences)):
            raise ConfigError(
                f"In a JAX stream, length names some of the batch's sequences, {self._sequences}, and not "
                f"{length!r:.80}."
            )

    def padded(self, batch: Mapping[str, Any], real: np.ndarray) -> tuple[dict[str, np.ndarray], Any]:
        """The batch, filled with zeros, and a mask that is true for each real token; by name for several lengths."""
        lengths = np.array([list(map(len, batch[name])) for name in self._lengths])
        width = -(-max(1, int(lengths.max())) // self._multiple) * self._multiple
        rows, padded = int(min(self._max_tokens // (width * len(lengths)), self._max_rows)), {}
        for name, column in batch.items():
            if name not in self._sequences:
                padded[name] = np.zeros((rows, *column.shape[1:]), column.dtype)
                padded[name][: len(column)] = column
                continue
            padded[name] = np.zeros((rows, width, *column[0].shape[1:]), column[0].dtype)
            for line, values in zip(padded[name], column, strict=False):
                if len(values) > width:
                    raise DataError(
                        f"A row has {len(values):,} of {name!r}, in a batch whose {self._lengths[0]!r} is padded to "
                        f"{width:,}. Name the longest attribute as the length."
                    )
                line[: len(values)] = values
        widened = np.pad(lengths * real, ((0, 0), (0, rows - len(real))))
        masks = dict(zip(self._lengths, np.arange(width) < widened[..., None], strict=True))
        if TOKENS in masks and MASK in self._sequences:  # The rows were stored padded.
            masks[TOKENS] &= padded[MASK] != 0
        return padded, masks[self._lengths[0]] if self._has_one_length else masks
