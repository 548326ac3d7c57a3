"""Cursor: one rank's batches from a state on, in blocks of several steps. It reads nothing, and replays nothing."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from objds.ranks import Cluster
from objds.sampling.arrays import edges_of_equal, numbers_in
from objds.sampling.forecast import review
from objds.sampling.permutation import Ints, Keys, row_keys
from objds.sampling.sampler import Sampler
from objds.sampling.state import State
from objds.sampling.steps import Steps

Tail: TypeAlias = Literal["short", "pad", "fill", "drop", "wrap"]
"""What becomes of an epoch's incomplete last step.

It is left short, padded alike on all ranks, filled to whole batches with its own first rows as Accelerate does,
dropped, or wrapped around into the next epoch.
"""

_PLANNED_AT_ONCE = 256


class Block(NamedTuple):
    """One rank's batches for some consecutive steps of an epoch."""

    epoch: State
    position: int
    """The position at which the first step begins."""
    items: Ints
    edges: list[int]
    """Where each batch begins among the items, and where the last ends."""
    keys: Keys | None
    formers: np.ndarray | None = None
    """As in `Drawn`."""
    mask: np.ndarray | None = None
    """False for the repeats that pad a batch; None if there are none."""

    @property
    def steps(self) -> int:
        return len(self.edges) - 1

    def padded_to(self, size: int) -> "Block":
        """The block with each batch shorter than `size` filled by repeats of its last item."""
        if len(self.items) == self.steps * size:
            return self
        edges = np.array(self.edges)[:, None]
        wanted = edges[:-1] + np.arange(size)
        places, mask = np.minimum(wanted, edges[1:] - 1).ravel(), (wanted < edges[1:]).ravel()
        keys, formers = (None if one is None else one[places] for one in (self.keys, self.formers))
        mask = mask if self.mask is None else mask & self.mask[places]
        even = list(range(0, len(places) + 1, size))
        return Block(self.epoch, self.position, self.items[places], even, keys, formers, mask)


class Cursor:
    def __init__(self, sampler: Sampler, batch_size: int, tail: Tail) -> None:
        """A batch takes `batch_size` positions: 1 if the batcher has planned whole batches."""
        self.sampler, self.batch_size, self.tail = sampler, batch_size, tail
        self.cluster = Cluster()

    @property
    def stride(self) -> int:
        """The number of positions that all ranks together take in a step."""
        return self.batch_size * self.cluster.world_size

    def count(self, positions: int, stride: int) -> int:
        """The number of steps that it takes to consume `positions`."""
        return positions // stride if self.tail == "drop" else -(-positions // stride)

    def epoch(self, state: State, epoch: int) -> State:
        """The start of another epoch, once the state's own is finished."""
        return self.sampler.epoch(state, epoch, self.stride if self.tail == "drop" else 1)

    def after(self, state: State, steps: int) -> State:
        """The state at which the batch begins that comes `steps` steps later."""
        stride, rest, length = self.stride, state.rows - state.position, self.sampler.length
        if steps < (left := self.count(rest, stride)):
            return replace(state, position=state.position + steps * stride)
        if self.tail == "wrap":
            epochs, position = divmod(steps * stride - rest, length)
        else:
            epochs, steps = divmod(steps - left, self.count(length, stride))
            position = steps * stride
        return replace(self.epoch(state, state.epoch + 1 + epochs), position=position)

    def review(self, state: State, limit: int | None) -> str | None:
        """Refuse a cache that is too small for the order. Return a warning if the order is wasteful."""
        sampler, steps = self.sampler, self.steps(state)
        is_harmless = limit is None and len(self.cluster.nodes) == 1
        if is_harmless or not sampler.is_shared or state.shuffle == "none" or not state.rows:
            return None
        drawn = np.flatnonzero(sampler.shares(state, state.position, 0)[0]).tolist()
        feeds, bands = (
            [sampler.feed(state, state.position, one) for one in drawn],
            sampler.bands(state, steps),
        )
        demands = {band: [one for feed in feeds if (one := feed.demand(band)).total] for band in set(bands)}
        return review(state, [demands[band] for band in bands], limit)

    def steps(self, state: State) -> Steps:
        """The steps of the rest of the state's epoch."""
        cluster = self.cluster
        if not self.sampler.is_shared and state.order_version > 2:  # Each rank keeps to lanes of its own.
            cluster = Cluster(cluster.rank, (1,) * cluster.world_size)
        lanes, whole = self.sampler.lanes(state, cluster), self.tail in ("drop", "wrap")
        return Steps(state.rows, state.position, self.batch_size, cluster, lanes, whole, self.tail == "fill")

    def blocks(self, state: State, keyed: bool = True) -> Iterator[Block]:
        """The blocks of the rest of the state's epoch."""
        steps, position = self.steps(state), state.position
        for all_slots, real in steps.blocks(self.tail == "pad", self.sampler.datasets):
            at_once = len(all_slots) if self.sampler.most_items == 1 else _PLANNED_AT_ONCE
            for at in range(0, len(all_slots), at_once):
                lines = all_slots[at : at + at_once]
                if self.tail != "fill" or position + self.stride <= state.rows:
                    lines = self.sampler.deal(state, steps, lines)
                block = self._block(state, position, lines, keyed)
                # A lone last step. Where its position is a whole batch, `real` is 0.
                if real < lines.shape[1]:
                    block = block._replace(mask=np.arange(len(block.items)) < real)
                yield block
                position += len(lines) * self.stride

    def endless(self, state: State, keyed: bool = True) -> Iterator[Block]:
        """The blocks of epoch after epoch, from a state that has a step left."""
        while True:
            taken = 0
            for block in self.blocks(state, keyed):
                yield block
                taken += block.steps
            if self.tail == "wrap" and (position := state.position + taken * self.stride) < state.rows:
                yield self._across_epochs(state, position)
                taken += 1
            state = self.after(state, taken)

    def whole_step(self, state: State) -> Block:
        """The items of all ranks in the step that begins at the state, as a single rank would take them."""
        end = min(state.rows, state.position + self.stride)
        steps = Steps(
            end, state.position, self.stride, Cluster(), self.sampler.lanes(state, Cluster()), False
        )
        return self._block(state, state.position, next(steps.blocks()).positions, True)

    def _block(self, state: State, position: int, lines: Ints, keyed: bool) -> Block:
        positions = lines.ravel()
        items, counts, formers = self.sampler.draw(state, positions)
        if counts is None:
            edges = list(range(0, lines.size + 1, lines.shape[1]))
        else:
            edges = [0, *counts.cumsum()[lines.shape[1] - 1 :: lines.shape[1]].tolist()]
            positions = numbers_in(positions * self.sampler.most_items, counts) if keyed else positions
        keys = row_keys(state.seed, state.epoch, positions) if keyed else None
        return Block(state, position, items, edges, keys, formers)

    def _across_epochs(self, state: State, start: int) -> Block:
        """The step that joins the end of one epoch to the start of the next, or of several."""
        positions = start + np.arange(self.stride)
        later, within = np.divmod(positions - state.rows, self.sampler.length)
        later, within = np.maximum(later + 1, 0), np.where(later < 0, positions, within)
        epochs = [state, *(self.epoch(state, state.epoch + 1 + one) for one in range(later[-1]))]
        lanes = np.concatenate(
            [self.sampler.lanes_of(one, within[later == at]) for at, one in enumerate(epochs)]
        )
        own = np.sort(np.argsort(lanes, kind="stable").reshape(-1, self.batch_size)[self.cluster.rank])
        parts = [
            self._block(epochs[later[own[first]]], start, within[own[first:stop]][None], True)
            for first, stop in pairwise(edges_of_equal(later[own]).tolist())
        ]
        items, keys = (np.concatenate([getattr(one, name) for one in parts]) for name in ("items", "keys"))
        formers = None
        if any(one.formers is not None for one in parts):
            formers = np.concatenate(
                [np.full(len(one.items), None) if one.formers is None else one.formers for one in parts]
            )
        return Block(state, start, items, [0, len(items)], keys, formers)
