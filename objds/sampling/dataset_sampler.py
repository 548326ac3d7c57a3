"""The sampler of one dataset's units: in index order, shuffled by lanes, or permuted whole; by weight or not."""

import sys
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from objds.errors import ConfigError
from objds.sampling.forecast import DEFAULT_LANES, checked_lanes, default_shuffle_shards, review, shards_held
from objds.sampling.orders import Mode, Order, bit_reversal
from objds.sampling.permutation import Ints, Permutations, random_keys
from objds.sampling.sampler import Allowance, Band, Demand, Feed, Sampler
from objds.sampling.state import ADVICE, State
from objds.sampling.steps import Steps
from objds.sampling.units import Drawn, Grouped, Units
from objds.sampling.weighted import RowWeights, WeightedOrder

_DRAWS = 2**32  # Keeps these keys apart from those of the orders. Saved states depend on it.
_WORDS = 2**60
_DIGITS = 8


class _Progress(NamedTuple):
    """A dataset's entry in a blend's saved state."""

    identity: str
    """The first digits of its id, its content and its view."""
    version: int
    rows: int
    epoch: int
    position: int
    lanes: int
    shuffle_shards: int
    given: int


class DatasetSampler(Sampler):
    datasets = 1

    def __init__(self, units: Units, replacement: bool = False, weights: object = None) -> None:
        self._units, self._storage, self._replacement = units, units.storage, replacement
        self.length, self.item_count, self.cache_limit = (
            len(units),
            units.item_count,
            units.storage.cache_limit,
        )
        self.most_items, grouped = units.most_items, units.grouped()
        self._by_content = {units.storage.snapshot.content: (units, grouped)}
        self._weights = None if weights is None else RowWeights(weights, len(units), grouped.order)
        self._weights_mark = "" if self._weights is None else f"*{self._weights.digest}"
        self._view = units.digest + self._weights_mark
        self._latest: tuple[State, Order] | None = None

    def first_state(self, shuffle: Mode, seed: int, lanes: int | None, shuffle_shards: int | None) -> State:
        seed, lanes, shuffle_shards = checked_lanes(seed, lanes, shuffle_shards)
        state = self.epoch(State("", 0, "", "", 0, shuffle, seed, lanes), 0)
        if shuffle != "lanes":
            return state
        return replace(
            state, shuffle_shards=shuffle_shards or self.default_shuffle_shards(state, self.cache_limit)
        )

    def first_stream_state(self, seed: int, lanes: int | None, shuffle_shards: int | None) -> State:
        """A full permutation, unless lanes are asked for or the cache is too small for one."""
        if lanes is None and shuffle_shards is None:
            sizes, limit = self.cached_sizes(), self.cache_limit
            if limit is None or sizes.sum() <= limit:
                return self.first_state("global", seed, 1, None)
            # Half the cache for the lanes' own shards, at most.
            lanes = min(DEFAULT_LANES, 2 ** max(0, max(0, shards_held(sizes, limit) - 2).bit_length() - 2))
        return self.first_state("lanes", seed, lanes, shuffle_shards)

    def default_shuffle_shards(self, state: State, limit: int | None) -> int:
        return default_shuffle_shards(self._sizes(state), limit, state.lanes)

    def epoch(self, state: State, epoch: int, step: int = 1) -> State:
        snapshot = self._storage.snapshot
        return replace(
            state,
            dataset_id=snapshot.dataset_id,
            version=snapshot.version,
            content=snapshot.content,
            view=self._view,
            rows=self.length,
            epoch=epoch,
            position=0,
        )

    def saved(self, state: State) -> dict[str, Any]:
        return state.to_dict()

    def loaded(self, state_dict: object, own: State) -> State:
        saved = State.from_dict(state_dict)
        if saved.view.partition("*")[2] != self._weights_mark[1:]:
            raise ConfigError(
                "The state was saved with other weights than this loader has. Pass the same ones to resume, or "
                "start an epoch with set_epoch() to change them."
            )
        return self._resumed(saved)

    def draw(self, state: State, positions: Ints) -> Drawn:
        units, grouped = self._at(state.content)
        if state.shuffle == "none":  # Every epoch has the same batches then.
            return units.expand(positions, 0, 0)
        order = self._order(state)
        if self._replacement:
            generator = Permutations(np.array([_WORDS]), random_keys(1, _DRAWS, state.seed, state.epoch))
            words = generator.apply(np.zeros_like(positions), positions)
            places = order.redrawn(positions, words, state.shuffle == "global")
        else:
            places = order.rows(positions)
        return units.expand(grouped.units(places), state.seed, state.epoch)

    def lanes(self, state: State) -> int:
        return self._order(state).lanes

    def lanes_of(self, state: State, positions: Ints, total: int | None = None) -> Ints:
        total = total or self.lanes(state)
        return bit_reversal(total).take(positions & (total - 1))

    def bands(self, state: State, steps: Steps) -> list[Band]:
        return [Band(lanes, self.lanes(state)) for lanes in steps.bands()]

    def shares(self, state: State, position: int, soon: int) -> tuple[np.ndarray, int]:
        return np.ones(1), sys.maxsize

    def feed(self, state: State, position: int, dataset: int) -> Feed:
        return Feed(state, position, partial(self._demand, state), int)

    def review(self, state: State, steps: Steps, limit: int | None) -> str | None:
        return review(
            self._at(state.content)[1].ends, self._sizes(state), state, steps.batch_size, steps.cluster, limit
        )

    def cached_sizes(self) -> Ints:
        return self._at(self._storage.snapshot.content)[1].totals(self._storage.cached_sizes)

    def first_state_within(self, allowance: Allowance) -> State:
        shuffle, seed, lanes, width, is_chosen, budget = allowance
        sizes = self.cached_sizes()
        if is_chosen:
            lanes = min(lanes, _power_of_two(width))
        if budget is not None and budget < sizes.sum():
            budget -= budget // 4  # An epoch can't be narrowed later, when another source joins.
            lanes = min(lanes, _power_of_two(shards_held(sizes, budget) // 2))
            width = min(width, default_shuffle_shards(sizes, budget, lanes))
        return self.first_state(shuffle, seed, lanes, max(width, lanes))

    def open_bytes(self, state: State) -> int:
        return int(np.sort(self._sizes(state))[-1 - (state.shuffle_shards or 1) :].sum())

    def progress(self, state: State, given: int) -> list[Any]:
        identity = "".join(one[:_DIGITS] for one in (state.dataset_id, state.content, state.view))
        place = state.version, state.rows, state.epoch, state.position
        return list(_Progress(identity, *place, state.lanes, state.shuffle_shards or 0, given))

    def resumed_within(self, blend: State, seed: int, progress: Any) -> tuple[State, int]:
        types = [str] + [int] * (len(_Progress._fields) - 1)
        if not isinstance(progress, list | tuple) or list(map(type, progress)) != types:
            raise ConfigError(f"Its entry in the state's 'sources' is not that of one dataset. {ADVICE}")
        saved, snapshot = _Progress(*progress), self._storage.snapshot
        dataset_id, content, view = (saved.identity[at : at + _DIGITS].ljust(_DIGITS) for at in (0, 8, 16))
        content = _whole(content, [snapshot.content, *snapshot.earlier_rows])
        state = State(
            _whole(dataset_id, [snapshot.dataset_id]),
            saved.version,
            content,
            _whole(view, self._at(content)[0].digests(saved.version)),
            saved.rows,
            blend.shuffle,
            seed,
            min(saved.lanes, blend.lanes),
            saved.epoch,
            saved.position,
            saved.shuffle_shards or None,
        )
        return self._resumed(state), saved.given

    def _resumed(self, saved: State) -> State:
        """A saved state as one of these units, or of those that there were before an append. Refuses any other."""
        own, units = self.epoch(saved, saved.epoch), self._at(saved.content)[0]
        is_known = saved.view.partition("*")[0] in units.digests(saved.version) and saved.rows == len(units)
        if is_known:
            saved = replace(saved, view=units.digest + self._weights_mark)
            if units is not self._units and saved.dataset_id == own.dataset_id and self._weights is None:
                return saved
        if saved.dataset_id == own.dataset_id and (saved.content != own.content or not is_known):
            self._storage.snapshot.refuse_if_retired(saved.version)
        own.check_resumes(saved)
        return replace(saved, version=own.version)

    def _at(self, content: str) -> tuple[Units, Grouped]:
        """The units of an epoch over that content: the earlier ones alone, if it began before an append."""
        snapshot = self._storage.snapshot
        if content not in self._by_content and content in snapshot.earlier_rows:
            units = self._units.before(snapshot.earlier_rows[content])
            self._by_content[content] = units, units.grouped()
        return self._by_content.get(content) or self._by_content[snapshot.content]

    def _sizes(self, state: State) -> Ints:
        return self._at(state.content)[1].totals(self._storage.cached_sizes)

    def _demand(self, state: State, band: Band) -> Demand:
        grouped = self._at(state.content)[1]
        if state.shuffle == "none":
            return Demand(grouped, grouped.spans_by_index(), self._sizes(state))
        order = self._order(state)
        return Demand(grouped, order.spans(band.among(order.lanes)), self._sizes(state))

    def _order(self, state: State) -> Order:
        key, latest = replace(state, position=0), self._latest
        if latest is None or latest[0] != key:
            ends, weights = self._at(state.content)[1].ends, self._weights
            order = state.order(ends) if weights is None else WeightedOrder(ends, weights.marks, state)
            self._latest = latest = key, order
        return latest[1]


def _whole(short: str, digests: Iterable[str]) -> str:
    return next((one for one in digests if one.startswith(short)), short)


def _power_of_two(at_most: int) -> int:
    return 1 << max(0, at_most.bit_length() - 1)
