"""Planner: which stored bytes this node needs next. It has the cache fetch them, and keep them until they are read."""

import math
import os
import sys
import threading
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from queue import Empty

import numpy as np

from objds.fetching.storage import RowStorage
from objds.prefetch import shielded
from objds.sampling.cursor import Cursor
from objds.sampling.residency import DRIFT_STEPS, Residency
from objds.sampling.sampler import Band, Feed
from objds.sampling.shares import share_out
from objds.sampling.state import State

_RELEASE_SECONDS = 2.0
# A dataset is fetched this many steps before a mix's schedule first draws on it.
_STEPS_BEFORE = 64


def smallest_cache_limit(storages: Sequence[RowStorage]) -> int | None:
    """The smallest limit among the live users of these storages' caches."""
    by_cache = {one.options.cache.path: one for one in storages if not one.options.index}
    return min(filter(None, (one.backend().cache_limit() for one in by_cache.values())), default=None)


class _Pins:
    """The shards that are pinned of one dataset."""

    def __init__(self, storage: RowStorage) -> None:
        self._backend, self._owner = storage.backend(), uuid.uuid4().hex
        self._epoch: tuple[State, Band] | None = None
        self.share = 0.0
        self.budget: int | None = None
        self.has_all = False
        """Whether every shard is pinned, for good."""
        self.covers = self.due = sys.maxsize

    @property
    def is_tight(self) -> bool:
        return self.budget is not None and self.budget < self.residency.touched

    def follow(self, feed: Feed, band: Band) -> None:
        if (epoch := (replace(feed.epoch, position=0), band)) != self._epoch:
            self._grouped, spans, sizes = feed.demand(band)
            at_hand = self._backend.holds(self._grouped.members())
            self.residency, self._epoch = Residency(spans, sizes, at_hand, self.share), epoch

    def move(self, feed: Feed, position: int, reach: int, behind: int, download: bool) -> None:
        reach, behind = math.ceil(reach * self.share), math.ceil(behind * self.share)
        held, covers, due = self.residency.at(feed.place, reach, behind, self.budget)
        shards = self._grouped.members(held)
        is_waiting = not (download or self._backend.holds(shards))
        self.has_all = due == sys.maxsize and len(held) == len(self._grouped.shards) and not is_waiting
        self._backend.keep_ahead(self._owner, shards.tolist(), download)
        self.covers = feed.position_of(min(covers, feed.epoch.rows)) if self.is_tight else sys.maxsize
        if self.has_all:
            self.due = sys.maxsize
        elif is_waiting:
            self.due = position + 1
        else:
            self.due = feed.position_of(max(min(due, feed.epoch.rows) - 1, feed.place)) + 1

    def release(self) -> None:
        self.has_all, self._epoch, self.covers, self.due = False, None, sys.maxsize, sys.maxsize
        self._backend.keep_ahead(self._owner, [])


class Planner:
    """Batches are read up to `lead` steps beyond the position that `advance` was given, or `lag` behind it."""

    def __init__(self, cursor: Cursor, storages: Sequence[RowStorage], lead: int = 0, lag: int = 0) -> None:
        self._cursor, self._storages = cursor, storages
        self._reach = (1 + lead) * cursor.stride
        self._behind = (lag + DRIFT_STEPS * (len(cursor.cluster.node_ranks) > 1)) * cursor.stride
        self._pins = {number: _Pins(one) for number, one in enumerate(storages) if not one.options.index}
        self._pid, self._lock = os.getpid(), threading.Lock()
        self._epoch: State | None = None
        self._limit: int | None = None
        self._shares_change = 0
        self._is_settled = self._is_released = not self._pins
        self.is_tight = False
        """Whether shards must make room for others within the epoch."""
        self.covers = self.due = sys.maxsize
        """The first position that may need a shard which isn't pinned, and that at which the pins should move."""

    def advance(self, epoch: State, position: int, download: bool = True) -> None:
        """Without `download`, missing shards are left to the next move, which is then due after one step."""
        if (
            not self._is_settled
            and (epoch is not self._epoch or position >= self.due)
            and position < epoch.rows
        ):
            shielded(partial(self._move, epoch, position, download))

    def release(self) -> None:
        if self._pid == os.getpid() and not self._is_released:
            with suppress(OSError, Empty):  # The pins end with the lease anyway.
                shielded(self._release, _RELEASE_SECONDS)

    def _release(self) -> None:
        with self._lock:
            self._is_released = True
            for pins in self._pins.values():
                if pins.share:
                    pins.release()

    def _move(self, epoch: State, position: int, download: bool) -> None:
        with self._lock:
            if self._is_released:  # A move can outlast the loop that was interrupted in it.
                return
            limit, sampler = smallest_cache_limit(self._storages), self._cursor.sampler
            if epoch is not self._epoch:
                self._band = sampler.bands(epoch, self._cursor.steps(epoch))[self._cursor.cluster.node]
            if epoch is not self._epoch or position >= self._shares_change or limit != self._limit:
                self._divide(epoch, position, limit)
            for number, pins in self._pins.items():
                if pins.due <= position:
                    pins.follow(feed := sampler.feed(epoch, position, number), self._band)
                    pins.move(feed, position, self._reach, self._behind, download)
            everyone = self._pins.values()
            self.covers = min(pins.covers for pins in everyone)
            self.due = min(self._shares_change, *(pins.due for pins in everyone))
            self._is_settled, self._epoch = all(pins.has_all for pins in everyone), epoch
            if self._is_settled:
                self.due = sys.maxsize

    def _divide(self, epoch: State, position: int, limit: int | None) -> None:
        """Choose the datasets to hold shards of, and their parts of the limit."""
        sampler, self._limit = self._cursor.sampler, limit
        shares, self._shares_change = sampler.shares(epoch, position, _STEPS_BEFORE * self._cursor.stride)
        drawn = []
        for number, pins in self._pins.items():
            if pins.share and not shares[number]:
                pins.release()
            pins.share, pins.budget = float(shares[number]), None
            if pins.share and (limit is not None or not pins.has_all):
                pins.follow(sampler.feed(epoch, position, number), self._band)
                pins.due = position
                drawn.append(pins)
        if limit is not None:
            needs, touched = [one.residency.need for one in drawn], [one.residency.touched for one in drawn]
            budgets = share_out(limit, [one.share for one in drawn], needs, touched)
            for pins, budget in zip(drawn, np.minimum(budgets, limit).tolist(), strict=True):
                pins.budget = budget
        self.is_tight = any(pins.is_tight for pins in drawn)
