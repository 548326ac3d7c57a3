"""The interface through which a reader gathers stored rows."""

from typing import Protocol

import numpy as np

from objds.errors import ClosedError
from objds.fetching.columns import Buffers, Plan
from objds.fetching.shards import ShardSet
from objds.format.arrays import Column


class Backend(Protocol):
    """Reads a version's rows in one process, from any thread. Callers pass at least one global row, all in range."""

    def read(self, plan: Plan, rows: np.ndarray, out: Buffers = None, download: bool = True) -> list[Column]:
        """Gather these rows. Without `download`, uncached rows are fetched by range, and start no download."""

    def read_saved(self, plan: Plan, rows: np.ndarray) -> list[Column]:
        """The values that the rows' shards were written with, before any update. It downloads nothing."""
        return self.read(plan, rows, download=False)


def closed(shards: ShardSet) -> ClosedError:
    return ClosedError(f"This reader of {shards.store.url()} was closed. Open it again.")
