"""Where a loader is: which epoch comes next, and how far the loop has come in this one."""

import warnings
from dataclasses import replace

from objds.checks import whole_number
from objds.errors import ObjdsWarning, RowIndexError
from objds.loading.cursor import Cursor
from objds.prefetch import shielded
from objds.ranks import Cluster, Placement
from objds.sampling.permutation import Ints
from objds.sampling.state import State


class Epochs:
    def __init__(self, cursor: Cursor, first: State, placement: Placement, may_narrow: bool) -> None:
        """`may_narrow` says that the first state's `shuffle_shards` is only the default."""
        self.cursor, self.upcoming, self.placement = cursor, first, placement
        self._is_mix_chosen = not may_narrow
        self.may_narrow = may_narrow and first.shuffle_shards is not None
        # A pass's first state and its position. Not the pass itself: a cycle would keep downloads going.
        self.running: tuple[State, int] | None = None
        self._jump: State | None = None
        self._reviewed: object = None
        self._warned: set[str] = set()
        if cluster := placement.guess():
            if cluster.world_size == 1 or placement.is_whole_group:
                self.narrow()
            self.place(cluster)

    @property
    def state(self) -> State:
        if self.running is None:
            return self.upcoming
        first, position = self.running
        return replace(first, position=min(position, first.rows))

    @property
    def is_jumping(self) -> bool:
        """Whether `upcoming` was loaded or skipped to, and no pass has gone on from it yet."""
        return self.upcoming is self._jump

    def narrow(self, most: int | None = None) -> None:
        """Mix no more shards than this, or than fit beside the cache's other readers. All ranks must do the same."""
        state, cursor = self.upcoming, self.cursor
        if self.may_narrow and state.shuffle_shards and not state.position:
            most = most or cursor.widest_mix(state, self._cache_limit())
            if most and most < state.shuffle_shards:
                self.upcoming = replace(state, shuffle_shards=most)

    def place(self, cluster: Cluster) -> None:
        """Take this place in a cluster, refusing a cache that is too small for it."""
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
        epoch = whole_number("epoch", epoch, least=0)
        if epoch != self.upcoming.epoch:
            chosen = self._sized_cursor().epoch(self.upcoming, epoch)
            self._jump, self.upcoming = chosen if self.is_jumping else None, chosen
        self.running = None

    def load(self, state_dict: object) -> None:
        own = self.upcoming
        saved = self.cursor.loaded(state_dict, own)
        own.require_shuffle(saved)
        names = ["seed", "lanes"] + ["shuffle_shards"] * (self._is_mix_chosen and own.shuffle == "lanes")
        theirs, ours = (
            " and ".join(f"{name}={getattr(one, name)}" for name in names) for one in (saved, own)
        )
        if saved.shuffle != "none" and theirs != ours:
            self.warn_once(
                f"Resuming with the state's {theirs}, in place of {ours}. To change them, start an epoch with "
                "set_epoch() instead of loading a state."
            )
        self._jump_to(saved)

    def skip(self, steps: int) -> None:
        """To the state that taking so many more batches would give."""
        cursor, state = self._sized_cursor(), self.state
        if whole_number("steps", steps, least=0):
            if not cursor.count(len(cursor.items), cursor.stride):
                raise RowIndexError("The loader has no steps to skip.")
            last = cursor.after(state, steps - 1)
            self._jump_to(replace(last, position=min(last.position + cursor.stride, last.rows)))

    def rows_at(self, step: int, epoch: int | None) -> Ints:
        cursor, state = self._sized_cursor(), self.upcoming if self.running is None else self.running[0]
        if epoch is not None and whole_number("epoch", epoch, least=0) != state.epoch:
            state = cursor.epoch(state, epoch)
        # After a resume with another batch size, steps no longer begin at multiples of it.
        start = state.position % cursor.stride if state.position < state.rows else 0
        steps = cursor.count(state.rows - start, cursor.stride)
        if whole_number("step", step, least=0) >= steps:
            raise RowIndexError(f"Step {step:,} is out of range for an epoch of {steps:,} steps.")
        return cursor.items.global_rows(
            cursor.indices_at(replace(state, position=start + step * cursor.stride))
        )

    def _cache_limit(self) -> int | None:
        look_up = self.cursor.cache_limit
        return shielded(look_up) if self.is_jumping else look_up()  # A jump may be taken inside next().

    def _sized_cursor(self) -> Cursor:
        """Before the first pass the nodes may be unknown, but steps depend only on the number of ranks."""
        if self.cursor.cluster.world_size != self.placement.world_size:
            self.cursor.cluster = Cluster(0, (self.placement.world_size,))
        return self.cursor

    def _jump_to(self, state: State) -> None:
        self._jump, self.upcoming, self.running, self.may_narrow = state, state, None, False
