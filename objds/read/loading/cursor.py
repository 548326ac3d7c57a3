"""Feeds one rank its batches of indices, epoch after epoch, and keeps the cache ahead of them."""

import os
import threading
import uuid
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

from objds.checks import whole_number
from objds.errors import ObjdsWarning
from objds.order.forecast import review
from objds.order.orders import Spans, make_order
from objds.order.permutation import Ints
from objds.order.residency import DRIFT_STEPS, Window
from objds.order.state import State, shuffle_mode
from objds.order.steps import Cluster, Steps

_RELEASE_SECONDS = 2.0
_LINGER_SECONDS = 3.0


class Feed:
    """Knows which epoch comes next, and how far the loop has come in this one.

    `view` is an `objds.read.items.view.View`, or anything with its `grouped()`, `digest` and `source`.
    Call `place` before `begin`.
    """

    def __init__(
        self, view: Any, batch_size: int, shuffle: object, seed: int, lanes: int, drop_last: bool
    ) -> None:
        self.source = view.source
        self.grouped = view.grouped()
        self.batch_size = whole_number("batch_size", batch_size)
        self.drop_last = bool(drop_last)
        self.cluster = Cluster()
        snapshot = self.source.snapshot
        self.upcoming = State(
            dataset_id=snapshot.dataset_id,
            version=snapshot.version,
            content=snapshot.content,
            view=view.digest,
            rows=len(view),
            shuffle=shuffle_mode(shuffle),
            seed=whole_number("seed", seed, -(2**63), 2**64 - 1),
            lanes=whole_number("lanes", lanes),
        )
        # The pass's first state and its position. Not the pass itself: a cycle would keep downloads going.
        self.running: tuple[State, int] | None = None
        self.finished: Epoch | None = None
        self._reviewed: object = None
        self._warned: set[str] = set()

    @property
    def sizes(self) -> Ints:
        """The bytes that each of the view's shards takes in the cache."""
        sizes: Ints = self.source.cached_sizes[self.grouped.shards]
        return sizes * (not self.source.options.index)

    def place(self, cluster: Cluster) -> None:
        """Take this place in a cluster, refusing a cache that is too small for it."""
        state, limit = self.upcoming, self.source.cache_limit()
        plan = (cluster.nodes, state.seed, state.lanes, limit)
        if plan != self._reviewed:
            advice = review(self.grouped.ends, self.sizes, state, self.batch_size, cluster, limit)
            self._reviewed = plan
            if advice:
                self.warn_once(advice)
        self.cluster = cluster

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, ObjdsWarning, stacklevel=4)

    def steps(self, world_size: int) -> int:
        """The length of a whole epoch."""
        full, left = divmod(self.upcoming.rows, self.batch_size * world_size)
        return full + bool(left and not self.drop_last)

    def begin(self, pad: bool = False, lead: int = 0, lag: int = 0) -> "Epoch":
        """The next epoch, or the rest of a loaded one.

        Batches are read up to `lead` steps before the loop's turn to `advance` past them, or `lag` after.
        """
        if self.finished is not None:
            self.finished.release()
        return Epoch(self, pad, lead, lag)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next epoch. Naming the epoch of a state just loaded keeps its position."""
        epoch = whole_number("epoch", epoch, least=0)
        if epoch != self.upcoming.epoch:
            self.upcoming = replace(self.upcoming, epoch=epoch, position=0)
        self.running = None

    def state_dict(self) -> dict[str, Any]:
        if self.running is None:
            return self.upcoming.to_dict()
        first, position = self.running
        return replace(first, position=min(position, first.rows)).to_dict()

    def load_state_dict(self, state_dict: object) -> None:
        saved, own = State.from_dict(state_dict), self.upcoming
        own.check_resumes(saved)
        if saved.shuffle != "none" and (saved.seed, saved.lanes) != (own.seed, own.lanes):
            self.warn_once(
                f"Resuming with the state's seed={saved.seed} and lanes={saved.lanes}, in place of "
                f"seed={own.seed} and lanes={own.lanes}. To change them, start an epoch with set_epoch() "
                "instead of loading a state."
            )
        self.upcoming = replace(saved, version=own.version)
        self.running = None


class Epoch:
    """One pass. `batches` may run ahead of the loop, which calls `advance` for each batch that it takes."""

    def __init__(self, feed: Feed, pad: bool, lead: int, lag: int) -> None:
        self._feed = feed
        self._pad = pad
        self._lag = lag
        self._first = first = feed.upcoming
        self._order = order = make_order(
            feed.grouped.ends, first.shuffle, first.seed, first.epoch, first.lanes
        )
        self._steps = steps = Steps(
            first.rows, first.position, feed.batch_size, feed.cluster, order.lanes, feed.drop_last
        )
        self._position = first.position
        self._reach = (1 + lead) * steps.stride
        self._behind = (lag + DRIFT_STEPS * (len(feed.cluster.node_ranks) > 1)) * steps.stride
        self._owner = uuid.uuid4().hex
        self._holder: int | None = None
        self._move_at = self._covered = 0
        self.left = len(steps)
        self.last_length, self.last_real = steps.last_batch(pad)
        if self.left:
            spans = order.spans(steps.bands()[feed.cluster.node])
            if first.shuffle == "none":
                spans = Spans(spans.shard, feed.grouped.items(spans.first), feed.grouped.items(spans.last))
            self._window = Window(spans, feed.sizes)
            self._move_window()

    @property
    def outdated(self) -> bool:
        """Whether another epoch or state was chosen before this pass gave its first batch."""
        return self._position == self._first.position and self._feed.upcoming != self._first

    @property
    def readable(self) -> int:
        """How many of the batches may be read by now: those that the window covers, and always the next."""
        return max(self._covered, len(self._steps) - self.left + 1)

    def batches(self) -> Iterator[Ints]:
        """The dataset's indices for each of this rank's steps."""
        return chain.from_iterable(self.blocks())

    def blocks(self) -> Iterator[Ints]:
        """The same for several steps at a time, a line each."""
        for positions, _ in self._steps.blocks(self._pad):
            indices = positions
            if self._first.shuffle != "none":
                rows = self._order.rows(positions.ravel())
                indices = self._feed.grouped.items(rows).reshape(positions.shape)
            yield indices

    def advance(self) -> None:
        """Count one more batch as consumed."""
        if self._position == self._first.position:
            self._leave_behind()
        self._position += self._steps.stride
        self._feed.running = self._first, self._position
        self.left -= 1
        if not self.left and not self._lag:
            self.release()
        elif self._position >= self._move_at:
            self._move_window()
        if not (self.left or self.last_real or self._pad):
            self._feed.warn_once(
                f"The last step has no row left for rank {self._feed.cluster.rank}, which repeats one. "
                "Use with_mask=True to count each row once, or drop_last=True."
            )

    def finish(self) -> None:
        """The loop has seen the end of the epoch."""
        if self._position == self._first.position:
            self._leave_behind()
        self._feed.running = None
        if self._lag:  # Workers may still be on the last batches, and nothing tells when they are done.
            self._feed.finished = self
            timer = threading.Timer(_LINGER_SECONDS, self.release)
            timer.daemon = True
            timer.start()

    def release(self) -> None:
        """Let the cache evict this epoch's shards."""
        if self._holder == os.getpid():
            self._holder = None
            with suppress(OSError):  # The pins end with the lease anyway.
                self._feed.source.keep_ahead(self._owner, [])

    def abandon(self) -> None:
        """`release` for finalisers, which may run while this very thread holds the cache's lock."""
        if self._holder == os.getpid():
            with suppress(RuntimeError):  # The interpreter is ending, and the pins with it.
                thread = threading.Thread(target=self.release, name="objds-release", daemon=True)
                thread.start()
                thread.join(_RELEASE_SECONDS)

    def _leave_behind(self) -> None:
        self._feed.upcoming = replace(self._first, epoch=self._first.epoch + 1, position=0)

    def _move_window(self) -> None:
        source = self._feed.source
        held, covers, self._move_at = self._window.at(
            self._position, self._reach, self._behind, source.cache_limit()
        )
        self._covered = (covers - self._first.position) // self._steps.stride
        self._holder = os.getpid()
        source.keep_ahead(self._owner, self._feed.grouped.shards[held].tolist())
