"""Where a loader is: which epoch comes next, and how far the loop has come in this one."""

import warnings
from dataclasses import replace

from objds.checks import whole_number
from objds.errors import ObjdsWarning
from objds.order.state import State
from objds.ranks import Cluster, Placement
from objds.read.loading.cursor import Cursor


class Epochs:
    def __init__(self, cursor: Cursor, first: State, placement: Placement) -> None:
        self.cursor, self.upcoming, self.placement = cursor, first, placement
        # A pass's first state and its position. Not the pass itself: a cycle would keep downloads going.
        self.running: tuple[State, int] | None = None
        self._jump: State | None = None
        self._reviewed: object = None
        self._warned: set[str] = set()
        if cluster := placement.guess():
            self.place(cluster)

    @property
    def state(self) -> State:
        if self.running is None:
            return self.upcoming
        first, position = self.running
        return replace(first, position=min(position, first.rows))

    @property
    def is_jumping(self) -> bool:
        """Whether `upcoming` was loaded, and no pass has gone on from it yet."""
        return self.upcoming is self._jump

    def place(self, cluster: Cluster) -> None:
        """Take this place in a cluster, refusing a cache that is too small for it."""
        self.cursor.cluster = cluster
        state, limit = self.upcoming, self.cursor.items.source.backend().cache_limit()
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
            chosen = self.cursor.epoch(self.upcoming, epoch)
            self._jump, self.upcoming = chosen if self.is_jumping else None, chosen
        self.running = None

    def load(self, state_dict: object) -> None:
        saved, own = self.cursor.resumed(State.from_dict(state_dict)), self.upcoming
        own.require_shuffle(saved)
        if saved.shuffle != "none" and (saved.seed, saved.lanes) != (own.seed, own.lanes):
            self.warn_once(
                f"Resuming with the state's seed={saved.seed} and lanes={saved.lanes}, in place of "
                f"seed={own.seed} and lanes={own.lanes}. To change them, start an epoch with set_epoch() "
                "instead of loading a state."
            )
        self._jump, self.upcoming, self.running = saved, saved, None
