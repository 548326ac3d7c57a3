"""Which rows each batch of an endless stream holds, and which shards the cache should hold for them."""

import sys
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from objds.order.orders import Order, Spans, bit_reversal, make_order
from objds.order.permutation import Ints, Permutations, random_keys
from objds.order.residency import DRIFT_STEPS, Window
from objds.order.state import State
from objds.order.steps import Cluster, Steps
from objds.read.items.view import View

Mode: TypeAlias = Literal["random", "shuffle", "epochs", "ordered"]

_DRAWS = 2**32  # Keeps these keys apart from those of the orders. Saved states depend on it.
_WORDS = 2**60


class Part(NamedTuple):
    """What one rank's batch takes from one epoch. Past the first `real`, its indices are padding."""

    indices: Ints
    real: int
    epoch: int
    position: int
    """Where in the epoch the step begins."""


class Draws:
    """A pure function from a state to all batches after it. `start` gives the order and the place in it."""

    def __init__(self, view: View, mode: Mode, batch_size: int, cluster: Cluster) -> None:
        self.view, self.mode, self.batch_size, self.cluster = view, mode, batch_size, cluster
        self.grouped = view.grouped()
        self.stride = batch_size * cluster.world_size
        self.pads = mode in ("epochs", "ordered")

    def skip(self, start: State, steps: int) -> State:
        """The state so many batches later."""
        rows, position = start.rows, start.position + steps * self.stride
        if not self.pads:
            epochs, position = divmod(position, rows)
        elif position < rows:
            epochs = 0
        else:
            whole, steps = divmod((position - rows) // self.stride, -(-rows // self.stride))
            epochs, position = whole + 1, steps * self.stride
        return replace(start, epoch=start.epoch + epochs, position=position)

    def order(self, state: State, epoch: int) -> Order:
        return make_order(self.grouped.ends, state.shuffle, state.seed, epoch, state.lanes)

    def steps(self, order: Order, position: int) -> Steps:
        return Steps(order.size, position, self.batch_size, self.cluster, order.lanes, not self.pads)

    def batches(self, start: State) -> Iterator[list[Part]]:
        state = self.skip(start, 0)
        while True:
            order = self.order(state, state.epoch)
            steps, position = self.steps(order, state.position), state.position
            for positions, real in steps.blocks():
                lines = self._indices(order, state, state.epoch, positions.ravel()).reshape(positions.shape)
                if missing := self.batch_size - len(lines[0]):
                    lines = np.concatenate([lines, lines[:, -1:].repeat(missing, 1)], 1)
                for line in lines:
                    yield [Part(line, real, state.epoch, position)]
                    position += self.stride
            if not self.pads and position < state.rows:
                yield self._across_epochs(order, state, position)
                position += self.stride
            state = self.skip(state, (position - state.position) // self.stride)

    def _across_epochs(self, order: Order, state: State, start: int) -> list[Part]:
        """The step that joins the end of one epoch to the start of the next, or of several."""
        positions = start + np.arange(self.stride)
        by_lane = np.argsort(bit_reversal(order.lanes)[positions % state.rows % order.lanes], kind="stable")
        own = np.sort(positions[by_lane].reshape(-1, self.batch_size)[self.cluster.rank])
        parts = []
        for some in np.split(own, np.flatnonzero(np.diff(own // state.rows)) + 1):
            later = int(some[0]) // state.rows
            epoch = state.epoch + later
            indices = self._indices(
                self.order(state, epoch) if later else order, state, epoch, some % state.rows
            )
            parts.append(Part(indices, len(indices), epoch, 0 if later else start))
        return parts

    def _indices(self, order: Order, state: State, epoch: int, positions: Ints) -> Ints:
        if self.mode == "ordered":
            return positions
        if self.mode != "random":
            return self.grouped.items(order.rows(positions))
        generator = Permutations(np.array([_WORDS]), random_keys(1, _DRAWS, state.seed, epoch))
        words = generator.apply(np.zeros_like(positions), positions)
        if state.shuffle == "global":
            return self.grouped.items(words % state.rows)
        # A draw from the shard that the lane has open: every row is as likely, and the cache can follow.
        edges = np.append(0, order.ends)
        shard = order.ends.searchsorted(order.rows(positions), "right")
        return self.grouped.items(edges[shard] + words % (edges[shard + 1] - edges[shard]))


class Holder:
    """Has the cache download a stream's shards ahead of it, and keep them until they have been read."""

    def __init__(self, draws: Draws, state: State) -> None:
        self._draws, self._state, self._source = draws, state, draws.view.source
        self._sizes = self._source.cached_sizes[draws.grouped.shards]
        self._behind = DRIFT_STEPS * draws.stride * (len(draws.cluster.node_ranks) > 1)
        self._owner = uuid.uuid4().hex
        self._epoch, self._move_at = -1, 0
        self._settled = self._source.options.index

    def is_due(self, part: Part) -> bool:
        return not self._settled and (part.epoch != self._epoch or part.position >= self._move_at)

    def move_to(self, part: Part) -> None:
        draws, limit = self._draws, self._source.cache_limit()
        if part.epoch != self._epoch:
            order = draws.order(self._state, part.epoch)
            spans = order.spans(draws.steps(order, part.position).bands()[draws.cluster.node])
            if draws.mode == "ordered":
                spans = Spans(spans.shard, *map(draws.grouped.items, spans[1:]))
            self._epoch, self._window = part.epoch, Window(spans, self._sizes)
        held, _, self._move_at = self._window.at(part.position, draws.stride, self._behind, limit)
        self._source.keep_ahead(self._owner, draws.grouped.shards[held].tolist())
        self._settled = self._move_at == sys.maxsize and len(held) == len(self._sizes)

    def release(self) -> None:
        if self._epoch >= 0:
            with suppress(OSError):  # The pins end with the lease anyway.
                self._source.keep_ahead(self._owner, [])
