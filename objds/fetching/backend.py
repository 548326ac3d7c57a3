"""What a reader asks of the place that it gathers rows from."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Protocol

import numpy as np

from objds.errors import ClosedError
from objds.fetching.columns import Buffers, Plan
from objds.fetching.located import Share
from objds.fetching.shards import ShardSet
from objds.format.arrays import Column

Read = Callable[[Buffers], list[Column]]


class Backend(Protocol):
    """One process's way to a version's rows. Threads may share it. Rows are global, in range, and at least one."""

    def read(self, plan: Plan, rows: np.ndarray, out: Buffers = None) -> list[Column]: ...

    def read_ranged(self, plan: Plan, rows: np.ndarray) -> list[Column]:
        """The same, for a few columns of many shards: none is downloaded whole."""

    def reads(self, plan: Plan, lines: np.ndarray, end: int) -> Iterator[Read]:
        """A call that reads each line of rows. Should later lines go on in order, they stop at row `end`.

        The calls may run side by side. A read that must come before the next is done as its call is drawn.
        """
        return (partial(self.read, plan, rows) for rows in lines)

    def share(self, plan: Plan, rows: np.ndarray, places: np.ndarray) -> Share | None:
        """These rows as part of a gather over several readers, if they can be."""
        return None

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


def already_read(columns: list[Column]) -> Read:
    return lambda _: columns


def closed(shards: ShardSet) -> ClosedError:
    return ClosedError(f"This reader of {shards.store.url()} was closed. Open it again.")
