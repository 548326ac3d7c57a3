"""One iteration over a loader or a sampler."""

import operator
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Generic, Self, TypeVar

from objds.errors import stopped_early
from objds.loading.cursors import pins_of
from objds.loading.epochs import Epochs
from objds.locks import release_abandoned
from objds.prefetch import shielded
from objds.process import PerProcess
from objds.sampling.state import State

T = TypeVar("T")


class Pass(Generic[T]):
    """Gives the rest of an epoch. A batch counts in the same instant that it is handed over.

    After an error, an interrupt, a fork or a jump, all that was reading ahead is dropped, and made anew from the
    state. Batches are read up to `lead` steps before they are handed over, or `lag` after.
    """

    def __init__(self, epochs: Epochs, lead: int = 0, lag: int = 0) -> None:
        self._epochs, self._lead, self._lag = epochs, lead, lag
        self._intact: PerProcess[bool] = PerProcess()
        self._ended = self._under_way = False
        self._closer: weakref.finalize[..., Pass[T]] | None = None
        self._position = self._end = self._stride = self._due = 0
        self._following = epochs.upcoming
        self._upcoming: State | None = None
        """What this pass last saw of `epochs.upcoming`."""
        # A thread for each call would be a large share of a short epoch, and iter() may simply fail.
        self._guarded: Callable[[Callable[[], None]], None] = operator.call
        self._begin()
        self._guarded = shielded

    def _open(self, first: State, readable: int, cleanup: ExitStack) -> Iterator[T]:
        """The batches from `first` on. The cache holds the shards of the first `readable`."""
        raise NotImplementedError

    def _prepare(self) -> None:
        """Called before `upcoming` is taken up."""

    def _drop_readers(self) -> None:
        """Called after a failed read, which may have harmed what outlives a pass."""

    def _allow(self, taken: int, readable: int) -> None:
        """Of the batches since `_open`, so many are handed over, and so many may be read by now."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        epochs, intact = self._epochs, self._intact
        if self._ended or not intact.value or epochs.upcoming is not self._upcoming:
            self._catch_up()
        if self._position >= self._end:
            self._finish()
            raise StopIteration
        intact.value = False
        try:
            batch = next(self._batches)
        except BaseException as error:
            release_abandoned()
            self._drop_readers()
            if isinstance(error, StopIteration):
                raise stopped_early("A collate_fn, or the dataset's own code,") from error
            raise
        position = self._position + self._stride
        if position >= self._due:
            self._move_pins(position)
        first, following = self._first, self._following
        # Python checks for signals at calls and loops, so none can come between here and the return.
        self._position, self._under_way, intact.value = position, True, True
        epochs.running, epochs.upcoming, self._upcoming = (first, position), following, following
        return batch

    def close(self) -> None:
        self._intact.value = False
        if self._closer is not None:
            self._closer()
        self._batches: Iterator[T] = iter(())

    def _catch_up(self) -> None:
        epochs = self._epochs
        if self._ended:
            raise StopIteration
        release_abandoned()
        if epochs.upcoming is not self._upcoming:
            if epochs.is_jumping or not self._under_way:
                return self._begin()
            self._following, self._upcoming = epochs.upcoming, epochs.upcoming
        if not self._intact.value:
            self._start(replace(self._first, position=min(self._position, self._first.rows)))

    def _begin(self) -> None:
        self._upcoming, self._under_way = None, False
        self._prepare()
        first = self._epochs.upcoming
        self._following = self._epochs.cursor.epoch(first, first.epoch + 1)
        self._start(first)
        self._upcoming = first

    def _start(self, first: State) -> None:
        self.close()
        cursor, cleanup = self._epochs.cursor, ExitStack()
        self._closer = weakref.finalize(self, _close, os.getpid(), cleanup)
        self._first, self._position, self._stride = first, first.position, cursor.stride
        self._end = first.position + cursor.count(first.rows - first.position, cursor.stride) * cursor.stride
        if self._position < self._end:
            self._pins = pins_of(cursor, self._lead, self._lag)
            cleanup.callback(self._pins.release)
            # The first batch's small requests would queue behind downloads.
            move = partial(self._pins.move_to, first, first.position, download=False)
            self._guarded(move)
            self._batches = self._open(first, self._readable(first.position), cleanup)
            self._move_pins(first.position)
        self._intact.value = True

    def _move_pins(self, position: int) -> None:
        first, pins, cursor = self._first, self._pins, self._epochs.cursor
        if position >= self._end:
            if cursor.tail == "short" and not cursor.steps(first).last_batch(pad=False)[1]:
                self._epochs.warn_once(
                    f"The last step has no row left for rank {cursor.cluster.rank}, which repeats one. "
                    "Use with_mask=True to count each row once, or drop_last=True."
                )
            if not self._lag:
                pins.release()
            return
        if position > first.position and pins.is_due(first, position):
            shielded(partial(pins.move_to, first, position))
        self._allow((position - first.position) // self._stride, self._readable(position))
        held_back_from = pins.covers - (1 + self._lead) * self._stride if self._lead else self._end
        self._due = min(pins.due, held_back_from, self._end)

    def _readable(self, position: int) -> int:
        """The next batch always is, even if the cache has no room for all its shards."""
        return (max(self._pins.covers, position + self._stride) - self._first.position) // self._stride

    def _finish(self) -> None:
        if not self._lag:  # Else another loader's workers may still be on the last batches.
            self.close()
        self._ended, self._epochs.upcoming, self._epochs.running = True, self._following, None


def _close(pid: int, cleanup: ExitStack) -> None:
    if pid == os.getpid():
        cleanup.close()
