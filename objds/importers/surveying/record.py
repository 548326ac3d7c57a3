"""What an import notes of its sources as it goes, and what earlier imports noted."""

import os
import posixpath
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate

from objds.format.arrays import stored_arrays
from objds.format.digest import checked_bytes, digest_of
from objds.format.entries import SOURCES, Shard, StoredFile
from objds.format.imported import Imported, TimeEnd, read_imported
from objds.format.layout import Linked
from objds.format.snapshot import Snapshot
from objds.importers.files.places import Place
from objds.schema import Schema
from objds.store import Store
from objds.threads import each

_INDEXES_AT_ONCE = 16


@dataclass
class ImportRecord:
    files: dict[str, str] = field(default_factory=dict)
    """By address, the state of each source that gives rows."""
    sources: dict[str, tuple[str, str]] = field(default_factory=dict)
    """By path, each one's name and address."""
    known: list[Place] = field(default_factory=list)
    """The others, which the dataset has already."""
    time_end: TimeEnd | None = None
    logs: int = 0
    """How many --log-by has made."""


class EarlierImports:
    """The version that an import appends to. One that replaces all rows, or only reports, has no `store`."""

    def __init__(self, store: Store | None, snapshot: Snapshot | None) -> None:
        self.store, self.snapshot = store, snapshot

    @cached_property
    def imported(self) -> Imported:
        if self.store is None or self.snapshot is None:
            return Imported({}, None)
        return read_imported(self.snapshot, self.store, self._fetch)

    @cached_property
    def unlisted_links(self) -> dict[str, str]:
        """As `imported.files`, for links made before those were listed. Their indexes name the files too."""
        if self.snapshot is None or any(file.name == SOURCES for _, file in self.snapshot.tables):
            return {}
        eras, shards = self.snapshot.contents.eras, self.snapshot.shards
        linked = [
            (shard, tuple(era.attributes.values()))
            for era, stop in zip(eras, [*(one.first for one in eras[1:]), None], strict=False)
            for shard in shards[era.first : stop]
            if shard.linked
        ]
        found = each(lambda pair: self._linked_files(*pair), linked, _INDEXES_AT_ONCE)
        return {address: state for files in found for address, state in files.items()}

    def _linked_files(self, shard: Shard, schema: Schema) -> dict[str, str]:
        """Under each group above a linked dataset. A bucket's tag is no time, so there the size must do."""
        assert self.store is not None
        layout = Linked(shard, stored_arrays(schema), self.store.url(shard.key))
        segments = layout.table(self._fetch(shard)[shard.table_offset :]).segments
        return {
            address_of(url, group): f"{size}:{tag if os.path.isabs(url) else ''}"
            for (url, size, tag), name in {(one.source, one.name) for some in segments for one in some}
            for group in accumulate(name.split("/"), posixpath.join)
            if url
        }

    def _fetch(self, file: Shard | StoredFile) -> bytes:
        assert self.store is not None
        return bytes(checked_bytes(self.store, file.key, file.size, file.digest))


def address_of(url: str, inside: str) -> str:
    """Names a file, or the group or split `inside` it, and doesn't reveal its path."""
    return digest_of([os.fsencode(url), b"\0", os.fsencode(inside)])
