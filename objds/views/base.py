"""Items: the rows, windows or packs of one dataset, as samplers and batchers see them."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from objds.errors import ConfigError
from objds.fetching.storage import RowStorage
from objds.sampling.arrays import numbers_in
from objds.sampling.units import RowRuns, Units
from objds.views.indices import as_indices
from objds.views.takedown import Takedown


class Items(Units):
    """A dataset's items. Each belongs to one shard of `storage`: that of its row, its anchor or its first token."""

    storage: RowStorage
    pads_deleted_rows = False
    """Whether an earlier version's items are read as they were, with padding for the rows that were deleted."""

    def global_rows(self, key: Any) -> np.ndarray:
        """The row of each item that a user's key chooses. An item that has no one row goes by its own number."""
        return as_indices(key, len(self))

    def rows_in(self, low: np.ndarray, high: np.ndarray, order: np.ndarray | None) -> RowRuns:
        def rows_at(places: np.ndarray) -> np.ndarray:
            return self.global_rows(places if order is None else order[places])

        # Most ranges are one run, which their ends show.
        firsts, lasts, counts = rows_at(low), rows_at(high - 1), high - low
        is_run = lasts - firsts < counts
        counts = np.where(is_run, 1, counts)
        starts, owners = rows_at(numbers_in(low, counts)), np.arange(len(low)).repeat(counts)
        stops = np.where(is_run[owners], lasts[owners], starts) + 1
        begins = np.append(True, (starts[1:] > stops[:-1]) | (owners[1:] > owners[:-1]))
        return RowRuns(starts[begins], stops[np.roll(begins, -1)], owners[begins])

    @abstractmethod
    def before(self, row: int) -> "Items": ...

    def sketch(self) -> int | None:
        """The sketch that a state must hold for `earlier` to work, or None if none is needed."""
        return None

    def earlier(self, takedown: Takedown, sketch: int | None) -> Iterator["Items"]:
        """Candidates for these items as they were before the takedown. The caller picks one by its digest."""
        return iter(())

    def successors(self, old: "Items", takedown: Takedown, items: np.ndarray) -> np.ndarray:
        """Today's index of each of these items of `old`, or -1 for one that is gone."""
        raise NotImplementedError

    def deleted_among(self, takedown: Takedown) -> np.ndarray | None:
        """For the items before a takedown: those without a successor, or None if that is slow to find."""
        return None

    def rows_for_budget(self) -> Any:
        """The view whose rows' lengths count against `max_tokens`."""
        raise ConfigError("Packs and windows all have one length, so they take a batch_size, not max_tokens.")

    def stored_labels(self, labels_of: Callable[[Any], np.ndarray]) -> np.ndarray:
        """A label for each item, given a function that reads those of a view's rows."""
        raise ConfigError(
            "A pack holds many rows, so no attribute describes it. Give group_by a key for each pack."
        )
