"""An epoch that draws rows by weight."""

from typing import Any

import numpy as np

from objds.errors import ConfigError
from objds.format.digest import digest_of
from objds.sampling.orders import Order, Spans
from objds.sampling.permutation import Ints, _mix, random_keys
from objds.sampling.state import State

_WEIGHTS = 8  # Keeps these keys apart from those of the other orders. Saved states depend on it.
_BITS = 22


class RowWeights:
    """`marks` says where each row's stretch ends, on a line that has a unit for each draw. In fixed point."""

    def __init__(self, given: Any, rows: int, order: Ints | None) -> None:
        """`order` has the index of each row, as they are grouped by shard."""
        try:
            is_tensor = hasattr(given, "detach")  # NumPy has no bfloat16, so torch widens it.
            weights = np.asarray(given.detach().cpu().double() if is_tensor else given, np.float64)
        except (TypeError, ValueError):
            raise ConfigError(f"weights is an array with a number for each row, not {given!r:.80}.") from None
        if weights.shape not in ((rows,), (rows, 1)):
            raise ConfigError(
                f"weights needs a number for each of {rows:,} rows, and has shape {weights.shape}."
            )
        weights = weights.reshape(-1)
        if len(bad := np.flatnonzero(~np.isfinite(weights) | (weights < 0))):
            raise ConfigError(f"A weight is finite and not negative, and row {bad[0]} has {weights[bad[0]]}.")
        if not weights.any():
            raise ConfigError("All weights are zero, so there is no row to draw.")
        totals = np.cumsum((weights if order is None else weights[order]) / weights.max())
        self.marks: Ints = (totals / totals[-1] * (rows << _BITS)).astype("<i8")
        self.digest = digest_of([self.marks.view(np.uint8).data])


class WeightedOrder(Order):
    """Draws once at random from each unit of the line, and orders the draws by their shards.

    So a row's count is less than two off what its weight says, and the lanes still read each shard once.
    """

    def __init__(self, ends: Ints, marks: Ints, state: State) -> None:
        super().__init__(ends)
        self._marks, self._key = marks, random_keys(1, _WEIGHTS, state.seed, state.epoch)
        borders = marks[ends - 1]
        draws = (borders >> _BITS) + (self._points(borders >> _BITS) < borders)
        self._drawn_from = np.flatnonzero(np.diff(draws, prepend=0))
        self._order = state.order(draws[self._drawn_from])
        self.lanes = self._order.lanes

    def rows(self, positions: Ints) -> Ints:
        return self._marks.searchsorted(self._points(self._order.rows(positions)), "right")

    def spans(self, band: range) -> Spans:
        shard, first, last = self._order.spans(band)
        return Spans(self._drawn_from[shard], first, last)

    def _points(self, draws: Ints) -> Ints:
        within = _mix(_mix(draws.astype(np.uint64)) ^ self._key) >> np.uint64(64 - _BITS)
        points: Ints = (draws << _BITS) + within.astype(np.int64)
        return points
