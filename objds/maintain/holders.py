"""What still holds the bytes of deleted rows, once `gc` has done what it may."""

from typing import NamedTuple

from objds.format.commit import COMPACT, REPLACE
from objds.format.history import History


class Holders(NamedTuple):
    tags: list[str]
    versions: list[int]
    """The versions that are kept for being recent. The latest is among them until it is compacted."""
    sources: list[str]
    """Linked files, which objds never changes."""
    needs_compaction: bool
    orphans: list[str]
    """Uploads that are spared for being young. An edit or a compaction that failed leaves copies of rows."""


def holders_of(history: History, oldest: int, spared: list[str]) -> Holders:
    """What may hold a deleted row. That includes any version before the compaction that follows the last delete."""
    clear_from, sources = 0.0, dict[str, None]()
    linked, copied_from = dict[str, None](), list[str]()
    for commit in history.commits:
        change = commit.change
        if change.edit and change.edit.deleted:
            clear_from = float("inf")
            sources.update(dict.fromkeys([*change.edit.deleted_from, *copied_from]))
        elif change.op in (COMPACT, REPLACE):
            clear_from = min(clear_from, commit.version)
            linked = {} if change.op == REPLACE else linked
            copied_from = list(
                linked
            )  # A row that a compaction has copied no longer tells where it came from.
        linked.update((source, None) for shard in change.shards if shard.link for source in shard.link.under)
    tags = sorted(name for name, version in history.tags.items() if version < clear_from)
    versions = [version for version in range(oldest, history.version + 1) if version < clear_from]
    return Holders(tags, versions, list(sources), clear_from > history.version, spared if clear_from else [])
