"""The cursor, and the pins, for each kind of items."""

from typing import Any

from objds.read.loading.cursor import Cursor, Tail
from objds.read.loading.pins import Pins, SourcePins
from objds.read.loading.source_cursor import SourceCursor


def cursor_of(
    items: Any, batch_size: int, tail: Tail, replacement: bool = False, weights: object = None
) -> Cursor:
    return SourceCursor(items, batch_size, tail, replacement, weights)


def pins_of(cursor: Any, lead: int = 0, lag: int = 0) -> Pins:
    return SourcePins(cursor, lead, lag)
