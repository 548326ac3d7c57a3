"""Items: the rows, windows or packs of one dataset, as samplers and batchers see them."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from objds.errors import ConfigError
from objds.fetching.storage import RowStorage
from objds.sampling.units import Units
from objds.views.indices import as_indices


class Items(Units):
    """Each lies in one shard of `storage`: that of its row, of its anchor, or of its first token."""

    storage: RowStorage

    def global_rows(self, key: Any) -> np.ndarray:
        """The row of each item that a user's key chooses. An item that has no one row goes by its own number."""
        return as_indices(key, len(self))

    @abstractmethod
    def before(self, row: int) -> "Items": ...

    def rows_for_budget(self) -> Any:
        """The view whose rows' lengths count against `max_tokens`."""
        raise ConfigError("Packs and windows all have one length, so they take a batch_size, not max_tokens.")

    def stored_labels(self, labels_of: Callable[[Any], np.ndarray]) -> np.ndarray:
        """A label for each item, given a function that reads those of a view's rows."""
        raise ConfigError(
            "A pack holds many rows, so no attribute describes it. Give group_by a key for each pack."
        )
