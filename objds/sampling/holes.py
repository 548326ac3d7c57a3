"""The positions of an epoch whose units have been deleted since it began. The loop counts only the others."""

import numpy as np

from objds.sampling.orders import Visits
from objds.sampling.permutation import Ints


class Holes:
    def __init__(self, positions: Ints) -> None:
        """`positions` are the holes, in ascending order."""
        self._positions, self._following = positions, positions - np.arange(len(positions))

    def __len__(self) -> int:
        return len(self._positions)

    def in_order(self, counted: Ints) -> Ints:
        """Positions as the loop counts them, without the holes, converted to the order's own."""
        positions: Ints = counted + self._following.searchsorted(counted, "right")
        return positions

    def counted(self, positions: Ints) -> Ints:
        """The inverse of `in_order`. A hole maps to the next position that is not one."""
        counted: Ints = positions - self._positions.searchsorted(positions)
        return counted

    def counted_visits(self, visits: Visits) -> Visits:
        return visits._replace(first=self.counted(visits.first), last=self.counted(visits.last))
