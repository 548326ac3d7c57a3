"""Planner: which stored bytes this node needs next. It has them fetched in that order, and kept until they are read.

It works on a thread of its own. The loop only says where it is, and waits until its next step is covered.
"""

import math
import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple

from objds.fetching.lookahead import Lookahead, Read, weakly
from objds.fetching.mapped import MappedShards
from objds.fetching.stats import BYTES, WAITED
from objds.fetching.storage import RowStorage
from objds.sampling.cursor import Cursor
from objds.sampling.sampler import Feed
from objds.sampling.shares import share_out
from objds.sampling.state import State

_EVERYTHING = sys.maxsize
# The ranks of a node share one cache, and drift apart by a few steps.
_DRIFT_STEPS = 2
# A dataset is fetched this many steps before a mix's schedule first draws on it.
_STEPS_BEFORE = 64
# If the first step needs more, its own rows are fetched by range.
_MOST_BYTES_FOR_A_START = 64 * 2**20
_ROOM_SECONDS, _POLL_SECONDS, _HURRIED_POLL_SECONDS = 1.0, 0.05, 0.005


def smallest_cache_limit(storages: Sequence[RowStorage]) -> int | None:
    """The smallest limit among the live users of these storages' caches."""
    by_cache = {one.options.cache.path: one for one in storages if not one.options.index}
    return min(filter(None, (one.cache().lease.smallest_limit() for one in by_cache.values())), default=None)


class _Status(NamedTuple):
    epoch: State | None
    covers: int
    due: int
    """The position at which the planner should advance again."""
    is_far: bool = False
    """Whether much is missing for the next step."""
    error: BaseException | None = None


class Planner:
    """Fetches ahead of one pass. Batches may be read up to `lead` steps beyond its position, or `lag` behind it."""

    def __init__(self, cursor: Cursor, reads: Sequence[Read], lead: int = 0, lag: int = 0) -> None:
        self._cursor, self._stride = cursor, cursor.stride
        self._reach = (1 + lead) * cursor.stride
        self._behind = (lag + _DRIFT_STEPS * (len(cursor.cluster.node_ranks) > 1)) * cursor.stride
        self._wakes: SimpleQueue[object] = SimpleQueue()
        self._news: SimpleQueue[None] = SimpleQueue()
        self._storages = {number: one.storage for number, one in enumerate(reads) if one.attributes}
        wake = weakly(self._note_arrival)  # A cycle would keep the datasets open.
        self._lookaheads = {number: Lookahead(reads[number], wake) for number in self._storages}
        self._pid = os.getpid()
        self._thread: threading.Thread | None = None
        self._status = _Status(None, 0, 0)
        self._is_settled = all(one.is_settled for one in self._lookaheads.values())
        self._seen_drop = MappedShards.last_drop
        self._is_released = self._is_awaited = self._has_waited = False

    @property
    def covers(self) -> int:
        """The first position whose rows may not have arrived yet."""
        return _EVERYTHING if self._is_settled or self._is_released else self._status.covers

    def advance(self, epoch: State, position: int) -> None:
        self._at, status = (epoch, position), self._status
        if self._seen_drop == MappedShards.last_drop and (
            self._is_settled
            or (status.epoch is epoch and position < min(status.due, status.covers - self._reach))
        ):
            return
        if self._thread is None and not self._is_released:
            self._thread = threading.Thread(target=self._work, name="objds-planner", daemon=True)
            self._thread.start()
        self._wakes.put(None)

    def wait(self, epoch: State, position: int) -> int:
        """Advance, and wait for the rows of the step that begins there. Gives the steps that can be read now."""
        self.advance(epoch, position)
        if self._is_settled:
            return _EVERYTHING
        if not self._is_covered(epoch, position):
            self._wait(epoch, position)
        self._has_waited = True
        return max(1, (min(self._status.covers, self._status.due + self._stride) - position) // self._stride)

    def release(self) -> None:
        """Safe in a finaliser, since it takes no lock."""
        if self._pid == os.getpid():
            self._is_released = True
            self._wakes.put(None)
            self._news.put(None)

    def _is_covered(self, epoch: State, position: int) -> bool:
        status = self._status
        is_covered = status.epoch is epoch and status.covers >= min(position + self._stride, epoch.rows)
        return is_covered or self._is_settled or self._is_released

    def _wait(self, epoch: State, position: int) -> None:
        """Wait for a step's parts. After a while, give up if ranged reads can serve the step instead."""
        storage, began = next(iter(self._storages.values())), time.monotonic()
        timeout, downloaded, moved_at = storage.options.timeout, -1.0, -math.inf
        self._is_awaited = True
        self._wakes.put(None)
        try:
            while not self._is_covered(epoch, position):
                if (error := self._status.error) is not None:
                    raise error
                waited = time.monotonic() - began
                if (self._status.is_far and not self._has_waited) or waited > 2 * timeout:
                    break
                if waited > _POLL_SECONDS:
                    before, downloaded = downloaded, self._downloaded()
                    moved_at = waited if 0 <= before < downloaded else moved_at
                    if moved_at > timeout / 4:
                        break
                    storage.files().bar.keep_up()
                with suppress(Empty):
                    self._news.get(timeout=_POLL_SECONDS)
        finally:
            self._is_awaited = False
            storage.stats.add(WAITED, time.monotonic() - began)

    def _downloaded(self) -> float:
        return sum(one.stats.total(BYTES) for one in self._storages.values())

    def _note_arrival(self) -> None:
        if self._is_awaited:
            self._wakes.put(None)

    def _work(self) -> None:
        self._due, self._covered = dict.fromkeys(self._lookaheads, 0), dict.fromkeys(self._lookaheads, 0)
        self._shares_change, self._room_checked = 0, -math.inf
        try:
            while True:
                while not self._wakes.empty():
                    self._wakes.get()
                if self._is_released:
                    break
                self._move(*self._at)
                if self._is_awaited:
                    self._news.put(None)
                with suppress(Empty):
                    self._wakes.get(timeout=self._pause())
        except BaseException as error:
            self._status, self._is_settled = _Status(None, 0, 0, error=error), False
            self._news.put(None)
        finally:
            for one in self._lookaheads.values():
                with suppress(OSError):  # The pins end with the lease anyway.
                    one.release()

    def _pause(self) -> float | None:
        everyone = self._lookaheads.values()
        if self._is_awaited and any(one.is_held_up for one in everyone):
            return _HURRIED_POLL_SECONDS
        return _POLL_SECONDS if any(one.is_pending for one in everyone) else None

    def _move(self, epoch: State, position: int) -> None:
        sampler, is_new, is_awaited = self._cursor.sampler, epoch is not self._status.epoch, self._is_awaited
        self._seen_drop, position = MappedShards.last_drop, min(position, epoch.rows - 1)
        lost = [number for number, one in self._lookaheads.items() if one.notice_drops()]
        active = {number: one for number, one in self._lookaheads.items() if not one.is_settled}
        self._is_settled &= not active
        if is_new and active:
            steps = self._cursor.steps(epoch)
            self._band = sampler.bands(epoch, steps)[steps.cluster.node]
        is_stale = time.monotonic() > self._room_checked + _ROOM_SECONDS
        if active and (is_new or lost or is_stale or position >= self._shares_change):
            self._divide(epoch, position, active, is_new or bool(lost))
        end = min(position + self._stride, epoch.rows)
        active = {number: one for number, one in active.items() if one.share}
        chosen = [
            number
            for number, one in active.items()
            if one.is_pending
            or self._due[number] <= position
            or self._covered[number] < position + self._reach
        ]
        feeds = [sampler.feed(epoch, position, number) for number in chosen]
        ends = [sampler.feed(epoch, end - 1, number) for number in chosen]
        is_far = False
        for number, feed, last in zip(chosen, feeds, ends, strict=True):
            rows = feed.epoch.rows
            stop = min(last.place + 1, rows) if last.epoch.epoch == feed.epoch.epoch else rows
            self._move_one(number, feed, position, stop)
            was_pending = active[number].is_pending
            covers = active[number].covers(stop, is_awaited)
            if was_pending and not active[number].is_pending:  # No arrival is left to prompt the next move.
                self._wakes.put(None)
            # A step may reach into the dataset's next pass, which is planned only once it has begun.
            reached = feed.position_of(min(max(covers, feed.place), rows))
            self._covered[number] = max(reached, end) if covers >= rows else reached
            is_far |= not self._has_waited and active[number].bytes_due(stop) > _MOST_BYTES_FOR_A_START
        numbers = [number for number, one in active.items() if not one.is_settled]
        covers = min((self._covered[one] for one in numbers), default=_EVERYTHING)
        due = min((self._due[one] for one in numbers), default=_EVERYTHING)
        self._is_settled = all(one.is_settled for one in self._lookaheads.values())
        change = _EVERYTHING if self._is_settled else max(self._shares_change, position + 1)
        self._status = _Status(epoch, covers, min(due, change), is_far)

    def _move_one(self, number: int, feed: Feed, position: int, stop: int) -> None:
        one, place = self._lookaheads[number], feed.place
        one.follow(feed, self._band)
        is_short = self._covered[number] < position + self._reach and not one.is_pending
        if self._due[number] <= position or is_short or one.wants_to_move:

            def step_of(later: int) -> float:
                return (position + max(later - place, 0) / one.share) / self._stride

            due = one.move(place - math.ceil(self._behind * one.share), place, stop, step_of)
            self._due[number] = max(feed.position_of(min(due, feed.epoch.rows)), position + 1)

    def _divide(self, epoch: State, position: int, active: dict[int, Lookahead], is_new: bool) -> None:
        """Choose the datasets to fetch, and divide the cache's room among them."""
        sampler, self._room_checked = self._cursor.sampler, time.monotonic()
        shares, self._shares_change = sampler.shares(epoch, position, _STEPS_BEFORE * self._stride)
        sharing: defaultdict[str | None, list[int]] = defaultdict(list)
        for number, one in active.items():
            if one.share and not shares[number]:
                one.release()
            if is_new or not one.share:
                self._due[number] = self._covered[number] = 0
            one.share = float(shares[number])
            if one.share:
                one.follow(sampler.feed(epoch, position, number), self._band)
                options = self._storages[number].options
                sharing[None if options.index else options.cache.path].append(number)
        for numbers in sharing.values():
            some = [active[number] for number in numbers]
            totals = [one.total for one in some]
            room = self._storages[numbers[0]].files().copies.room(sum(totals))
            if len(some) > 1 and sum(totals) > room:
                totals = share_out(
                    room, [one.share for one in some], [one.need for one in some], totals
                ).tolist()
            for one, budget in zip(some, totals, strict=True):
                one.budget = min(budget, room)
