"""Reads a stream's batches, several at a time, fetching a row once however often it is drawn."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from objds.format.arrays import Column
from objds.order.state import State
from objds.read.columns import joined, taken
from objds.read.loading.cursor import Cursor, Part
from objds.read.loading.pins import Pins
from objds.read.rows import Rows


class Superbatches:
    def __init__(self, reader: Rows, cursor: Cursor, start: State, steps: int) -> None:
        self._reader, self._steps = reader, steps
        self._batches, self.pins = cursor.endless(start), Pins(cursor)
        self._has_read = False

    def read_next(self) -> tuple[list[Any], np.ndarray]:
        """The next `steps` batches, end to end, with their mask."""
        parts = [part for batch in itertools.islice(self._batches, self._steps) for part in batch]
        rows = self._reader.view.global_rows(np.concatenate([part.indices for part in parts]))
        mask, start = np.ones(len(rows), bool), 0
        for part in parts:
            mask[start + part.real : start + len(part.indices)] = False
            start += len(part.indices)
        ordered = np.sort(rows)
        if (ordered[1:] != ordered[:-1]).all():
            return self._reader._values(self._fetch(rows, np.arange(len(rows)), parts), rows), mask
        _, firsts, which = np.unique(rows, return_index=True, return_inverse=True)
        places = np.sort(firsts)
        columns, picks = self._fetch(rows[places], places, parts), places.searchsorted(firsts)[which]
        return self._reader._values([taken(column, picks) for column in columns], rows), mask

    def _fetch(self, rows: np.ndarray, places: np.ndarray, parts: Sequence[Part]) -> list[Column]:
        """`places` tells where each row is first drawn. A superbatch may span more shards than the cache holds."""
        pieces, done, drawn = [], 0, 0
        for part in parts:
            if self.pins.is_due(part.epoch, part.position):
                if (due := int(places.searchsorted(drawn))) > done:
                    pieces.append(self._reader._read(rows[done:due]))
                    done = due
                self.pins.move_to(part.epoch, part.position, download=self._has_read or done > 0)
            drawn += len(part.indices)
        if done < len(rows):
            pieces.append(self._reader._read(rows[done:]))
        self._has_read = True
        return pieces[0] if len(pieces) == 1 else list(map(joined, zip(*pieces, strict=True)))
