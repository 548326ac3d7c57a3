"""An edited version: finds each column's rows in its files, has another backend read them, and applies patches."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from objds.fetching.backend import Backend
from objds.fetching.columns import Buffers, Plan, merge
from objds.fetching.patches import Patch, Patches
from objds.fetching.placement import EditedShards, Track
from objds.format.arrays import Column, Ragged
from objds.format.columns import ragged_slice, taken

_Fetch = Callable[[Plan, np.ndarray], list[Column]]
_Hit = tuple[int, Patch, np.ndarray, np.ndarray]
"""A column, its patch, the places in the column that change, and their places in the patch."""


class _Part(NamedTuple):
    """The columns that lie on one track."""

    track: Track
    plan: Plan
    places: list[int]


class _Route(NamedTuple):
    parts: list[_Part]
    patched: list[tuple[int, Patch]]


class EditedRows(Backend):
    def __init__(self, files: Backend, shards: EditedShards, patches: Patches) -> None:
        self._files, self._shards, self._patches, self._mask = files, shards, patches, shards.mask
        self._routes: weakref.WeakKeyDictionary[Plan, _Route] = weakref.WeakKeyDictionary()

    def read(self, plan: Plan, rows: np.ndarray, out: Buffers = None, download: bool = True) -> list[Column]:
        return self.read_stored(plan, self._mask.stored(rows), download)

    def read_stored(self, plan: Plan, stored: np.ndarray, download: bool = False) -> list[Column]:
        """Read by stored row numbers, which may include deleted rows."""
        route, fetch = self._route(plan), partial(self._files.read, download=download)
        columns: list[Any] = [None] * len(plan.attributes)
        for part in route.parts:
            for place, column in zip(
                part.places, self._read_part(part.track, part.plan.for_read(plan), stored, fetch), strict=True
            ):
                columns[place] = column
        return _patched(
            plan,
            columns,
            [(place, patch, *patch.find(stored, plan.length or 1)) for place, patch in route.patched],
        )

    def read_saved(self, plan: Plan, rows: np.ndarray) -> list[Column]:
        files = self._shards.placement.files
        return self._files.read(
            plan.narrowed(files, plan.attributes), self._mask.stored(rows), download=False
        )

    def _route(self, plan: Plan) -> _Route:
        if (route := self._routes.get(plan := plan.template)) is None:
            placement, places = self._shards.placement, dict[Track, list[int]]()
            for place, attribute in enumerate(plan.attributes):
                places.setdefault(placement.tracks[attribute.name], []).append(place)
            parts = [
                _Part(track, plan.narrowed(placement.files, [plan.attributes[one] for one in some]), some)
                for track, some in places.items()
            ]
            patches = enumerate(map(self._patches.of, plan.attributes))
            route = self._routes[plan] = _Route(parts, [(place, one) for place, one in patches if one])
        return route

    @staticmethod
    def _read_part(track: Track, plan: Plan, stored: np.ndarray, fetch: _Fetch) -> list[Column]:
        if (
            plan.length < 2
            or not track.splits_shards
            or not (cut := track.stretches(stored) != track.stretches(stored + plan.length - 1)).any()
        ):
            return fetch(plan, track.rows(stored))
        # A window lies in one shard, but may cross from one column file into the next.
        rows = (stored[cut, None] + np.arange(plan.length)).ravel()
        by_row: list[Any] = fetch(Plan(plan.shards, plan.attributes), track.rows(rows))
        parts = [(np.flatnonzero(cut), [one.reshape(-1, plan.length, *one.shape[1:]) for one in by_row])]
        if not cut.all():
            parts.append((np.flatnonzero(~cut), fetch(plan, track.rows(stored[~cut]))))
        return merge(parts)


def _patched(plan: Plan, columns: list[Column], hits: Sequence[_Hit]) -> list[Column]:
    for column, patch, places, own in hits:
        if len(places):
            values = patch.values
            rows = ragged_slice(values, own) if isinstance(values, Ragged) else taken(values, own)
            columns[column] = plan.overwritten(columns[column], plan.attributes[column], places, rows)
    return columns
