"""Sampler: which items come at these positions of an epoch, and the state that says so. It reads nothing."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from objds.sampling.orders import Mode, Spans
from objds.sampling.permutation import Ints
from objds.sampling.state import State
from objds.sampling.steps import Steps
from objds.sampling.units import Drawn, Grouped


class Band(NamedTuple):
    """The lanes that a node draws from, out of `total`."""

    lanes: range
    total: int

    def among(self, lanes: int) -> range:
        """The same band in an order that has fewer lanes."""
        each = self.total // lanes
        return range(self.lanes.start // each, (self.lanes.stop - 1) // each + 1)


class Demand(NamedTuple):
    """The shards that a node reads of one dataset in one of its epochs."""

    grouped: Grouped
    spans: Spans
    sizes: Ints


class Feed(NamedTuple):
    """Where one dataset of a sampler is at some position."""

    epoch: State
    place: int
    """Its position in that epoch of its own."""
    demand: Callable[[Band], Demand]
    position_of: Callable[[int], int]
    """The sampler's position at which the dataset reaches a later place, or an earlier one at which to ask again."""


class Allowance(NamedTuple):
    """What a blend gives one of its sources to start with."""

    shuffle: Mode
    seed: int
    lanes: int
    shuffle_shards: int
    is_chosen: bool
    """Whether the user chose `shuffle_shards`."""
    cache_bytes: int | None


class Sampler(ABC):
    length: int
    """The positions in an epoch."""
    item_count: int
    """The items in an epoch; more than `length` where a position is a batch."""
    most_items: int
    """The most at one position."""
    datasets: int
    """How many datasets it draws from. They are numbered depth first, as a source lists its storages."""
    cache_limit: int | None

    @abstractmethod
    def first_state(
        self, shuffle: Mode, seed: int, lanes: int | None, shuffle_shards: int | None
    ) -> State: ...

    def first_stream_state(self, seed: int, lanes: int | None, shuffle_shards: int | None) -> State:
        return self.first_state("lanes", seed, lanes, shuffle_shards)

    def default_shuffle_shards(self, state: State, limit: int | None) -> int | None:
        return state.shuffle_shards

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
    def lanes(self, state: State) -> int:
        """How many lanes the positions go through in turn."""

    @abstractmethod
    def lanes_of(self, state: State, positions: Ints, total: int | None = None) -> Ints:
        """The lane of each position, out of `total` or of the order's own. A step is cut over the nodes by it."""

    def deal(self, state: State, steps: Steps, slots: Ints) -> Ints:
        """The positions that fall to these slots of their steps, which have a line each."""
        return slots

    @abstractmethod
    def bands(self, state: State, steps: Steps) -> list[Band]:
        """Each node's band."""

    # Planning downloads

    @abstractmethod
    def shares(self, state: State, position: int, soon: int) -> tuple[np.ndarray, int]:
        """Each dataset's largest share of the next `soon` positions, and the position at which that changes."""

    @abstractmethod
    def feed(self, state: State, position: int, dataset: int) -> Feed: ...

    @abstractmethod
    def review(self, state: State, steps: Steps, limit: int | None) -> str | None:
        """Refuse a cache that is too small for the order. Return a warning if the order is wasteful."""

    # As a source of a blend

    @abstractmethod
    def cached_sizes(self) -> Ints:
        """The bytes that each of its shards takes in the cache."""

    @abstractmethod
    def first_state_within(self, allowance: Allowance) -> State: ...

    @abstractmethod
    def open_bytes(self, state: State) -> int:
        """The most cache that the shards which it mixes at once can take."""

    @abstractmethod
    def progress(self, state: State, given: int) -> Any:
        """Its entry in a blend's saved state, after `given` draws."""

    @abstractmethod
    def resumed_within(self, blend: State, seed: int, progress: Any) -> tuple[State, int]:
        """The state and the number of draws in such an entry."""
