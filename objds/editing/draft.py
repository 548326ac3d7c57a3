"""What an editor has been asked to do, and the commit that does it to a version."""

from dataclasses import dataclass, field, replace

import numpy as np

from objds.editing.session import EditSession
from objds.editing.updates import Updater
from objds.errors import DataError
from objds.fetching.patches import Patch
from objds.fetching.storage import RowStorage
from objds.format.arrays import Column
from objds.format.commit import EDIT, Change
from objds.format.edits import ColumnFile, Edit
from objds.format.entries import Shard, StoredFile
from objds.format.numbering import DELETED, encode_mask, read_ranges
from objds.schema import DataAttribute
from objds.views.classes import CLASSES_FILE, classes_by_attribute, encode_classes
from objds.views.intervals import Ranges
from objds.write.uploader import Uploader

# Smaller masks are joined with the next one, so that opening takes few requests however many deletes there were.
_SMALL_MASK_BYTES = 2**17
_NO_ROWS = np.empty(0, np.int64)


@dataclass(eq=False)
class DraftColumn:
    attribute: DataAttribute
    identity: int | None
    """The attribute's identity in the opened version, or None if the edit adds it."""
    files: list[ColumnFile] = field(default_factory=list)
    updates: list[tuple[np.ndarray, Column]] = field(default_factory=list)
    """Stored rows, with their values."""

    def patch(self) -> Patch | None:
        return Patch.latest(self.updates) if self.updates else None


@dataclass
class Draft:
    source: RowStorage
    """The version that its identities and stored rows belong to."""
    columns: list[DraftColumn]
    deleted: np.ndarray
    """The stored rows to delete, sorted."""
    inputs: set[int] = field(default_factory=set)
    """The attributes that functions have read, by identity."""

    @classmethod
    def of(cls, source: RowStorage) -> "Draft":
        attributes = source.snapshot.contents.attributes
        return cls(source, [DraftColumn(one, identity) for identity, one in attributes.items()], _NO_ROWS)

    @property
    def is_empty(self) -> bool:
        if len(self.deleted) or any(one.updates for one in self.columns):
            return False
        kept = [(one.identity, one.attribute) for one in self.columns]
        return kept == list(self.source.snapshot.contents.attributes.items())

    def change(self, session: EditSession) -> Change:
        """Uploads the updates and the mask. Added columns are there already."""
        uploader, contents = (
            Uploader(session.store, {}, attempt=session.attempt),
            self.source.snapshot.contents,
        )
        change = self._with_updates(session, self.columns)
        assert change.edit is not None
        masks, joined = self._masks(uploader)
        shards = np.unique(self.source.shards.locate(self.source.mask.rows_before(self.deleted)))
        links = (link for number in shards.tolist() if (link := contents.shards[number].link))
        edit = change.edit._replace(
            superseded=(*change.edit.superseded, *joined),
            deleted=len(self.deleted),
            deleted_from=tuple(dict.fromkeys(source for link in links for source in link.under)),
        )
        return replace(change, edit=edit, tables=tuple(masks), files=self._classes(uploader, edit))

    def preview(self, session: EditSession, columns: list[DraftColumn]) -> RowStorage:
        """These columns as the edit has left them so far, over the rows that it began with."""
        snapshot = self.source.snapshot
        return session.open(
            replace(snapshot, contents=snapshot.contents.after(self._with_updates(session, columns)))
        )

    def _with_updates(self, session: EditSession, columns: list[DraftColumn]) -> Change:
        snapshot = self.source.snapshot
        names = {identity: one.name for identity, one in snapshot.contents.attributes.items()}
        was = tuple(None if one.identity is None else names[one.identity] for one in columns)
        entries: list[Shard] = [file.entry(one.attribute.name) for one in columns for file in one.files]
        schema, edit = tuple(one.attribute for one in columns), Edit(was, (), 0, {}, ())
        change = session.change(EDIT, schema=schema, shards=tuple(entries), edit=edit)
        if not (patches := {one: patch for one in columns if (patch := one.patch())}):
            return change
        updater, entries, superseded = Updater(session, snapshot.contents.after(change)), [], list[str]()
        for column in columns:
            files, patch_entries = column.files, list[Shard]()
            if column in patches:
                rewritten, patch_entries, outdated = updater.write(column.attribute, patches[column])
                superseded += outdated
                # A file that this edit added is replaced whole, or not at all.
                by_first = {file.first: file for file in (*files, *rewritten)}
                files = [by_first[first] for first in sorted(by_first)]
            entries += [*(file.entry(column.attribute.name) for file in files), *patch_entries]
        updated = {column.attribute.name: len(patch.rows) for column, patch in patches.items()}
        return replace(
            change, shards=tuple(entries), edit=edit._replace(superseded=tuple(superseded), updated=updated)
        )

    def _masks(self, uploader: Uploader) -> tuple[list[StoredFile], list[str]]:
        """The new deletion masks, and the keys of the earlier masks that they supersede."""
        if not len(self.deleted):
            return [], []
        source = self.source
        masks = [table for table in source.snapshot.tables if table[1].name == DELETED]
        small = [table for table in masks if table[1].size < _SMALL_MASK_BYTES]
        earlier = source.mask.starts, source.mask.stops
        if len(small) < len(masks):
            earlier = read_ranges(small, source.store, source.side_table)
        kept = Ranges.outside(*map(np.concatenate, zip(earlier, Ranges.of_rows(self.deleted), strict=True)))
        tables = encode_mask(kept.stops[:-1], kept.starts[1:])
        return [uploader.put_bytes(DELETED, raw) for raw in tables], [file.key for _, file in small]

    def _classes(self, uploader: Uploader, edit: Edit) -> tuple[StoredFile, ...]:
        """The updated `classes.json`, so that class names follow a renamed or dropped attribute."""
        names = {was: one.attribute.name for was, one in zip(edit.was, self.columns, strict=True)}
        before = [one.name for one in self.source.snapshot.schema]
        if all(names.get(name) == name for name in before):
            return ()
        try:
            classes = classes_by_attribute(self.source)
        except DataError:  # The user's own file of that name.
            return ()
        moved = {name: some for name, some in classes.items() if name not in before}
        moved |= {names[name]: some for name, some in classes.items() if name in names}
        return () if moved == classes else (uploader.put_bytes(CLASSES_FILE, encode_classes(moved)),)
