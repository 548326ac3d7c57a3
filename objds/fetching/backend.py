"""What a reader asks of the place that it gathers rows from."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from objds.errors import ClosedError
from objds.fetching.columns import Buffers, Plan
from objds.fetching.shards import ShardSet
from objds.format.arrays import Column


class Backend(Protocol):
    """One process's way to a version's rows. Threads may share it. Rows are global, in range, and at least one."""

    def read(self, plan: Plan, rows: np.ndarray, out: Buffers = None) -> list[Column]: ...

    def read_ranged(self, plan: Plan, rows: np.ndarray) -> list[Column]:
        """The same, for a few columns of many shards: none is downloaded whole."""

    def read_saved(self, plan: Plan, rows: np.ndarray) -> list[Column]:
        """As `read_ranged`, but the values that the rows' shards were written with, before any update."""
        return self.read_ranged(plan, rows)

    def foresee(self, plan: Plan, rows: np.ndarray, end: int) -> None:
        """These rows are read next, a batch at a time. Should later ones go on in order, they stop at row `end`."""
        return

    def cache_limit(self) -> int | None:
        """The smallest limit among the cache's live users."""
        return None

    def holds(self, shards: np.ndarray) -> bool:
        """Whether this process can read all these shards without the store."""
        return False

    def keep_ahead(self, owner: object, shards: Sequence[int], download: bool = True) -> None:
        """Pin exactly these shards for `owner`, and download those that are missing, in this order."""
        return

    def close(self) -> None: ...


def closed(shards: ShardSet) -> ClosedError:
    return ClosedError(f"This reader of {shards.store.url()} was closed. Open it again.")
