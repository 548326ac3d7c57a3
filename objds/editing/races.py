"""Carries an edit over to a later version, if what happened in between is independent of it."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from objds.editing.draft import Draft, DraftColumn
from objds.editing.session import EditSession
from objds.errors import SchemaError
from objds.fetching.columns import Plan
from objds.fetching.storage import RowStorage
from objds.format.arrays import Column, Ragged, as_bytes
from objds.format.commit import APPEND, REPLACE
from objds.schema import parse_schema
from objds.views.view import View


def rebased(draft: Draft, latest: RowStorage, session: EditSession) -> Draft:
    """The draft, applied to the latest version. Raises ConflictError if it depends on what changed meanwhile."""
    return draft if latest is draft.source else _Race(draft, latest, session).merged()


class _Race:
    def __init__(self, draft: Draft, latest: RowStorage, session: EditSession) -> None:
        self._draft, self._then, self._now, self._conflict = draft, draft.source, latest, session.conflict
        self._between = session.since()
        self._compacted = any(change.compaction for change in self._between)
        self._before, self._after = (one.snapshot.contents.attributes for one in (draft.source, latest))

    def merged(self) -> Draft:
        draft = self._draft
        if any(change.op == REPLACE for change in self._between):
            raise self._conflict("the dataset was replaced")
        ours = {one.identity: one for one in draft.columns}
        columns = []
        for identity, attribute in self._before.items():
            own = ours.get(identity)
            is_touched = own is None or own.updates or own.attribute != attribute or identity in draft.inputs
            if is_touched and self._after.get(identity) != attribute:
                raise self._conflict(f"another edit has renamed or dropped {attribute.name!r}")
            if (own is None or identity in draft.inputs) and self._may_be_updated(identity):
                raise self._conflict(f"another edit has updated {attribute.name!r}")
        for identity, attribute in self._after.items():
            if identity not in self._before:
                columns.append(DraftColumn(attribute, identity))
            elif own := ours.get(identity):
                is_renamed = own.attribute != self._before[identity]
                columns.append(
                    replace(self._moved(own), attribute=own.attribute if is_renamed else attribute)
                )
        added = [self._moved(one) for one in draft.columns if one.identity is None]
        if added and (self._compacted or any(one.op == APPEND and one.shards for one in self._between)):
            raise self._conflict(
                f"it was appended to or compacted, and {added[0].attribute.name!r} no longer fits its rows"
            )
        try:
            if not parse_schema([one.attribute for one in columns + added]):
                raise SchemaError("None would be left.")
        except SchemaError as error:
            raise self._conflict(f"another edit has changed the attributes ({error})") from None
        return Draft(self._now, columns + added, self._deleted())

    def _moved(self, column: DraftColumn) -> DraftColumn:
        updates = []
        for stored, values in column.updates:
            then, now = self._global_rows(stored)
            if (now < 0).any():
                raise self._conflict(
                    f"another edit has deleted row {then[now.argmin()]}, which this one updates"
                )
            if column.identity is not None:
                self._require_unchanged(column.identity, then, now)
            updates.append((self._now.mask.stored(now), values))
        return replace(column, updates=updates)

    def _deleted(self) -> np.ndarray:
        then, now = self._global_rows(self._draft.deleted)
        then, now = then[now >= 0], now[now >= 0]
        for identity in self._before.keys() & self._after.keys():
            self._require_unchanged(identity, then, now)
        return np.sort(self._now.mask.stored(now))

    def _global_rows(self, stored: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """These stored rows' global numbers in the old and the new version; -1 in the new for a row that is gone."""
        then = self._then.mask.rows_before(stored)
        return then, self._now.rows_of(self._then.ids_of(then))

    def _may_be_updated(self, identity: int) -> bool:
        if not any(change.edit and change.edit.updated for change in self._between):
            return False
        then = self._then.snapshot.contents.storage[self._before[identity].name]
        return self._compacted or then != self._now.snapshot.contents.storage[self._after[identity].name]

    def _require_unchanged(self, identity: int, then: np.ndarray, now: np.ndarray) -> None:
        """Raise if an attribute's values changed.

        It compares values, since patches merge and compaction removes them.
        """
        if not self._may_be_updated(identity):
            return
        attribute, done = self._before[identity], 0
        later = Plan(self._now.shards, [self._after[identity]])
        for rows, (old,) in View(self._then, then).scan(Plan(self._then.shards, [attribute])):
            (new,) = self._now.read_ranged(later, now[done : done + len(rows)])
            if not _are_same(old, new):
                raise self._conflict(
                    f"another edit has updated {attribute.name!r} in a row that this one changes"
                )
            done += len(rows)


def _are_same(one: Column, other: Column) -> bool:
    """Whether two columns have equal bytes, so that NaN equals NaN."""
    pairs: Iterable[Any] = zip(one, other, strict=True) if isinstance(one, Ragged) else [(one, other)]
    return all(ours is None or np.array_equal(as_bytes(ours), as_bytes(theirs)) for ours, theirs in pairs)
