"""Stores new values for some rows: as a patch if they are scattered, and else by rewriting their part of the column."""

import copy
from dataclasses import replace
from functools import cached_property

import numpy as np

from objds.editing.columns import ColumnWriter
from objds.editing.session import EditSession
from objds.fetching.columns import Plan
from objds.fetching.patches import Patch, Patches
from objds.fetching.placement import Placement
from objds.fetching.storage import RowStorage
from objds.format.arrays import Column, Ragged, fixed_row_bytes
from objds.format.columns import taken
from objds.format.contents import Contents
from objds.format.edits import MAX_PATCH_BYTES, PATCH_ROW, PATCH_VALUE, ColumnFile, patch_entry, patch_schema
from objds.format.entries import Shard
from objds.format.links.sources import NO_SOURCES
from objds.schema import DataAttribute
from objds.views.view import View
from objds.write.batch import CheckedBatch
from objds.write.packer import Packer
from objds.write.uploader import Uploader

# A new patch takes in earlier ones up to this size, so that a reader fetches few however many updates there were.
_JOINED_PATCH_BYTES = 2**19


class Updater:
    def __init__(self, session: EditSession, contents: Contents) -> None:
        self._session, self._contents = session, contents
        self._tracks = Placement(session.store, contents, NO_SOURCES).tracks
        self._patches = Patches(contents, session.store, session.opened.side_table)

    def write(self, attribute: DataAttribute, new: Patch) -> tuple[list[ColumnFile], list[Shard], list[str]]:
        """The column files and the patch that it uploads, and the keys of the patches that they supersede."""
        earlier, track = self._contents.storage[attribute.name].patches, self._tracks[attribute.name]
        counts = np.bincount(track.stretches(new.rows), minlength=len(track.ends))
        rewritten, size = 2 * counts >= np.diff(track.ends, prepend=0), _size(new, attribute)
        is_full = size + sum(one.values_size for one in earlier) > MAX_PATCH_BYTES
        if not (is_full or rewritten.any()):
            sizes = size + np.cumsum([one.values_size for one in reversed(earlier)])
            earlier = earlier[len(earlier) - np.count_nonzero(sizes <= _JOINED_PATCH_BYTES) :]
        # Patches win over files, so none may keep a row that is rewritten.
        whole = Patch.latest(
            [*(self._patches.read(one, attribute) for one in earlier), (new.rows, new.values)]
        )
        stretches = track.stretches(whole.rows)
        if is_full and 2 * _size(_only(whole, ~rewritten[stretches]), attribute) > MAX_PATCH_BYTES:
            rewritten[stretches] = True
        starts = np.append(0, track.ends)[:-1]
        files = self._rewrite(
            attribute, whole, list(zip(starts[rewritten], track.ends[rewritten], strict=True))
        )
        rest = _only(whole, ~rewritten[stretches])
        return files, [self._upload(attribute, rest)] if len(rest.rows) else [], [one.key for one in earlier]

    @cached_property
    def _stored(self) -> RowStorage:
        """The version without its masks and patches, so that its global rows are the stored ones."""
        contents = copy.copy(self._contents)
        contents.deleted, contents.tables = 0, []
        contents.storage = {name: one._replace(patches=()) for name, one in contents.storage.items()}
        return self._session.open(replace(self._session.opened.snapshot, contents=contents))

    def _rewrite(
        self, attribute: DataAttribute, patch: Patch, ranges: list[tuple[int, int]]
    ) -> list[ColumnFile]:
        writer = ColumnWriter(self._session.destination(schema=(attribute,)))
        for start, stop in ranges:
            plan = Plan(self._stored.shards, [attribute])
            writer.go_to(int(start))
            for rows, (column,) in View(self._stored, range(start, stop)).scan(plan):
                places, own = patch.find(rows)
                writer.add(plan.overwritten(column, attribute, places, taken(patch.values, own)))
        return writer.finish()

    def _upload(self, attribute: DataAttribute, patch: Patch) -> Shard:
        to, columns = self._session.destination(), {PATCH_ROW: patch.rows, PATCH_VALUE: patch.values}
        packer = Packer(patch_schema(attribute), 2 * _size(patch, attribute))
        uploader = Uploader(to.store, to.compressor, attempt=to.attempt)
        for packed in (*packer.add(CheckedBatch(len(patch.rows), columns)), *packer.flush()):
            uploader.submit(packer.arrays, packed)
        (shard,) = uploader.finish()
        return patch_entry(shard, attribute.name)


def _only(patch: Patch, chosen: np.ndarray) -> Patch:
    return Patch(patch.rows[chosen], taken(patch.values, np.flatnonzero(chosen)))


def _size(patch: Patch, attribute: DataAttribute) -> int:
    """A patch's stored size in bytes. Offsets have one entry more than rows."""
    values: Column = patch.values
    varying = len(values.data) + 8 if isinstance(values, Ragged) else 0
    return len(patch.rows) * fixed_row_bytes(patch_schema(attribute)) + varying
