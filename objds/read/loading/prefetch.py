"""Reads a stream's batches on a thread, ahead of the loop."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

import numpy as np

from objds.order.state import State
from objds.read.loading.draws import Draws, Holder, Part
from objds.threads import DaemonPool

_READS_AHEAD = 2
_PARTING_SECONDS = 1.0

Values = list[Any]
"""For each attribute an array of rows, or a list where they differ in size."""


class Ahead:
    """Gives `steps` batches at a time, end to end, with their mask."""

    def __init__(self, read: Callable[[np.ndarray], Values], draws: Draws, start: State, steps: int) -> None:
        self._read, self._view, self._steps = read, draws.view, steps
        self._batches, self._holder = draws.batches(start), Holder(draws, start)
        self._pool, self._pid = DaemonPool(1, "stream"), os.getpid()
        self._coming: deque[Future[tuple[Values, np.ndarray]]] = deque()

    def take(self) -> tuple[Values, np.ndarray]:
        while len(self._coming) <= _READS_AHEAD:
            self._coming.append(self._pool.submit(self._next))
        # Every read ends by itself, within the store's timeout of its last progress.
        return self._coming.popleft().result()

    def stop(self, patient: bool = False) -> None:
        """The shards are let go on the thread: the collector may call this while the cache's lock is held."""
        if os.getpid() == self._pid:
            while self._coming:
                self._coming.pop().cancel()
            with suppress(RuntimeError):  # The interpreter is ending, and the pins with it.
                wait([self._pool.submit(self._holder.release)], _PARTING_SECONDS * patient)

    def _next(self) -> tuple[Values, np.ndarray]:
        parts = [part for batch in itertools.islice(self._batches, self._steps) for part in batch]
        rows = self._view.global_rows(np.concatenate([part.indices for part in parts]))
        mask, start = np.ones(len(rows), bool), 0
        for part in parts:
            mask[start + part.real : start + len(part.indices)] = False
            start += len(part.indices)
        ordered = np.sort(rows)
        if (ordered[1:] != ordered[:-1]).all():
            return self._fetch(rows, np.arange(len(rows)), parts), mask
        _, firsts, which = np.unique(rows, return_index=True, return_inverse=True)
        places = np.sort(firsts)
        values, picks = self._fetch(rows[places], places, parts), places.searchsorted(firsts)[which]
        return [
            [column[pick] for pick in picks.tolist()] if isinstance(column, list) else column[picks]
            for column in values
        ], mask

    def _fetch(self, rows: np.ndarray, places: np.ndarray, parts: Sequence[Part]) -> Values:
        """`places` tells where each row is first drawn. A superbatch may span more shards than the cache holds."""
        pieces, done, drawn = [], 0, 0
        for part in parts:
            if self._holder.is_due(part):
                if (due := int(places.searchsorted(drawn))) > done:
                    pieces.append(self._read(rows[done:due]))
                    done = due
                self._holder.move_to(part)
            drawn += len(part.indices)
        if done < len(rows):
            pieces.append(self._read(rows[done:]))
        if len(pieces) == 1:
            return pieces[0]
        return [
            list(itertools.chain(*columns)) if isinstance(columns[0], list) else np.concatenate(columns)
            for columns in zip(*pieces, strict=True)
        ]
