"""Reads a stream's batches, several at a time, fetching a row once however often it is drawn."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from objds.format.arrays import Column
from objds.format.columns import joined, taken
from objds.loading.cursor import Cursor, Part
from objds.loading.cursors import pins_of
from objds.loading.stages.context import Context, row_keys
from objds.loading.streamable import Streamable
from objds.sampling.state import State


class Superbatches:
    def __init__(self, reader: Streamable, cursor: Cursor, start: State, steps: int, keyed: bool) -> None:
        self._reader, self._steps, self._keyed = reader, steps, keyed
        self._batches, self.pins = cursor.endless(start), pins_of(cursor)
        self._has_read = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Callable[[], tuple[list[Any], np.ndarray, Context]]:
        """Fetches the next `steps` batches, and gives a call that decodes them: end to end, with their mask."""
        parts = [part for batch in itertools.islice(self._batches, self._steps) for part in batch]
        rows = self._reader.view.global_rows(np.concatenate([part.indices for part in parts]))
        mask, start = np.ones(len(rows), bool), 0
        for part in parts:
            mask[start + part.real : start + len(part.indices)] = False
            start += len(part.indices)
        reader, columns = self._reader, self._fetch_once(rows, parts)
        keys = [row_keys(one.epoch.seed, one.epoch.epoch, one.positions) for one in parts if self._keyed]
        context = Context(np.concatenate(keys) if keys else None)
        return lambda: (reader._values(columns, rows, context), mask, context)

    def _fetch_once(self, rows: np.ndarray, parts: Sequence[Part]) -> list[Column]:
        ordered = np.sort(rows)
        if (ordered[1:] != ordered[:-1]).all():
            return self._fetch(rows, np.arange(len(rows)), parts)
        _, firsts, which = np.unique(rows, return_index=True, return_inverse=True)
        places = np.sort(firsts)
        columns, picks = self._fetch(rows[places], places, parts), places.searchsorted(firsts)[which]
        return [taken(column, picks) for column in columns]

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
