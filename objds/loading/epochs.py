"""Where a loader or a stream is: which epoch comes next, and how far the loop has come in this one."""

import warnings
from dataclasses import replace
from functools import partial
from typing import Any

from objds.checks import whole_number
from objds.errors import ConfigError, ObjdsWarning, RowIndexError
from objds.fetching.planner import smallest_cache_limit
from objds.loading.source import Source
from objds.loading.stages.context import Context
from objds.loading.timings import Timings
from objds.prefetch import shielded
from objds.ranks import Cluster, RankFinder
from objds.sampling.cursor import Cursor
from objds.sampling.permutation import Ints
from objds.sampling.state import State


class Progress:
    """The state of an endless iteration. An iterator updates it as it hands over each batch."""

    is_endless = True

    def __init__(self, source: Source, cursor: Cursor, first: State) -> None:
        self.source, self.cursor = source, cursor
        self.timings = Timings()
        self.upcoming = first
        """The state at which the next pass begins. While one is running, `prepare` brings it up to date."""
        # Not the iterator itself: a cycle would keep downloads going.
        self.running: tuple[State, int] | None = None
        """The first state of the pass that handed over the latest batch, and its position."""
        self.following = 0
        """The number of the epoch after that pass."""
        self.is_jumping = False
        """Whether `upcoming` was set by a load or a skip, and no pass has started from it yet."""
        self.revision = object()
        """Replaced with each change that an iterator has to notice."""

    @property
    def state(self) -> State:
        return self.upcoming if self.running is None else self.state_at(*self.running)

    def state_at(self, first: State, position: int) -> State:
        """The state at `position` of a pass that began at `first`."""
        return self.cursor.after(first, (position - first.position) // self.cursor.stride)

    def prepare(self) -> None:
        """Called before a pass takes up `upcoming`."""
        self.upcoming = self.state

    def jump_to(self, state: State) -> None:
        self.upcoming, self.running, self.is_jumping, self.revision = state, None, True, object()

    def note_last_step(self, first: State) -> None:
        """Called as a pass hands over its last batch."""

    def finish(self, first: State, following: int) -> None:
        """Called when a pass has ended."""


class Epochs(Progress):
    """The progress of a loader, whose every pass is one epoch."""

    is_endless = False
    counts_repeats = True
    """Whether the loop takes a row that only fills a rank's last step for a real one."""

    def __init__(
        self, source: Source, cursor: Cursor, first: State, placement: RankFinder, is_shuffle_chosen: bool
    ) -> None:
        """`is_shuffle_chosen` says that the user passed `lanes` or `shuffle_shards`."""
        super().__init__(source, cursor, first)
        self.placement, self._is_shuffle_chosen = placement, is_shuffle_chosen
        self._reviewed: object = None
        self._warned: set[str] = set()
        if cluster := placement.guess():
            self.place(cluster)

    def state_at(self, first: State, position: int) -> State:
        return replace(first, position=min(position, first.rows))

    def state_dict(self) -> dict[str, Any]:
        return self.cursor.sampler.saved(self.state)

    def prepare(self) -> None:
        if self.running is not None:
            self.upcoming = self._after(self.state, self.following)

    def note_last_step(self, first: State) -> None:
        cursor = self.cursor
        if (
            self.counts_repeats
            and cursor.tail == "short"
            and not cursor.steps(first).last_batch(pad=False)[1]
        ):
            self.warn_once(
                f"The last step has no row left for rank {cursor.cluster.rank}, which repeats one. "
                "Use with_mask=True to count each row once, or drop_last=True."
            )

    def finish(self, first: State, following: int) -> None:
        self.upcoming, self.running = self._after(first, following, is_finished=True), None
        self.is_jumping, self.revision = False, object()

    def place(self, cluster: Cluster) -> None:
        """Set this rank's place in the cluster, and refuse a cache that is too small for it."""
        self.cursor.cluster = cluster
        state, limit = self.upcoming, self._cache_limit()
        plan = (cluster.nodes, replace(state, epoch=0, position=0), limit)
        if plan != self._reviewed:
            advice = self.cursor.review(state, limit)
            self._reviewed = plan
            if advice:
                self.warn_once(advice)

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, ObjdsWarning, stacklevel=4)

    def set_epoch(self, epoch: int) -> None:
        epoch, state = whole_number("epoch", epoch, least=0), self.state
        if self.running is not None or epoch != state.epoch:
            left = self._abandoned(state) if epoch > state.epoch else state
            self.upcoming, self.running, self.revision = (
                self._sized_cursor().epoch(left, epoch),
                None,
                object(),
            )

    def load(self, state_dict: object) -> None:
        own = self.upcoming
        saved = self.cursor.sampler.loaded(state_dict, own)
        own.require_shuffle(saved)
        differing = [f"seed={saved.seed}"] * (saved.seed != own.seed)
        shuffles = [(one.lanes, one.shuffle_shards, one.piece) for one in (saved, own)]
        if (
            self._is_shuffle_chosen
            and saved.order_version == own.order_version
            and saved.version == own.version  # Other shards give the same arguments another width.
            and shuffles[0] != shuffles[1]
        ):
            differing += ["lanes", "shuffle_shards"]
        if saved.shuffle != "none" and differing:
            self.warn_once(
                f"Resuming with the state's {' and '.join(differing)}, in place of this loader's. To change that, "
                "start an epoch with set_epoch() instead of loading a state."
            )
        self.jump_to(saved)

    def skip(self, steps: int) -> None:
        """Jump to the state that taking `steps` more batches would give."""
        cursor, state = self._sized_cursor(), self.state
        if whole_number("steps", steps, least=0):
            if not cursor.count(cursor.sampler.length, cursor.stride):
                raise RowIndexError("The loader has no steps to skip.")
            last = cursor.after(state, steps - 1)
            self.jump_to(replace(last, position=min(last.position + cursor.stride, last.rows)))

    def rows_at(self, step: int, epoch: int | None) -> Ints:
        cursor, state = self._sized_cursor(), self.upcoming if self.running is None else self.running[0]
        if epoch is not None and whole_number("epoch", epoch, least=0) != state.epoch:
            state = cursor.epoch(state, epoch)
        # After a resume with another batch size, steps no longer begin at multiples of it.
        start = state.position % cursor.stride if state.position < state.rows else 0
        steps = cursor.count(state.rows - start, cursor.stride)
        if whole_number("step", step, least=0) >= steps:
            raise RowIndexError(f"Step {step:,} is out of range for an epoch of {steps:,} steps.")
        block = cursor.whole_step(replace(state, position=start + step * cursor.stride))
        if block.formers is not None and any(one is not None for one in block.formers):
            raise ConfigError(
                "This epoch began before a takedown, so its packs are those of an earlier version, and have no "
                "indices in this one. Ask for a later epoch."
            )
        return self.source.global_rows(block.items, Context(block.keys))

    def _after(self, state: State, following: int, is_finished: bool = False) -> State:
        """The start of the epoch `following`, which goes on from this one even if its number lies further on."""
        if following > state.epoch:
            state = replace(state if is_finished else self._abandoned(state), epoch=following - 1)
        return self.cursor.epoch(state, following)

    def _abandoned(self, state: State) -> State:
        return self.cursor.sampler.abandoned(state) if 0 < state.position < state.rows else state

    def _cache_limit(self) -> int | None:
        look_up = partial(smallest_cache_limit, self.source.storages)
        return shielded(look_up) if self.is_jumping else look_up()  # A jump may be taken inside next().

    def _sized_cursor(self) -> Cursor:
        """The cursor, with the right world size.

        The nodes may be unknown before a pass, but steps don't depend on them.
        """
        if self.cursor.cluster.world_size != self.placement.world_size:
            self.cursor.cluster = Cluster(0, (self.placement.world_size,))
        return self.cursor
