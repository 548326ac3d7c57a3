"""Datasets that change: edits, compaction, tags, and new datasets made from old ones."""

from objds.editing.compaction import compact
from objds.editing.editor import DataEditor
from objds.editing.mapping import map_rows as map
from objds.editing.tags import tag

__all__ = ["DataEditor", "compact", "map", "tag"]
