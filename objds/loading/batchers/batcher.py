"""Batcher: from a loader's or a stream's arguments to the units that its sampler arranges."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from objds.checks import whole_number
from objds.errors import ConfigError
from objds.loading.batchers.budgets import Budgets
from objds.loading.batchers.groups import Groups
from objds.loading.batchers.lengths import checked_max_tokens, measured, names_attributes
from objds.sampling.cursor import Cursor, Tail
from objds.sampling.dataset_sampler import DatasetSampler
from objds.sampling.permutation import Ints
from objds.sampling.sampler import Sampler
from objds.sampling.units import Former, Survivors, Units
from objds.sampling.weighted import RowWeights
from objds.views.base import Items
from objds.views.documents import Documents
from objds.views.labels import labels_in
from objds.views.sketch import as_text
from objds.views.survivors import survivors_of

MOST_ROWS = 2**28


@dataclass(frozen=True, kw_only=True)
class Batcher:
    """Batches of a fixed size, which are cut from the order of the items."""

    batch_size: int
    tail: Tail
    replacement: bool = False
    weights: Any = None
    group_by: Any = None

    @property
    def shuffles(self) -> bool:
        """Whether its batches are shuffled by default."""
        return self.weights is not None

    def cursor(self, sampler: Sampler) -> Cursor:
        return Cursor(sampler, self.batch_size, self.tail)

    def sampler(self, items: Items) -> Sampler:
        units = self.units(items)
        return DatasetSampler(
            units, _Past(items, self), self.replacement, self.weights if units is items else None
        )

    def units(self, items: Items) -> Units:
        return items

    @property
    def has_arrays(self) -> bool:
        """Whether it was given an array with a value for each item, which can't cover items deleted since."""
        return self.weights is not None or not isinstance(self.group_by, str | None)

    def part(self, start: int, stop: int, total: int) -> Self:
        """The batcher for one source of a mix, whose items are `start` to `stop` of the mix's `total`."""
        if self.weights is not None:
            raise ConfigError(
                "weights= is for the rows of one dataset. Give a mix's weights to Mix(), by source."
            )
        if isinstance(self.group_by, str | None):
            return self
        return replace(self, group_by=_part("group_by", self.group_by, start, stop, total))

    @property
    def full_size(self) -> int | None:
        """The rows of a full batch, if that is one number."""
        return self.batch_size

    def __str__(self) -> str:
        return f"{self.batch_size:,} rows"

    def _keys_and_weights(self, items: Items) -> tuple[Ints | None, Ints | None]:
        """The items' group keys and weights, both ordered by shard."""
        order, keys, weights = items.grouped().order, None, None
        if self.group_by is not None:
            labels = labels_in(items, self.group_by, "group_by")
            labels = labels if order is None else labels[order]
            _, firsts, which = np.unique(labels, return_index=True, return_inverse=True)
            keys = firsts.argsort().argsort()[which]  # By first appearance, so that an append renumbers none.
        if self.weights is not None:
            weights = RowWeights(self.weights, len(items), order).lengths
        return keys, weights


@dataclass(frozen=True, kw_only=True)
class GroupBatcher(Batcher):
    """Batches of a fixed size that hold one group each. They are planned, and the order arranges whole batches."""

    @property
    def shuffles(self) -> bool:
        return True

    def cursor(self, sampler: Sampler) -> Cursor:
        return Cursor(sampler, 1, self.tail)

    def units(self, items: Items) -> Units:
        keys, weights = self._keys_and_weights(items)
        assert keys is not None
        groups = Groups(items, keys, weights, self.batch_size, whole=self.tail == "drop")
        if len(items) and not len(groups):
            raise ConfigError(
                f"No group has {self.batch_size:,} items, so drop_last would leave none. Leave it out."
            )
        return groups


@dataclass(frozen=True, kw_only=True)
class BudgetBatcher(Batcher):
    """Batches within a budget of tokens. They are planned, and the order arranges whole batches."""

    max_tokens: float
    length: Any
    multiple_of: int
    max_rows: int | None

    @property
    def shuffles(self) -> bool:
        return True

    @property
    def full_size(self) -> None:
        return None

    @property
    def has_arrays(self) -> bool:
        return super().has_arrays or not names_attributes(self.length)

    def units(self, items: Items) -> Units:
        view = items.rows_for_budget()
        budget, lengths = measured(view, self.max_tokens, self.length, self.multiple_of, self.max_rows)
        return Budgets(Documents(view, lengths), budget, *self._keys_and_weights(items))

    def part(self, start: int, stop: int, total: int) -> Self:
        other = super().part(start, stop, total)
        if names_attributes(self.length):
            return other
        return replace(other, length=_part("length", self.length, start, stop, total))

    def __str__(self) -> str:
        return f"up to {self.max_tokens:,} tokens"


class _Past:
    def __init__(self, items: Items, batcher: Batcher) -> None:
        self._items, self._batcher = items, batcher

    @cached_property
    def sketch(self) -> str:
        return "" if (sketch := self._items.sketch()) is None else as_text(sketch)

    def survivors(self, former: Former) -> Survivors | None:
        return None if self._batcher.has_arrays else survivors_of(self._items, self._batcher.units, former)


def batcher_of(
    batch_size: int | None,
    tail: Tail,
    *,
    max_tokens: Any,
    length: Any,
    multiple_of: Any,
    max_rows: Any,
    **shared: Any,
) -> Batcher:
    if max_tokens is None:
        if length is not None or multiple_of != 1 or max_rows is not None:
            raise ConfigError("length=, max_rows= and multiple_of= go with max_tokens=.")
        kind = Batcher if shared["group_by"] is None else GroupBatcher
        return kind(batch_size=whole_number("batch_size", batch_size, 1, MOST_ROWS), tail=tail, **shared)
    if batch_size is not None:
        raise ConfigError(
            "max_tokens makes batches of its own, so it takes no batch_size. To cap their rows, pass max_rows."
        )
    max_tokens = checked_max_tokens(max_tokens)
    return BudgetBatcher(
        batch_size=1,
        tail=tail,
        max_tokens=max_tokens,
        length=length,
        multiple_of=whole_number("multiple_of", multiple_of, 1, max(1, int(max_tokens))),
        max_rows=None if max_rows is None else whole_number("max_rows", max_rows, 1, MOST_ROWS),
        **shared,
    )


def _part(option: str, values: Any, start: int, stop: int, total: int) -> Any:
    if not hasattr(values, "__len__") or len(values) != total:
        raise ConfigError(
            f"Over a mix, {option} is a name, or has a value for each of the {total:,} items of its sources in "
            f"turn, not {values!r:.80}."
        )
    return values[start:stop]
