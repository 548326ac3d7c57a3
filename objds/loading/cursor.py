"""From a state to the batches that follow it. Reads nothing, and replays nothing."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from itertools import repeat
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from objds.ranks import Cluster
from objds.sampling.orders import Mode
from objds.sampling.permutation import Ints
from objds.sampling.state import State
from objds.sampling.steps import Steps
from objds.views.base import Numbered

Tail: TypeAlias = Literal["short", "quiet", "pad", "fill", "drop", "wrap"]
"""An epoch's incomplete last step is left short, padded alike on all ranks, dropped, or filled from the next."""


class Block(NamedTuple):
    """One rank's batches for some steps, a line each. Past the first `real` of a line, they are repeats."""

    indices: Ints
    positions: Ints
    """Where in the epoch's order each index comes, which is the same on any cluster."""
    real: int


class Part(NamedTuple):
    """What one rank's batch takes from one epoch. Past the first `real`, its indices are padding."""

    indices: Ints
    real: int
    epoch: State
    position: int
    """Where in that epoch the step begins."""
    positions: Ints


class Cursor(ABC):
    """One rank's way through the orders of `items`, epoch after epoch."""

    def __init__(self, items: Numbered, batch_size: int, tail: Tail) -> None:
        self.items, self.batch_size, self.tail = items, batch_size, tail
        self.cluster = Cluster()
        self.own_limit: int | None = None
        """The readers' `cache_limit`. Orders go by it, not by the cache's of the moment: all ranks must agree."""

    @property
    def stride(self) -> int:
        """The positions that all ranks together take in a step."""
        return self.batch_size * self.cluster.world_size

    @abstractmethod
    def first_state(
        self, shuffle: Mode, seed: int, lanes: int | None, shuffle_shards: int | None
    ) -> State: ...

    def endless_shuffle(self, seed: int, lanes: int | None, shuffle_shards: int | None) -> State:
        """The first state of a shuffled stream."""
        return self.first_state("lanes", seed, lanes, shuffle_shards)

    @abstractmethod
    def loaded(self, state_dict: object, own: State) -> State:
        """A saved state, to take the place of `own`. Refuses one that counts other rows."""

    @abstractmethod
    def epoch(self, state: State, epoch: int) -> State:
        """The start of another epoch in the same kind of order, over all the items that there are now."""

    @abstractmethod
    def cache_limit(self) -> int | None:
        """The smallest limit among the cache's live users."""

    def widest_mix(self, state: State, limit: int | None) -> int | None:
        """The default `shuffle_shards` under this limit."""
        return state.shuffle_shards

    @abstractmethod
    def review(self, state: State, limit: int | None) -> str | None:
        """Refuse a cache that is too small for the order. Return a warning if it is wasteful."""

    def count(self, rows: int, stride: int) -> int:
        """The steps that take so many rows."""
        return rows // stride if self.tail == "drop" else -(-rows // stride)

    def after(self, state: State, steps: int) -> State:
        """Where the batch begins that comes so many steps later."""
        stride, rest = self.stride, state.rows - state.position
        if steps < (left := self.count(rest, stride)):
            return replace(state, position=state.position + steps * stride)
        if self.tail == "wrap":
            epochs, position = divmod(steps * stride - rest, len(self.items))
        else:
            epochs, steps = divmod(steps - left, self.count(len(self.items), stride))
            position = steps * stride
        return replace(self.epoch(state, state.epoch + 1 + epochs), position=position)

    def steps(self, state: State) -> Steps:
        """The rest of the state's epoch."""
        whole = self.tail in ("drop", "wrap")
        return Steps(
            state.rows,
            state.position,
            self.batch_size,
            self.cluster,
            self._lanes(state),
            whole,
            self.tail == "fill",
        )

    def blocks(self, state: State) -> Iterator[Block]:
        """This rank's indices for the rest of the state's epoch, several steps at a time."""
        for positions, real in self.steps(state).blocks(self.tail == "pad"):
            yield Block(self.indices(state, positions.ravel()).reshape(positions.shape), positions, real)

    def batch_sizes(self, state: State) -> Iterator[tuple[int, int]]:
        """For the rest of the epoch, the length of each padded batch, and how many of its rows are no repeats."""
        steps = self.steps(state)
        yield from repeat((self.batch_size, self.batch_size), len(steps) - 1)
        yield steps.last_batch(pad=True)

    def indices_at(self, state: State) -> Ints:
        """The indices of all ranks in the step that begins there, as a single rank would take them."""
        end = min(state.rows, state.position + self.stride)
        steps = Steps(end, state.position, self.stride, Cluster(), self._lanes(state), False)
        return self.indices(state, next(steps.blocks()).positions.ravel())

    def endless(self, state: State) -> Iterator[list[Part]]:
        """This rank's batches, epoch after epoch, each of the full length."""
        while True:
            state = self.after(state, 0)
            position = state.position
            for lines, places, real in self.blocks(state):
                if (missing := self.batch_size - len(lines[0])) > 0:
                    lines, places = (np.pad(one, ((0, 0), (0, missing)), "edge") for one in (lines, places))
                for line, its_places in zip(lines, places, strict=True):
                    yield [Part(line, real, state, position, its_places)]
                    position += self.stride
            if self.tail == "wrap" and position < state.rows:
                yield self._across_epochs(state, position)
                position += self.stride
            state = self.after(state, (position - state.position) // self.stride)

    @abstractmethod
    def indices(self, state: State, positions: Ints) -> Ints:
        """The items at these positions of the state's epoch."""

    @abstractmethod
    def _lanes(self, state: State) -> int:
        """How many lanes the positions go through in turn."""

    @abstractmethod
    def _lane_of(self, state: State, positions: Ints) -> Ints:
        """What a step is sorted by, before it is cut over the nodes."""

    def _across_epochs(self, state: State, start: int) -> list[Part]:
        """The step that joins the end of one epoch to the start of the next, or of several."""
        positions = start + np.arange(self.stride)
        later, within = np.divmod(positions - state.rows, len(self.items))
        later, within = np.maximum(later + 1, 0), np.where(later < 0, positions, within)
        epochs = [state, *(self.epoch(state, state.epoch + 1 + one) for one in range(later[-1]))]
        lanes = np.concatenate([self._lane_of(one, within[later == at]) for at, one in enumerate(epochs)])
        own = np.sort(np.argsort(lanes, kind="stable").reshape(-1, self.batch_size)[self.cluster.rank])
        parts = []
        for some in np.split(own, np.flatnonzero(np.diff(later[own])) + 1):
            epoch = epochs[later[some[0]]]
            indices = self.indices(epoch, within[some])
            parts.append(Part(indices, len(indices), epoch, start if epoch is state else 0, within[some]))
        return parts
