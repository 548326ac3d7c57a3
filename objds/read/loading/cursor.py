"""From a state to the batches that follow it. Reads nothing, and replays nothing."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from objds.checks import whole_number
from objds.order.forecast import DEFAULT_LANES, default_shuffle_shards, review
from objds.order.orders import Mode, Order, Spans, bit_reversal
from objds.order.permutation import Ints, Permutations, random_keys
from objds.order.state import State
from objds.order.steps import Steps
from objds.ranks import Cluster
from objds.read.items.base import Grouped, Items

Tail: TypeAlias = Literal["short", "pad", "drop", "wrap"]
"""An epoch's incomplete last step is left short, padded alike on all ranks, dropped, or filled from the next."""

_DRAWS = 2**32  # Keeps these keys apart from those of the orders. Saved states depend on it.
_WORDS = 2**60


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


class Cursor:
    """One rank's way through the orders of `items`."""

    def __init__(self, items: Items, batch_size: int, tail: Tail, replacement: bool = False) -> None:
        self.items, self.batch_size, self.tail = items, batch_size, tail
        self.grouped = items.grouped()
        self._earlier = {len(items): self.grouped}
        self.cluster = Cluster()
        self._replacement = replacement
        self._latest: tuple[State, Order] | None = None

    @property
    def stride(self) -> int:
        """The positions that all ranks together take in a step."""
        return self.batch_size * self.cluster.world_size

    def first_state(self, shuffle: Mode, seed: int, lanes: int | None, shuffle_shards: int | None) -> State:
        snapshot = self.items.source.snapshot
        if shuffle_shards is not None:
            shuffle_shards = whole_number("shuffle_shards", shuffle_shards)
        if lanes is None:
            lanes = min(DEFAULT_LANES, 2 ** ((shuffle_shards or DEFAULT_LANES).bit_length() - 1))
        state = State(
            dataset_id=snapshot.dataset_id,
            version=snapshot.version,
            content=snapshot.content,
            view=self.items.digest,
            rows=len(self.items),
            shuffle=shuffle,
            seed=whole_number("seed", seed, -(2**63), 2**64 - 1),
            lanes=whole_number("lanes", lanes),
        )
        if shuffle != "lanes":
            return state
        # The reader's own limit, not the cache's smallest of the moment: all ranks must choose the same order.
        limit = self.items.source.options.cache_limit
        return replace(state, shuffle_shards=shuffle_shards or self.widest_mix(state, limit))

    def widest_mix(self, state: State, limit: int | None) -> int:
        return default_shuffle_shards(self.sizes(self.grouped_in(state)), limit, state.lanes)

    def resumed(self, saved: State) -> State:
        """A saved state as one of these items, or of those that there were before an append. Refuses any other."""
        own, snapshot = self.epoch(saved, saved.epoch), self.items.source.snapshot
        rows_then = snapshot.earlier_rows.get(saved.content)
        if rows_then is not None and saved.dataset_id == own.dataset_id:
            earlier = self.items.before(rows_then)
            if (earlier.digest, len(earlier)) == (saved.view, saved.rows):
                return saved
        own.check_resumes(saved)
        return replace(saved, version=own.version)

    def grouped_in(self, state: State) -> Grouped:
        """The items of the state's epoch: the first ones alone, if it began before an append."""
        if state.rows not in self._earlier:
            rows_then = self.items.source.snapshot.earlier_rows[state.content]
            self._earlier[state.rows] = self.items.before(rows_then).grouped()
        return self._earlier[state.rows]

    def sizes(self, grouped: Grouped) -> Ints:
        """The bytes that each of these shards takes in the cache."""
        source = self.items.source
        sizes: Ints = grouped.totals(source.shards.cached_sizes) * (not source.options.index)
        return sizes

    def review(self, state: State, limit: int | None) -> str | None:
        """Refuse a cache that is too small for the order. Return a warning if it is wasteful."""
        grouped = self.grouped_in(state)
        return review(grouped.ends, self.sizes(grouped), state, self.batch_size, self.cluster, limit)

    def epoch(self, state: State, epoch: int) -> State:
        """The start of another epoch in the same kind of order, over all the items that there are now."""
        items, snapshot = self.items, self.items.source.snapshot
        state = replace(state, epoch=epoch, position=0, view=items.digest, rows=len(items))
        return replace(
            state, dataset_id=snapshot.dataset_id, version=snapshot.version, content=snapshot.content
        )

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
        lanes, whole = self._order(state).lanes, self.tail in ("drop", "wrap")
        return Steps(state.rows, state.position, self.batch_size, self.cluster, lanes, whole)

    def blocks(self, state: State) -> Iterator[Block]:
        """This rank's indices for the rest of the state's epoch, several steps at a time."""
        order = self._order(state)
        for positions, real in self.steps(state).blocks(self.tail == "pad"):
            yield Block(
                self._indices(order, state, positions.ravel()).reshape(positions.shape), positions, real
            )

    def indices_at(self, state: State) -> Ints:
        """The indices of all ranks in the step that begins there, as a single rank would take them."""
        order = self._order(state)
        steps = Steps(
            min(state.rows, state.position + self.stride),
            state.position,
            self.stride,
            Cluster(),
            order.lanes,
            False,
        )
        return self._indices(order, state, next(steps.blocks()).positions.ravel())

    def endless(self, state: State) -> Iterator[list[Part]]:
        """This rank's batches, epoch after epoch, each of the full length."""
        while True:
            state = self.after(state, 0)
            position = state.position
            for lines, places, real in self.blocks(state):
                if missing := self.batch_size - len(lines[0]):
                    lines, places = (np.pad(one, ((0, 0), (0, missing)), "edge") for one in (lines, places))
                for line, its_places in zip(lines, places, strict=True):
                    yield [Part(line, real, state, position, its_places)]
                    position += self.stride
            if self.tail == "wrap" and position < state.rows:
                yield self._across_epochs(state, position)
                position += self.stride
            state = self.after(state, (position - state.position) // self.stride)

    def spans(self, state: State) -> Spans:
        """When this rank's node reads which of the items' shards."""
        if state.shuffle == "none":
            return self.grouped_in(state).spans_by_index()
        return self._order(state).spans(self.steps(state).bands()[self.cluster.node])

    def _order(self, state: State) -> Order:
        key, latest = replace(state, position=0), self._latest
        if latest is None or latest[0] != key:
            self._latest = latest = key, state.order(self.grouped_in(state).ends)
        return latest[1]

    def _across_epochs(self, state: State, start: int) -> list[Part]:
        """The step that joins the end of one epoch to the start of the next, or of several."""
        positions, lanes = start + np.arange(self.stride), self._order(state).lanes
        later, within = np.divmod(positions - state.rows, len(self.items))
        later, within = np.maximum(later + 1, 0), np.where(later < 0, positions, within)
        by_lane = np.argsort(bit_reversal(lanes)[within % lanes], kind="stable")
        own = np.sort(by_lane.reshape(-1, self.batch_size)[self.cluster.rank])
        parts = []
        for some in np.split(own, np.flatnonzero(np.diff(later[own])) + 1):
            epochs = int(later[some[0]])
            epoch = self.epoch(state, state.epoch + epochs) if epochs else state
            indices = self._indices(self._order(epoch), epoch, within[some])
            parts.append(Part(indices, len(indices), epoch, 0 if epochs else start, within[some]))
        return parts

    def _indices(self, order: Order, state: State, positions: Ints) -> Ints:
        if state.shuffle == "none":
            return positions
        grouped = self.grouped_in(state)
        if not self._replacement:
            return grouped.items(order.rows(positions))
        generator = Permutations(np.array([_WORDS]), random_keys(1, _DRAWS, state.seed, state.epoch))
        words = generator.apply(np.zeros_like(positions), positions)
        if state.shuffle == "global":
            return grouped.items(words % state.rows)
        # A draw from the shard that the lane has open: every row is as likely, and the cache can follow.
        edges = np.append(0, order.ends)
        shard = order.ends.searchsorted(order.rows(positions), "right")
        return grouped.items(edges[shard] + words % (edges[shard + 1] - edges[shard]))
