"""Small operations on arrays of integers."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

_FEWEST_LOOKED_UP, _CELLS_A_BIN, _MOST_CELLS = 1024, 16, 2**21


class Bins:
    """Finds values among ascending `ends`. For many values, a table is several times quicker than a binary search."""

    def __init__(self, ends: np.ndarray) -> None:
        self._ends = ends

    def of(self, values: np.ndarray) -> np.ndarray:
        """The same as `ends.searchsorted(values, "right")`."""
        ends = self._ends
        if values.size < _FEWEST_LOOKED_UP or not 1 < len(ends) <= _MOST_CELLS // 2:
            return ends.searchsorted(values, "right")
        shift, lowest = self._table
        bins: np.ndarray = lowest.take(values >> shift, mode="clip")
        further = (values >= ends.take(bins, mode="clip")).nonzero()
        bins[further] = ends.searchsorted(values[further], "right")
        return bins

    @cached_property
    def _table(self) -> tuple[int, np.ndarray]:
        """For each cell of `2**shift` values, the lowest bin that it touches."""
        last = max(int(self._ends[-1]), 0)
        shift = (last // min(_CELLS_A_BIN * len(self._ends), _MOST_CELLS)).bit_length()
        lowest = self._ends.searchsorted(np.arange((last >> shift) + 1) << shift, "right")
        lowest[0] = 0  # Negative values are clipped to this cell.
        return shift, lowest


def numbers_in(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The ranges `starts[i]` to `starts[i] + counts[i]`, concatenated."""
    numbers: np.ndarray = (starts + counts - counts.cumsum()).repeat(counts)
    numbers += np.arange(len(numbers))
    return numbers


def by_value(numbers: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each distinct value of an array of small non-negative numbers, with the places that hold it."""
    counts = np.bincount(numbers)
    # NumPy sorts 8 and 16 bits by counting, which is several times quicker.
    order = numbers.astype(np.min_scalar_type(len(counts))).argsort(kind="stable")
    start, values = 0, counts.nonzero()[0]
    for value, count in zip(values.tolist(), counts[values].tolist(), strict=True):
        yield value, order[start : (start := start + count)]


def edges_of_equal(values: np.ndarray) -> np.ndarray:
    """Where each run of equal values begins, and where the last ends."""
    return np.concatenate([[0], np.flatnonzero(values[1:] != values[:-1]) + 1, [len(values)]])


def is_among(values: np.ndarray, ascending: np.ndarray) -> np.ndarray:
    found: np.ndarray = ascending.searchsorted(values) < ascending.searchsorted(values, "right")
    return found
