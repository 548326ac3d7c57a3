"""What all of our torch datasets share: a batch is gathered whole, and cut into rows only if need be."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch.utils.data import get_worker_info

from objds.read.items.base import Items
from objds.read.items.indices import is_one_index
from objds.read.rows import transformed
from objds.torch.collate import LazyRows, collate_whole, make_row
from objds.torch.passthrough import listed_values, marked

_Items = TypeVar("_Items", bound=Items)


class Batched(torch.utils.data.Dataset[Any], Generic[_Items]):
    view: _Items
    transform: Callable[[Any], Any] | None

    @property
    def _keys(self) -> list[str] | None:
        """The names in a row, or None if it is a list."""
        raise NotImplementedError

    def _tensors(self, rows: np.ndarray, /) -> list[Any]:
        """The columns of the items at these global rows."""
        raise NotImplementedError

    def _shared_tensors(self, rows: np.ndarray) -> list[Any]:
        """The same, in the form that leaves a worker quickest."""
        return self._tensors(rows)

    def __getitem__(self, key: Any) -> Any:
        columns = self._tensors(self.view.global_rows(key))
        if is_one_index(key):
            row = make_row(columns, 0, self._keys)
            return row if self.transform is None else self._transformed(row)
        rows = self._rows_of(columns)
        return rows.whole() if type(rows) is LazyRows else rows

    def __getitems__(self, indices: Any) -> Sequence[Any]:
        """What torch's loader calls with a batch's indices."""
        if type(self).__getitem__ is not Batched.__getitem__:
            listed = indices.tolist() if isinstance(indices, np.ndarray) else indices
            return [transformed(self.__getitem__, index) for index in listed]
        rows = self.view.global_rows(indices)
        shared = self.transform is None and get_worker_info() is not None and len(rows)
        return self._rows_of(self._shared_tensors(rows) if shared else self._tensors(rows))

    def __iter__(self) -> Iterator[Any]:
        return map(partial(transformed, self.__getitem__), range(len(self.view)))

    def _batch_reads(self, lines: np.ndarray) -> Iterator[Callable[[], Any]]:
        """For each line of indices, a call that gives what the default collate makes of them."""
        return (partial(self._collated, indices) for indices in lines)

    def _collated(self, indices: np.ndarray) -> Any:
        return collate_whole(self.__getitems__(indices))

    def _rows_of(self, columns: list[Any]) -> Sequence[Any]:
        rows = LazyRows(columns, self._keys)
        return rows if self.transform is None else [self._transformed(row) for row in rows]

    def _transformed(self, row: Any) -> Any:
        assert self.transform is not None
        listed = row.listed and listed_values(row)
        result = transformed(self.transform, row)
        return marked(result, listed) if listed else result
