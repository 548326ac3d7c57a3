"""Many batches' addresses, worked out at once. Each NumPy call spared is a large share of a small batch."""

import numpy as np

from objds.read.backends.mapped import gather_of
from objds.read.columns import Plan
from objds.read.source import RowSource
from objds.read.stats import HITS


class Located:
    """`rows` has a line of global rows for each batch. The plan's columns must be of fixed size."""

    def __init__(self, source: RowSource, plan: Plan, rows: np.ndarray) -> None:
        self._rows = rows
        self._source, self._plan = source, plan
        self._state: object = None
        self._is_mapped: list[bool] = []
        self._addresses: list[np.ndarray] = []
        self._gathers = [gather_of(entries.width) for entries in plan.entries]
        self._forms = [(dtype, (rows.shape[1], *shape)) for dtype, shape in plan.forms]

    def read(self, line: int) -> list[np.ndarray] | None:
        """One batch's columns, or None unless all its shards are mapped."""
        mapped = self._source.cached().mapped
        with mapped.lock:
            if mapped.state is not self._state:
                shards = self._source.shards.locate(self._rows)
                self._is_mapped = mapped.present[shards].all(axis=1).tolist()
                self._addresses = [mapped.addresses(one, shards, self._rows) for one in self._plan.entries]
                self._state = mapped.state
            if not self._is_mapped[line]:
                return None
            columns = [
                np.ndarray(shape, dtype, gather(addresses[line]))
                for gather, addresses, (dtype, shape) in zip(
                    self._gathers, self._addresses, self._forms, strict=True
                )
            ]
        self._source.stats.add(HITS, self._rows.shape[1])
        return columns
