"""Sampler: which items come at these positions of an epoch, and the state that says so. It reads nothing."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from objds.ranks import Cluster
from objds.sampling.orders import Mode, Visits
from objds.sampling.permutation import Ints
from objds.sampling.shuffles import Wishes
from objds.sampling.state import State
from objds.sampling.steps import Steps
from objds.sampling.units import Drawn, RowRuns


class Band(NamedTuple):
    """The lanes that a node draws from, out of `total`."""

    lanes: range
    total: int

    def among(self, lanes: int) -> range:
        """The same band in an order that has another number of lanes."""
        return range(self.lanes.start * lanes // self.total, -(-self.lanes.stop * lanes // self.total))


class Demand(NamedTuple):
    """What a node reads of one dataset in one of its epochs. The bytes are estimates, for all columns."""

    visits: Callable[[int, int], Visits]
    """Gives the visits that overlap a half-open range of positions."""
    rows_in: Callable[[Ints, Ints], RowRuns]
    shards: Ints
    """The shards that any node reads."""
    total: int
    """The bytes that those shards take in a cache."""
    share: float
    """The part of `total` that this node reads."""
    open_bytes: int
    """What this node's open pieces take in a cache, counting what they share once for each."""
    open_share: float
    """The fraction of all units that all nodes together have open."""
    open_shards: float
    """The `shuffle_shards` that would keep as much open even if only the largest pieces met."""
    lanes: int
    is_dense: bool
    """Whether most of those shards' rows are read."""
    repeats: bool
    """Whether every epoch reads the same rows."""

    @property
    def need(self) -> int:
        """The least cache that holds this node's open pieces."""
        return min(self.open_bytes, self.total)


class Feed(NamedTuple):
    """Where one dataset of a sampler is at some position."""

    epoch: State
    place: int
    """The dataset's position in its own epoch."""
    demand: Callable[[Band], Demand]
    position_of: Callable[[int], int]
    """Maps a later `place` to the sampler's position that reaches it, or to an earlier one at which to ask again."""


class Sampler(ABC):
    length: int
    """The number of positions in an epoch."""
    item_count: int
    """The number of items in an epoch; more than `length` if a position is a batch."""
    most_items: int
    """The most items at one position."""
    datasets: int
    """How many datasets it draws from. They are numbered depth first, as a source lists its storages."""
    is_shared: bool
    """Whether the ranks of a node share what they fetch of any of those datasets."""

    @abstractmethod
    def first_state(self, shuffle: Mode, wishes: Wishes) -> State: ...

    @abstractmethod
    def epoch(self, state: State, epoch: int, step: int = 1) -> State:
        """The start of another epoch, over all the items that there are now. Epochs end at multiples of `step`."""

    def abandoned(self, state: State) -> State:
        """The state to take later epochs from, if the loop leaves this one at its position."""
        return state

    @abstractmethod
    def saved(self, state: State) -> dict[str, Any]:
        """The state as JSON. This is stored data: later releases must resume from it."""

    @abstractmethod
    def loaded(self, state_dict: object, own: State) -> State:
        """A saved state, to take the place of `own`. Refuses one that counts other rows."""

    @abstractmethod
    def draw(self, state: State, positions: Ints) -> Drawn: ...

    # Splitting a step over nodes

    @abstractmethod
    def lanes(self, state: State, cluster: Cluster) -> int:
        """How many lanes the positions go through in turn, as finely as this cluster must tell them apart."""

    @abstractmethod
    def lanes_of(self, state: State, positions: Ints, total: int | None = None) -> Ints:
        """The lane of each position, out of `total` or of the order's own. A step is cut over the nodes by it."""

    def deal(self, state: State, steps: Steps, slots: Ints) -> Ints:
        """The positions at these slots of each step, as an array with a row for each step."""
        return slots

    @abstractmethod
    def bands(self, state: State, steps: Steps) -> list[Band]:
        """The band of lanes that each node draws from."""

    # Planning downloads

    @abstractmethod
    def shares(self, state: State, position: int, soon: int) -> tuple[np.ndarray, int]:
        """Each dataset's largest share of the next `soon` positions, and the position at which that changes."""

    @abstractmethod
    def feed(self, state: State, position: int, dataset: int) -> Feed: ...

    # As a source of a blend

    @abstractmethod
    def progress(self, state: State, given: int) -> Any:
        """This source's entry in a blend's saved state, after `given` draws."""

    @abstractmethod
    def resumed_within(self, blend: State, seed: int, progress: Any) -> tuple[State, int]:
        """The state and the number of draws that an entry from `progress` holds."""
