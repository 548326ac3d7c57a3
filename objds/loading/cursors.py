"""The cursor, and the pins, for each kind of items."""

from typing import Any

from objds.errors import ConfigError
from objds.loading.cursor import Cursor, Tail
from objds.loading.mix_cursor import MixCursor
from objds.loading.mix_pins import MixPins
from objds.loading.pins import Pins, SourcePins
from objds.loading.source_cursor import SourceCursor
from objds.views.mixed import MixedItems


def cursor_of(
    items: Any, batch_size: int, tail: Tail, replacement: bool = False, weights: object = None
) -> Cursor:
    if not isinstance(items, MixedItems):
        return SourceCursor(items, batch_size, tail, replacement, weights)
    if weights is not None:
        raise ConfigError(
            "weights= is for the rows of one dataset. Give a mix's weights to Mix(), by source."
        )
    return MixCursor(items, batch_size, tail, replacement)


def pins_of(cursor: Any, lead: int = 0, lag: int = 0) -> Pins:
    return (MixPins if isinstance(cursor, MixCursor) else SourcePins)(cursor, lead, lag)
