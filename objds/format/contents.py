"""What a dataset holds, as its commits build it up one by one."""

import copy
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from objds.format.commit import REPLACE, Change
from objds.format.edits import MAX_PATCH_BYTES, ColumnFile, Compaction, Edit, parse_column, renamed
from objds.format.entries import Shard, StoredFile
from objds.format.numbering import DELETED
from objds.schema import DataAttribute, Schema


class ColumnStorage(NamedTuple):
    """Where an attribute's values lie, other than in the shards. Later ones win, and patches over files."""

    identity: int
    """The attribute's identity, which survives a rename and is never used again."""
    files: tuple[ColumnFile, ...] = ()
    patches: tuple[Shard, ...] = ()


class Era(NamedTuple):
    """From this shard on, shards were written with these attributes, by identity."""

    first: int
    attributes: dict[int, DataAttribute]


class Contents:
    """The shards, files and edits of a version. Rows are stored rows here: those of the shards, deleted or not."""

    def __init__(self) -> None:
        self.next_id = self._identities = 0
        self._clear()

    def _clear(self) -> None:
        self.schema: Schema = ()
        self.storage: dict[str, ColumnStorage] = {}
        self.shards: list[Shard] = []
        self.eras: list[Era] = []
        self.files: dict[str, StoredFile] = {}
        self.tables: list[tuple[range, StoredFile]] = []
        self.stored_rows = self.deleted = 0
        self._era_is_over = True

    @property
    def rows(self) -> int:
        return self.stored_rows - self.deleted

    @property
    def attributes(self) -> dict[int, DataAttribute]:
        return {self.storage[one.name].identity: one for one in self.schema}

    @property
    def is_edited(self) -> bool:
        """Whether reading it takes more than reading its shards."""
        attributes = self.attributes
        return bool(
            self.deleted
            or any(one.files or one.patches for one in self.storage.values())
            or any(era.attributes != attributes for era in self.eras)
        )

    @property
    def column_files(self) -> list[Shard]:
        return [file.shard for one in self.storage.values() for file in one.files]

    @property
    def patches(self) -> list[Shard]:
        return [patch for one in self.storage.values() for patch in one.patches]

    def objects(self) -> Iterator[Shard | StoredFile]:
        yield from self.shards
        yield from self.column_files
        yield from self.side_objects()

    def side_objects(self) -> Iterator[Shard | StoredFile]:
        """The patches, masks and other side objects, which are read whole."""
        yield from self.patches
        yield from self.files.values()
        yield from (table for _, table in self.tables)

    def after(self, change: Change) -> "Contents":
        other = copy.copy(self)
        other.shards, other.eras, other.tables = list(self.shards), list(self.eras), list(self.tables)
        other.files = dict(self.files)
        other.apply(change)
        return other

    def with_masks(self, masks: list[tuple[range, StoredFile]], deleted: int) -> "Contents":
        other = copy.copy(self)
        other.tables, other.deleted = (
            [*(one for one in self.tables if one[1].name != DELETED), *masks],
            deleted,
        )
        return other

    def apply(self, change: Change) -> None:
        """Apply the next commit's change. Raises ValueError if it can't follow this version."""
        if not change.writes:
            return
        if change.op == REPLACE:
            self._clear()
        if not self.schema and change.edit is None:
            self.schema = change.schema
            self.storage = {one.name: self._new_storage() for one in change.schema}
        first = 0
        if change.edit is not None:
            self._edit(change, change.edit)
        elif change.compaction is not None:
            self._compact(change, change.compaction)
        else:
            first = self.stored_rows
            self._append(change.shards)
            self.next_id += self.stored_rows - first
        self.files.update((file.name, file) for file in change.files)
        self.tables.extend((range(first, self.stored_rows), table) for table in change.tables)

    def _new_storage(self) -> ColumnStorage:
        self._identities += 1
        return ColumnStorage(self._identities)

    def _append(self, shards: Iterable[Shard]) -> None:
        for shard in shards:
            if self._era_is_over:
                self.eras.append(Era(len(self.shards), self.attributes))
                self._era_is_over = False
            self.shards.append(shard)
            self.stored_rows += shard.rows

    def _edit(self, change: Change, edit: Edit) -> None:
        before, storage = {one.name: one for one in self.schema}, {}
        for attribute, was in zip(change.schema, edit.was, strict=True):
            if was is not None and (
                was not in before or renamed(before.pop(was), attribute.name) != attribute
            ):
                raise ValueError(f"{attribute.name!r} can't have been {was!r}")
            storage[attribute.name] = self._new_storage() if was is None else self.storage[was]
        if superseded := set(edit.superseded):
            for name, one in storage.items():
                storage[name] = one._replace(patches=tuple(p for p in one.patches if p.key not in superseded))
            self.tables = [
                one for one in self.tables if one[1].name != DELETED or one[1].key not in superseded
            ]
        added: dict[str, list[ColumnFile]] = {}
        for shard in change.shards:
            attribute, file = parse_column(shard, change.schema)
            if file is not None:
                added.setdefault(attribute.name, []).append(file)
                continue
            patches = (*storage[attribute.name].patches, shard)
            storage[attribute.name] = storage[attribute.name]._replace(patches=patches)
            if sum(patch.values_size for patch in patches) > MAX_PATCH_BYTES:
                raise ValueError(f"the patches of {attribute.name!r} take over {MAX_PATCH_BYTES:,} bytes")
        for attribute, was in zip(change.schema, edit.was, strict=True):
            files, one = added.get(attribute.name, []), storage[attribute.name]
            if files or was is None:
                covered = _covered(files)
                if covered[-1] > self.stored_rows:
                    raise ValueError(f"it stores {attribute.name!r} for rows that there aren't")
                if was is None and covered != [0, self.stored_rows]:
                    raise ValueError(f"it adds {attribute.name!r} to only some rows")
                shown = (file for file in one.files if not _lies_in(file, covered))
                storage[attribute.name] = one._replace(files=(*shown, *files))
        if edit.deleted > self.rows:
            raise ValueError(f"it deletes {edit.deleted:,} of {self.rows:,} rows")
        self._era_is_over |= (
            edit.was != tuple(one.name for one in self.schema) or change.schema != self.schema
        )
        self.schema, self.storage = change.schema, storage
        self.deleted += edit.deleted

    def _compact(self, change: Change, compaction: Compaction) -> None:
        shards: list[Shard] = []
        new, reached, rows = iter(change.shards), 0, self.rows
        for start, stop, count in compaction.replaced:
            if not reached <= start <= stop <= len(self.shards):
                raise ValueError(f"it can't replace the shards from {start:,} up to {stop:,}")
            shards += [*self.shards[reached:start], *islice(new, count)]
            reached = stop
        is_first, shards = not self.next_id, shards + self.shards[reached:]
        self.shards, self.eras, self.tables, self._era_is_over = [], [], [], True
        self.stored_rows = self.deleted = 0
        self.storage = {name: ColumnStorage(one.identity) for name, one in self.storage.items()}
        self._append(shards)
        if change.schema != self.schema or next(new, None) or not (is_first or rows == self.stored_rows):
            raise ValueError("its rows are not those of the version before")
        if compaction.next_id < max(self.next_id, self.stored_rows):
            raise ValueError("it would give out row ids again")
        self.next_id = compaction.next_id


def _covered(files: list[ColumnFile]) -> list[int]:
    """The bounds of the row ranges that these files cover: start, stop, start, stop and so on."""
    edges = [0, 0]
    for file in files:
        if file.first < edges[-1]:
            raise ValueError(f"{file.shard.key} overlaps the file before it")
        if file.first > edges[-1]:
            edges += [file.first, file.first]
        edges[-1] = file.stop
    return edges


def _lies_in(file: ColumnFile, edges: list[int]) -> bool:
    place = bisect_right(edges, file.first)
    return bool(place % 2) and file.stop <= edges[place]
