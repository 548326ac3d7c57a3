"""Running statistics of a stream of numbers, in constant memory."""

import math
from collections import Counter
from typing import Any

import numpy as np

from objds.summaries.quantiles import LEAST_CAPACITY, SHARES, Quantiles

_CHUNK_VALUES = 2**16  # As float64, this stays in the processor's cache.
_MOST_BINS = 64
_SAFE_EXPONENT = 400


class Histogram:
    """Exact counts in bins of width `2**exponent`, which merge in pairs as the range grows."""

    def __init__(self) -> None:
        self.counts: Counter[int] = Counter()
        self.exponent = -1074

    def add(self, values: np.ndarray, low: float, high: float) -> None:
        """Count more values. `low` and `high` bound all the values so far."""
        finest = 0.5 if isinstance(low, int) else max(math.ulp(low), math.ulp(high))
        _, needed = math.frexp(max(high / _MOST_BINS - low / _MOST_BINS, finest))
        if needed > self.exponent:
            merged: Counter[int] = Counter()
            for place, count in self.counts.items():
                merged[place >> (needed - self.exponent)] += count
            self.counts, self.exponent = merged, needed
        places = np.floor(np.ldexp(values, -self.exponent))
        first = int(places.min())
        counts = np.bincount((places - first).astype(np.intp)).tolist()
        self.counts.update(dict(enumerate(counts, first)))


class Figures:
    """Minimum, maximum, mean, deviation and quantiles of the finite values, and counts of the others."""

    def __init__(self, histogram: bool = False, capacity: int = LEAST_CAPACITY) -> None:
        """The quantiles of up to `capacity` values are exact."""
        self.finite = self.nans = self.infinities = 0
        self.low, self.high = math.inf, -math.inf
        self.mean = self.std = 0.0
        self.histogram = Histogram() if histogram else None
        self._quantiles = Quantiles(capacity)

    def add(self, values: np.ndarray) -> None:
        flat = values.reshape(-1)
        for start in range(0, len(flat), _CHUNK_VALUES):
            chunk = flat[start : start + _CHUNK_VALUES]
            if chunk.dtype.kind == "b":
                chunk = chunk.astype(np.uint8)
            elif chunk.dtype.kind not in "iu":
                chunk = self._finite_part(chunk)
            if len(chunk):
                self._add_finite(chunk)

    def to_dict(self) -> dict[str, Any]:
        figures = {"min": self.low, "max": self.high, "mean": self.mean, "std": self.std}
        return {
            "count": self.finite + self.nans + self.infinities,
            **(figures | self._quantiles.to_dict() if self.finite else dict.fromkeys([*figures, *SHARES])),
            "nans": self.nans,
            "infinities": self.infinities,
        }

    def _finite_part(self, chunk: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore", over="ignore"):
            wide = np.abs(chunk.astype(np.complex128)) if chunk.dtype.kind == "c" else chunk.astype(float)
        finite = np.isfinite(wide)
        if finite.all():
            return wide
        nans = int(np.isnan(wide).sum())
        self.nans += nans
        self.infinities += len(wide) - int(finite.sum()) - nans
        return wide.compress(finite)

    def _add_finite(self, chunk: np.ndarray) -> None:
        low, high = chunk.min().item(), chunk.max().item()
        self.low, self.high = min(self.low, low), max(self.high, high)
        self._quantiles.add(chunk)
        wide = chunk.astype(float)
        if self.histogram:
            self.histogram.add(wide, self.low, self.high)
        _, exponent = math.frexp(max(-low, high))
        if abs(exponent) > _SAFE_EXPONENT:  # Their squares would overflow or vanish.
            wide = np.ldexp(wide, -exponent)
        else:
            exponent = 0
        mean = min(max(float(wide.mean()), math.ldexp(low, -exponent)), math.ldexp(high, -exponent))
        wide -= mean
        std = math.sqrt(np.square(wide, out=wide).mean())
        self._merge(len(chunk), math.ldexp(mean, exponent), math.ldexp(std, exponent))

    def _merge(self, count: int, mean: float, std: float) -> None:
        """Chan's update, which loses no digits to a large mean as sums of squares do."""
        old, new = self.finite / (self.finite + count), count / (self.finite + count)
        apart = math.sqrt(old * new)
        self.std = math.hypot(self.std * old**0.5, std * new**0.5, apart * mean - apart * self.mean)
        self.mean = float(min(max(old * self.mean + new * mean, self.low), self.high))
        self.finite += count
