"""What all of our torch datasets share: a batch is gathered whole, and cut into rows only if need be."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import repeat
from typing import Any, Generic, TypeVar

import numpy as np
import torch

from objds.loading.stages.context import Context, KeyedIndex, context_of
from objds.loading.stages.functions import Transforming, getitem_of
from objds.torch.collate import LazyRows, collate_whole
from objds.torch.passthrough import listed_values, marked
from objds.views.base import Numbered
from objds.views.indices import is_one_index

_Items = TypeVar("_Items", bound=Numbered)


class Batched(torch.utils.data.Dataset[Any], Transforming, Generic[_Items]):
    view: _Items

    @property
    def _keys(self) -> list[str] | None:
        """The names in a row, or None if it is a list."""
        raise NotImplementedError

    def _tensors(self, rows: np.ndarray, context: Context, /) -> list[Any]:
        """The decoded columns of the items at these global rows. Threads call it side by side."""
        raise NotImplementedError

    @property
    def _decodes(self) -> bool:
        """Whether `_tensors` does work that threads would share."""
        return False

    @property
    def _has_decoders(self) -> bool:
        """Whether some of that work is a decoder of the user's choice."""
        return False

    @property
    def _draws(self) -> bool:
        """Whether reading an item needs its key. Indices that come without any then get random ones."""
        return self._transform_draws

    @property
    def _is_plain(self) -> bool:
        """Whether its items are those of `_tensors`, which a subclass's own code doesn't change."""
        return (
            type(self).__getitem__ is Batched.__getitem__ and type(self).__getitems__ is Batched.__getitems__
        )

    def __getitem__(self, key: Any) -> Any:
        rows = self.view.global_rows(key)
        items = self._items(rows, self._context(key, len(rows)))
        if is_one_index(key):
            return items[0]
        return items.whole() if type(items) is LazyRows else items

    def __getitems__(self, indices: Any) -> Sequence[Any]:
        """What torch's loader calls with a batch's indices."""
        if type(self).__getitem__ is not Batched.__getitem__:
            context = context_of(
                indices, len(indices), self.seed_transforms, _seed if self.seed_transforms else None
            )
            return one_by_one(self, indices.tolist() if isinstance(indices, np.ndarray) else indices, context)
        rows = self.view.global_rows(indices)
        return self._items(rows, self._context(indices, len(rows)))

    def __iter__(self) -> Iterator[Any]:
        return map(getitem_of(self).whole, range(len(self.view)), repeat(Context()))

    def _context(self, key: Any, count: int) -> Context:
        return context_of(key, count, self.seed_transforms, _seed if self._draws else None)

    def _items(self, rows: np.ndarray, context: Context) -> Sequence[Any]:
        return self._rows_of(self._tensors(rows, context), context)

    def _reads(self, lines: np.ndarray, contexts: list[Context]) -> Iterator[Callable[[], list[Any]]]:
        """For each line of indices, a call that gives its `_tensors`."""
        return map(partial, repeat(self._tensors), map(self.view.global_rows, lines), contexts)

    def _collated(self, columns: list[Any], context: Context) -> Any:
        """What the default collate makes of the items in these columns."""
        return collate_whole(self._rows_of(columns, context))

    def _rows_of(self, columns: list[Any], context: Context) -> Sequence[Any]:
        rows = LazyRows(columns, self._keys)
        return rows if self.transform is None else self._transformed(rows, context)

    def _transformed(self, rows: Sequence[Any], context: Context) -> list[Any]:
        stage = self._stage
        assert stage is not None
        if not (len(rows) and rows[0].listed):
            return stage.each(rows, context)
        listed = list(map(listed_values, rows))
        return list(map(marked, stage.each(rows, context), listed))


def one_by_one(dataset: Any, indices: Sequence[Any], context: Context) -> list[Any]:
    """Each index takes its key along, for the row that it asks an objds dataset for."""
    if context.keys is not None:
        indices = [KeyedIndex.of(index, context[at : at + 1]) for at, index in enumerate(indices)]
    return getitem_of(dataset).each(indices, context)


def _seed() -> int:
    """From torch's generator, which torch's loader seeds anew in each worker."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_())
