"""The one iterator: a pass over a loader or a sampler, or a stream, which is a pass without an end."""

import os
import sys
import weakref
from collections.abc import Iterator
from contextlib import ExitStack
from time import perf_counter
from typing import Generic, Self, TypeVar

from objds.errors import stopped_early
from objds.fetching.lookahead import Read
from objds.fetching.planner import Planner
from objds.loading.epochs import Progress
from objds.locks import release_abandoned
from objds.process import PerProcess
from objds.sampling.cursor import Block
from objds.sampling.state import State

T = TypeVar("T")


class Pass(Generic[T]):
    """An iterator whose state counts each batch in the same instant that it hands the batch over.

    After an error, an interrupt, a fork or a jump, all that was reading ahead is dropped, and made anew from the state.
    """

    _steps_at_once = 1
    _lead = _lag = 0
    """How many steps are read beyond the planner's position, and behind it."""
    _is_keyed = _reads_here = True
    _lingers = False
    """Whether others may still read the last batches once the pass has ended."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._intact: PerProcess[bool] = PerProcess()
        self.has_ended = self._under_way = False
        self._closer: weakref.finalize[..., Pass[T]] | None = None
        self._position = self._end = self._stride = self._following = 0
        self._own_revision, self._returned = object(), 0.0
        self._seen_revision: object = None
        self._begin()

    def _open(
        self, first: State, blocks: Iterator[Block], planner: Planner, cleanup: ExitStack
    ) -> Iterator[T]:
        """The batches of these blocks, which begin at `first`."""
        raise NotImplementedError

    def _prepare(self) -> None:
        """A hook that is called before a pass starts from `upcoming`."""

    def _drop_readers(self) -> None:
        """Called after a failed read, which may have harmed what outlives a pass."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        progress, intact, began = self._progress, self._intact, perf_counter()
        if self.has_ended or not intact.value or progress.revision is not self._seen_revision:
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
        if position >= self._end:
            progress.note_last_step(self._first)
            if not self._lingers:
                self._planner.release()
        timings, now = progress.timings, perf_counter()
        timings.in_loop += began - (self._returned or began)
        timings.waited += now - began
        self._returned = now
        # Python checks for signals at calls and loops, so none can come between here and the return.
        self._position, self._under_way, intact.value = position, True, True
        progress.running, progress.following, progress.is_jumping = (
            (self._first, position),
            self._following,
            False,
        )
        progress.revision = self._seen_revision = self._own_revision
        return batch

    def close(self) -> None:
        self._intact.value = False
        if self._closer is not None:
            self._closer()
        self._batches: Iterator[T] = iter(())

    def _catch_up(self) -> None:
        progress = self._progress
        if self.has_ended:
            raise StopIteration
        release_abandoned()
        if progress.revision is not self._seen_revision:
            if progress.is_jumping or not self._under_way:
                return self._begin()
            self._following = progress.upcoming.epoch if progress.running is None else progress.following
            self._seen_revision = progress.revision
        if not self._intact.value:
            self._start(progress.state_at(self._first, self._position))

    def _begin(self) -> None:
        progress = self._progress
        self._seen_revision, self._under_way = None, False
        progress.prepare()
        self._prepare()
        self._following = progress.upcoming.epoch + 1
        self._start(progress.upcoming)
        self._seen_revision = progress.revision

    def _start(self, first: State) -> None:
        self.close()
        progress, cursor, cleanup = self._progress, self._progress.cursor, ExitStack()
        self._closer = weakref.finalize(self, _close, os.getpid(), cleanup)
        if progress.is_endless:
            first, end = cursor.after(first, 0), sys.maxsize
            blocks = cursor.endless(first, self._is_keyed)
        else:
            end = first.position + cursor.count(first.rows - first.position, cursor.stride) * cursor.stride
            blocks = cursor.blocks(first, self._is_keyed)
        self._first, self._position, self._end = first, first.position, end
        self._stride = cursor.stride * self._steps_at_once
        if first.position < end:
            self._planner = planner = Planner(
                cursor, self._planned(progress.source.reads, first), self._lead, self._lag
            )
            cleanup.callback(planner.release)
            planner.advance(first, first.position)
            self._batches = self._open(first, blocks, planner, cleanup)
        self._intact.value = True

    def _planned(self, reads: list[Read], first: State) -> list[Read]:
        """The reads to plan.

        Index mode's bytes stay in this process, so they are planned only if it does the reading.
        """
        has_own_lanes = (
            first.shuffle == "lanes"
            and first.order_version > 2
            and not self._progress.cursor.sampler.is_shared
        )
        if self._reads_here and (has_own_lanes or self._progress.cursor.cluster.world_size == 1):
            return reads
        return [one if one.storage.is_shared else one._replace(attributes=()) for one in reads]

    def _finish(self) -> None:
        if not self._lingers:
            self.close()
        self._progress.finish(self._first, self._following)
        self.has_ended = True


def _close(pid: int, cleanup: ExitStack) -> None:
    if pid == os.getpid():
        cleanup.close()
