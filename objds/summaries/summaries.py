"""What is gathered about one attribute as its rows go by."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from objds.format.arrays import Ragged
from objds.loading.stages.decode import blobs_in, ragged_values
from objds.schema import NUMBER_TYPES, DataAttribute
from objds.summaries.figures import Figures
from objds.summaries.quantiles import LEAST_CAPACITY, MOST_CAPACITY

MOST_CHANNELS = 1024
_MOST_CLASSES = 1000
_LONGEST_CLASS_BYTES = 256
_LISTED_UNREADABLE = 100


def has_channels(attribute: DataAttribute, axis: int) -> bool:
    if attribute.datatype.has_pixels:
        return not attribute.datatype.holds_classes
    shape = attribute.shape
    in_range = attribute.type in NUMBER_TYPES and -len(shape) <= axis < len(shape)
    return in_range and 0 < (shape[axis] or 0) <= MOST_CHANNELS


def _capacity(room: int) -> int:
    return min(max(room, LEAST_CAPACITY), MOST_CAPACITY)


class Summary:
    def __init__(
        self,
        attribute: DataAttribute,
        names: Sequence[str],
        channel_axis: int | None,
        histograms: bool,
        room: int,
    ) -> None:
        """`names` are the attribute's class names, if any. The quantile sketch keeps about `room` values a level."""
        self.attribute, self.names = attribute, names
        self._is_text = attribute.datatype.is_text or attribute.datatype.takes_itemsize
        is_image = attribute.datatype.has_pixels
        self.values = (
            Figures(histograms, _capacity(room)) if is_image or attribute.type in NUMBER_TYPES else None
        )
        has_lengths = (
            attribute.varies or attribute.type == "string"
        ) and not attribute.datatype.needs_earlier_rows
        self.lengths = Figures(histograms, _capacity(room)) if has_lengths else None
        self.sides = {"heights": Figures(), "widths": Figures()} if is_image else {}
        self.unreadable, self._unreadable_rows = 0, list[int]()
        self._count, self._in_colour = 0, False
        self._axis, self._channels = 0, list[Figures]()
        if channel_axis is not None and has_channels(attribute, channel_axis):
            self._axis = channel_axis
            count = 3 if is_image else attribute.shape[self._axis] or 0
            self._channels = [Figures(capacity=_capacity(room // count)) for _ in range(count)]
        is_label = attribute.type.startswith(("int", "uint", "bool")) and attribute.shape in ((), (1,))
        self._classes = (
            Counter[Any]() if names or is_label or self._is_text or attribute.datatype.holds_classes else None
        )

    @property
    def needs_values(self) -> bool:
        return self.values is not None or self._is_text

    def add(self, column: Any, rows: np.ndarray) -> None:
        attribute = self.attribute
        if attribute.type == "string":
            self._add_lengths(np.char.str_len(column).reshape(-1))
            self._count_classes(column)
        elif not attribute.varies and self.values is None:
            self._count += len(rows)
        elif not attribute.varies:
            self._add_numbers(column)
        elif not attribute.datatype.is_blob:
            self._add_lengths(column.shapes[:, attribute.shape.index(None)])
            if self.values is None:
                return
            arrays = ragged_values(column, attribute, rows)
            if self._channels:
                arrays = [np.moveaxis(one, self._axis, -1).reshape(-1, len(self._channels)) for one in arrays]
            self._add_numbers(np.concatenate(arrays, axis=0 if self._channels else None), axis=-1)
        else:
            if isinstance(column, Ragged):
                self._add_lengths(attribute.datatype.lengths(column.stops - column.starts, column.shapes))
            if attribute.datatype.has_pixels:
                self._add_images(column, rows)
            elif self._classes is not None:
                self._classes.update(ragged_values(column, attribute, rows))
                self._limit_classes()

    def classes(self) -> list[dict[str, Any]]:
        """The count of each class, ordered by value, including named classes that no row has."""
        if self._classes is None:
            return []
        counts = dict.fromkeys(range(len(self.names)), 0) | self._classes
        return [
            {
                "value": value.decode(errors="backslashreplace") if isinstance(value, bytes) else value,
                "name": self.name_of(value),
                "count": count,
            }
            for value, count in sorted(counts.items())
        ]

    def name_of(self, value: Any) -> str | None:
        return self.names[value] if self.names and 0 <= value < len(self.names) else None

    def to_dict(self) -> dict[str, Any]:
        found: dict[str, Any] = {"type": self.attribute.type, "shape": list(self.attribute.shape)}
        found |= self.values.to_dict() if self.values else {"count": self._count}
        if self._channels:
            is_grey = self.attribute.datatype.has_pixels and not self._in_colour
            found["channels"] = [one.to_dict() for one in self._channels[: 1 if is_grey else None]]
        for name, figures in {"lengths": self.lengths, **self.sides}.items():
            if figures:
                found[name] = figures.to_dict()
        if self.attribute.datatype.has_pixels:
            found |= {"unreadable": self.unreadable, "unreadable_rows": self._unreadable_rows}
        if self._classes is not None:
            found["classes"] = self.classes()
        return found

    def _add_lengths(self, lengths: np.ndarray) -> None:
        assert self.lengths
        self.lengths.add(lengths)
        self._count += len(lengths)
        if self._is_text and lengths.max() > _LONGEST_CLASS_BYTES:
            self._classes = None

    def _add_numbers(self, values: np.ndarray, axis: int | None = None) -> None:
        """Add numeric values. `axis` is their channel axis; by default they are a batch of rows."""
        assert self.values
        self.values.add(values)
        self._count_classes(values)
        if self._channels:
            axis = self._axis + (self._axis >= 0) if axis is None else axis
            for figures, channel in zip(self._channels, np.moveaxis(values, axis, 0), strict=True):
                figures.add(channel)

    def _add_images(self, column: Any, rows: np.ndarray) -> None:
        assert self.values
        sides = []
        # One at a time, since pixels take far more memory than their files.
        for at, pixels in self.attribute.datatype.decode_each(blobs_in(column)):
            if isinstance(pixels, Exception):
                self.unreadable += 1
                self._unreadable_rows += [int(rows[at])] * (self.unreadable <= _LISTED_UNREADABLE)
                continue
            sides.append(pixels.shape[:2])
            self._count_classes(pixels)
            pixels = np.atleast_3d(pixels)
            in_colour = pixels.shape[2] >= 3
            self._in_colour |= in_colour
            self.values.add(pixels[..., : 3 if in_colour else 1])
            # Grey counts in all three channels, as it does once a loader has made it RGB.
            for place, figures in enumerate(self._channels):
                figures.add(pixels[..., place if in_colour else 0])
        for axis, figures in enumerate(self.sides.values()):
            figures.add(np.array([side[axis] for side in sides], np.int64))

    def _count_classes(self, values: np.ndarray) -> None:
        if self._classes is not None:
            distinct, counts = np.unique(values, return_counts=True)
            kept = slice(len(self.names) + _MOST_CLASSES + 1)
            self._classes.update(dict(zip(distinct[kept].tolist(), counts[kept].tolist(), strict=True)))
            self._limit_classes()

    def _limit_classes(self) -> None:
        if self._classes is not None and len(self._classes) > len(self.names) + _MOST_CLASSES:
            self._classes = None
