"""The cursor over the items of one dataset."""

from dataclasses import replace

import numpy as np

from objds.errors import ConfigError
from objds.loading.cursor import Cursor, Tail
from objds.sampling.forecast import DEFAULT_LANES, checked_lanes, default_shuffle_shards, review, shards_held
from objds.sampling.orders import Mode, Order, Spans, bit_reversal
from objds.sampling.permutation import Ints, Permutations, random_keys
from objds.sampling.state import State
from objds.sampling.weighted import RowWeights, WeightedOrder
from objds.views.base import Grouped, Items

_DRAWS = 2**32  # Keeps these keys apart from those of the orders. Saved states depend on it.
_WORDS = 2**60


class SourceCursor(Cursor):
    items: Items

    def __init__(
        self, items: Items, batch_size: int, tail: Tail, replacement: bool = False, weights: object = None
    ) -> None:
        super().__init__(items, batch_size, tail)
        self.grouped, self.own_limit = items.grouped(), items.storage.options.cache_limit
        self._earlier = {len(items): self.grouped}
        self._replacement = replacement
        self._weights = None if weights is None else RowWeights(weights, len(items), self.grouped.order)
        self._view = items.digest + ("" if self._weights is None else f"*{self._weights.digest}")
        self._latest: tuple[State, Order] | None = None

    def first_state(self, shuffle: Mode, seed: int, lanes: int | None, shuffle_shards: int | None) -> State:
        snapshot = self.items.storage.snapshot
        seed, lanes, shuffle_shards = checked_lanes(seed, lanes, shuffle_shards)
        state = State(
            dataset_id=snapshot.dataset_id,
            version=snapshot.version,
            content=snapshot.content,
            view=self._view,
            rows=len(self.items),
            shuffle=shuffle,
            seed=seed,
            lanes=lanes,
        )
        if shuffle != "lanes":
            return state
        return replace(state, shuffle_shards=shuffle_shards or self.widest_mix(state, self.own_limit))

    def endless_shuffle(self, seed: int, lanes: int | None, shuffle_shards: int | None) -> State:
        """A full permutation, unless lanes are asked for or the cache is too small for one."""
        if lanes is None and shuffle_shards is None:
            sizes, limit = self.sizes(self.grouped), self.own_limit
            if limit is None or sizes.sum() <= limit:
                return self.first_state("global", seed, 1, None)
            # Half the cache for the lanes' own shards, at most.
            lanes = min(DEFAULT_LANES, 2 ** max(0, max(0, shards_held(sizes, limit) - 2).bit_length() - 2))
        return self.first_state("lanes", seed, lanes, shuffle_shards)

    def cache_limit(self) -> int | None:
        return self.items.storage.backend().cache_limit()

    def widest_mix(self, state: State, limit: int | None) -> int:
        return default_shuffle_shards(self.sizes(self.grouped_in(state)), limit, state.lanes)

    def loaded(self, state_dict: object, own: State) -> State:
        saved = State.from_dict(state_dict)
        if saved.view.partition("*")[2] != own.view.partition("*")[2]:
            raise ConfigError(
                "The state was saved with other weights than this loader has. Pass the same ones to resume, or "
                "start an epoch with set_epoch() to change them."
            )
        return self.resumed(saved)

    def resumed(self, saved: State) -> State:
        """A saved state as one of these items, or of those that there were before an append. Refuses any other."""
        own, snapshot = self.epoch(saved, saved.epoch), self.items.storage.snapshot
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
            rows_then = self.items.storage.snapshot.earlier_rows[state.content]
            self._earlier[state.rows] = self.items.before(rows_then).grouped()
        return self._earlier[state.rows]

    def sizes(self, grouped: Grouped) -> Ints:
        """The bytes that each of these shards takes in the cache."""
        source = self.items.storage
        sizes: Ints = grouped.totals(source.shards.cached_sizes) * (not source.options.index)
        return sizes

    def review(self, state: State, limit: int | None) -> str | None:
        grouped = self.grouped_in(state)
        return review(grouped.ends, self.sizes(grouped), state, self.batch_size, self.cluster, limit)

    def epoch(self, state: State, epoch: int) -> State:
        items, snapshot = self.items, self.items.storage.snapshot
        state = replace(state, epoch=epoch, position=0, view=self._view, rows=len(items))
        return replace(
            state, dataset_id=snapshot.dataset_id, version=snapshot.version, content=snapshot.content
        )

    def spans(self, state: State, band: range | None = None) -> Spans:
        """When a node reads which of the items' shards. By default it is this rank's node."""
        if state.shuffle == "none":
            return self.grouped_in(state).spans_by_index()
        return self.order(state).spans(band or self.steps(state).bands()[self.cluster.node])

    def order(self, state: State) -> Order:
        key, latest = replace(state, position=0), self._latest
        if latest is None or latest[0] != key:
            ends, weights = self.grouped_in(state).ends, self._weights
            order = state.order(ends) if weights is None else WeightedOrder(ends, weights.marks, state)
            self._latest = latest = key, order
        return latest[1]

    def indices(self, state: State, positions: Ints) -> Ints:
        if state.shuffle == "none":
            return positions
        grouped, order = self.grouped_in(state), self.order(state)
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

    def _lanes(self, state: State) -> int:
        return self.order(state).lanes

    def _lane_of(self, state: State, positions: Ints) -> Ints:
        lanes = self._lanes(state)
        return bit_reversal(lanes)[positions % lanes]
