"""Finds the units that an epoch began with, though rows have been deleted since."""

from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np

from objds.errors import IntegrityError
from objds.sampling.permutation import Ints
from objds.sampling.units import Drawn, Former, Grouped, RowRuns, Survivors, Units
from objds.views.base import Items
from objds.views.sketch import from_text
from objds.views.takedown import Takedown

_ITEMS_AT_ONCE = 2**20


def earlier_items(
    items: Items, former: Former, units_of: Callable[[Items], Units]
) -> tuple[Takedown, Items, Units] | None:
    """The items and units that have the digest in `former`. None if these aren't what is left of them."""
    if (takedown := Takedown.since(items.storage, former.version, former.content)) is not None:
        with suppress(IntegrityError):  # Their lengths were in shards that `gc` has removed.
            for old in items.earlier(takedown, from_text(former.sketch) if former.sketch else None):
                units = units_of(old)
                if any(one.startswith(former.view) for one in units.digests(former.version)):
                    return takedown, old, units
    return None


def survivors_of(items: Items, units_of: Callable[[Items], Units], former: Former) -> Survivors | None:
    found = earlier_items(items, former, units_of)
    return found and _Survivors(items, former, *found)


class _Survivors(Survivors):
    def __init__(self, items: Items, former: Former, takedown: Takedown, old: Items, units: Units) -> None:
        self.storage, self.most_items, self.overlap = items.storage, units.most_items, units.overlap
        self._items, self._former, self._takedown, self._old, self._units = (
            items,
            former,
            takedown,
            old,
            units,
        )

    def __len__(self) -> int:
        return len(self._units)

    @property
    def digest(self) -> str:
        return self._units.digest

    @property
    def content(self) -> str:
        return self._takedown.old.snapshot.content

    def grouped(self) -> Grouped:
        return self._units.grouped()

    def rows_in(self, low: Ints, high: Ints, order: Ints | None) -> RowRuns:
        return self._takedown.runs_now(self._units.rows_in(low, high, order))

    def before(self, row: int) -> Units:
        return self

    def expand(self, units: Ints, seed: int, epoch: int) -> Drawn:
        old, counts, _ = self._units.expand(units, seed, epoch)
        if self._items.pads_deleted_rows:
            formers = np.fromiter(((self._former, one) for one in old.tolist()), object, len(old))
            return Drawn(np.minimum(old, len(self._items) - 1), counts, formers)
        items = self._items.successors(self._old, self._takedown, old)
        if counts is None:
            return Drawn(items)
        return Drawn(items[items >= 0], np.add.reduceat(items >= 0, counts.cumsum() - counts, dtype=np.int64))

    def gone(self, seed: int, epoch: int) -> Ints:
        if self._items.pads_deleted_rows:
            return np.empty(0, np.int64)
        if self._units is self._old and (known := self._old.deleted_among(self._takedown)) is not None:
            return known
        return np.concatenate([np.empty(0, np.int64), *self._emptied(seed, epoch)])

    def _emptied(self, seed: int, epoch: int) -> Iterator[Ints]:
        at_once = _ITEMS_AT_ONCE if self.most_items == 1 else 4096
        for start in range(0, len(self), at_once):
            units = np.arange(start, min(start + at_once, len(self)))
            items, counts, _ = self.expand(units, seed, epoch)
            yield units[items < 0 if counts is None else counts == 0]
