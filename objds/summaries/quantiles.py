"""Quantiles of a stream of numbers, in bounded memory."""

import math

import numpy as np

SHARES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
LEAST_CAPACITY, MOST_CAPACITY = 2**11, 2**16
_UNSAMPLED_BITS = 22


class Quantiles:
    """Exact up to `capacity` values, and beyond that a compactor sketch, as in KLL.

    A value on level n stands for 2**n. A level that overflows is sorted, and passes every other value up. After
    some millions of values only a random share enters, on a higher level, since sorting all would take the most time.
    """

    def __init__(self, capacity: int = LEAST_CAPACITY) -> None:
        self._capacity = capacity
        self._levels: dict[int, np.ndarray] = {}
        self._count = 0
        self._random = np.random.default_rng(0)

    def add(self, values: np.ndarray) -> None:
        """Add a one-dimensional array of finite values."""
        level = max(0, self._count.bit_length() - _UNSAMPLED_BITS)
        self._count += len(values)
        if level:
            drawn = int(len(values) / 2**level + self._random.random())
            values = values[self._random.integers(len(values), size=drawn)]
        values = values.astype(float)
        while len(values := np.concatenate([self._levels.pop(level, ()), values])) > self._capacity:
            values = np.sort(values)[self._random.integers(2) :: 2]
            level += 1
        self._levels[level] = values

    def to_dict(self) -> dict[str, float]:
        """The quantiles by name, interpolated as by `numpy.quantile`."""
        values = np.concatenate(list(self._levels.values()))
        weights = np.concatenate([np.full(len(some), 2**level) for level, some in self._levels.items()])
        order = values.argsort()
        values, ends = values[order], weights[order].cumsum()

        def at(share: float) -> float:
            rank = share * (int(ends[-1]) - 1)
            low, high = values[ends.searchsorted([math.floor(rank), math.ceil(rank)], "right")].tolist()
            return float(min(max(low * (1 - rank % 1) + high * (rank % 1), low), high))

        return {name: at(share) for name, share in SHARES.items()}
