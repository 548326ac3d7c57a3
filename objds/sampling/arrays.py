"""Small operations on arrays of integers."""

from collections.abc import Iterator

import numpy as np


def numbers_in(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The ranges `starts[i]` to `starts[i] + counts[i]`, concatenated."""
    numbers: np.ndarray = (starts + counts - counts.cumsum()).repeat(counts)
    numbers += np.arange(len(numbers))
    return numbers


def by_value(numbers: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each distinct value of an array of small non-negative numbers, with the places that hold it."""
    counts = np.bincount(numbers)
    # NumPy sorts 16 bits by counting, which is several times quicker.
    order = (numbers.astype(np.uint16) if len(counts) <= 2**16 else numbers).argsort(kind="stable")
    start, values = 0, counts.nonzero()[0]
    for value, count in zip(values.tolist(), counts[values].tolist(), strict=True):
        yield value, order[start : (start := start + count)]


def edges_of_equal(values: np.ndarray) -> np.ndarray:
    """Where each run of equal values begins, and where the last ends."""
    return np.concatenate([[0], np.flatnonzero(values[1:] != values[:-1]) + 1, [len(values)]])


def is_among(values: np.ndarray, ascending: np.ndarray) -> np.ndarray:
    found: np.ndarray = ascending.searchsorted(values) < ascending.searchsorted(values, "right")
    return found
