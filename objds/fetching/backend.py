"""What a reader asks of the place that it gathers rows from."""

from typing import Protocol

import numpy as np

from objds.errors import ClosedError
from objds.fetching.columns import Buffers, Plan
from objds.fetching.shards import ShardSet
from objds.format.arrays import Column


class Backend(Protocol):
    """One process's way to a version's rows. Threads may share it. Rows are global, in range, and at least one."""

    def read(self, plan: Plan, rows: np.ndarray, out: Buffers = None, download: bool = True) -> list[Column]:
        """Without `download`, what no copy has is fetched by range, and nothing else for its sake."""

    def read_saved(self, plan: Plan, rows: np.ndarray) -> list[Column]:
        """The values that the rows' shards were written with, before any update. It downloads nothing."""
        return self.read(plan, rows, download=False)


def closed(shards: ShardSet) -> ClosedError:
    return ClosedError(f"This reader of {shards.store.url()} was closed. Open it again.")
