"""The sampler of one dataset's units: in index order, shuffled by lanes, or permuted whole; by weight or not."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from objds.errors import ConfigError
from objds.ranks import Cluster
from objds.sampling.holes import Holes
from objds.sampling.orders import Mode, Order, ScatteredOrder, Visits, bit_reversal, positions_where
from objds.sampling.permutation import Ints, Permutations, random_keys
from objds.sampling.sampler import Band, Demand, Feed, Sampler
from objds.sampling.shuffles import Wishes, shuffle_for
from objds.sampling.state import ADVICE, State
from objds.sampling.steps import Steps
from objds.sampling.units import Drawn, Former, Grouped, Survivors, Units
from objds.sampling.weighted import RowWeights, WeightedOrder

_DRAWS = 2**32  # Keeps these keys apart from those of the orders. Saved states depend on it.
_WORDS = 2**60
_DIGITS = 8
_LANES_A_NODE = 32
_FEWEST_TO_DRAW_FROM = 8
# A piece in the cache also takes its shard's table, and the rest of the pages and blocks at its ends.
_PIECE_OVERHEAD_BYTES, _PIECE_OVERHEAD_SHARE = 16 * 1024, 0.25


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
    piece: int = 0
    """The units in a piece. States from before order 3 have none."""
    sketch: str = ""


class Past(Protocol):
    """What lets an epoch go on after rows were deleted."""

    @property
    def sketch(self) -> str:
        """The view's sketch, which goes into a saved state and comes back in `Former`."""

    def survivors(self, former: Former) -> Survivors | None: ...


class DatasetSampler(Sampler):
    datasets = 1

    def __init__(self, units: Units, past: Past, replacement: bool = False, weights: object = None) -> None:
        self._units, self._storage, self._replacement = units, units.storage, replacement
        self.length, self.item_count, self.is_shared = len(units), units.item_count, units.storage.is_shared
        self.most_items, grouped = units.most_items, units.grouped()
        self._by_content = {units.storage.snapshot.content: (units, grouped)}
        self._weights = None if weights is None else RowWeights(weights, len(units), grouped.order)
        self._weights_mark = "" if self._weights is None else f"*{self._weights.digest}"
        self._view = units.digest + self._weights_mark
        self._latest: tuple[State, Order] | None = None
        self._past, self._sketches = past, dict[str, str]()
        self._holes: dict[State, Holes] = {}
        """The holes of each epoch that began before a takedown."""

    def first_state(self, shuffle: Mode, wishes: Wishes) -> State:
        state = self.epoch(State("", 0, "", "", 0, shuffle, wishes.seed, 1), 0)
        if shuffle != "lanes":
            return state
        lanes, shuffle_shards, piece = shuffle_for(*self._at(state.content), wishes)
        if self._replacement and piece is not None and piece < _FEWEST_TO_DRAW_FROM:
            piece *= -(-_FEWEST_TO_DRAW_FROM // piece)
        return replace(state, lanes=lanes, shuffle_shards=shuffle_shards, piece=piece)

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
        sketch = self._sketch(state)
        return self._as_stored(state).to_dict() | ({"sketch": sketch} if sketch else {})

    def loaded(self, state_dict: object, own: State) -> State:
        saved = State.from_dict(state_dict)
        if saved.view.partition("*")[2] != self._weights_mark[1:]:
            raise ConfigError(
                "The state was saved with other weights than this loader has. Pass the same ones to resume, or "
                "start an epoch with set_epoch() to change them."
            )
        assert isinstance(state_dict, Mapping)
        return self._resumed(saved, str(state_dict.get("sketch", "")))

    def draw(self, state: State, positions: Ints) -> Drawn:
        holes = self._holes_in(state)
        return self._draw(state, holes.in_order(positions) if holes else positions)

    def _draw(self, state: State, positions: Ints) -> Drawn:
        units, grouped = self._at(state.content)
        if state.shuffle == "none":  # Every epoch has the same batches then.
            return units.expand(positions, 0, 0)
        order = self._order(state)
        if self._replacement:
            generator = Permutations(np.array([_WORDS]), random_keys(1, _DRAWS, state.seed, state.epoch))
            words = generator.apply(np.zeros_like(positions), positions)
            is_global = state.shuffle == "global" or (state.order_version > 2 and order.lanes < state.lanes)
            places = order.redrawn(positions, words, is_global)
        else:
            places = order.rows(positions)
        return units.expand(grouped.units(places), state.seed, state.epoch)

    def lanes(self, state: State, cluster: Cluster) -> int:
        return 1 if self._holes_in(state) else self._lanes_apart(state, cluster)

    def _lanes_apart(self, state: State, cluster: Cluster) -> int:
        lanes = self._order(state).lanes
        if state.order_version < 3:
            return lanes
        enough = _LANES_A_NODE << (len(cluster.nodes) - 1).bit_length()
        return min(lanes, enough) if cluster.world_size > 1 else 1

    def lanes_of(self, state: State, positions: Ints, total: int | None = None) -> Ints:
        total = total or self._order(state).lanes
        positions = holes.in_order(positions) if (holes := self._holes_in(state)) else positions
        return bit_reversal(total).take(positions & (total - 1))

    def deal(self, state: State, steps: Steps, slots: Ints) -> Ints:
        """As `Sampler.deal`.

        Holes put the positions out of step with the lanes, so each step is sorted by lane here.
        """
        if len(steps.cluster.nodes) == 1 or not self._holes_in(state):
            return slots
        start = int(slots[0, 0] - (slots[0, 0] - steps.start) % steps.stride)
        width = min(steps.stride, state.rows - start)
        starts = start + np.arange(len(slots))[:, None] * width
        lanes = self.lanes_of(state, (starts + np.arange(width)).ravel()).reshape(-1, width)
        positions: Ints = starts + np.take_along_axis(lanes.argsort(kind="stable"), slots - starts, axis=1)
        return positions

    def bands(self, state: State, steps: Steps) -> list[Band]:
        if self._holes_in(state):
            lanes = self._lanes_apart(state, steps.cluster)
            steps = Steps(state.rows, state.position, steps.batch_size, steps.cluster, lanes, False)
        return [Band(lanes, steps.lanes) for lanes in steps.bands()]

    def shares(self, state: State, position: int, soon: int) -> tuple[np.ndarray, int]:
        return np.ones(1), sys.maxsize

    def feed(self, state: State, position: int, dataset: int) -> Feed:
        return Feed(state, position, partial(self._demand, state), int)

    def progress(self, state: State, given: int) -> list[Any]:
        state, sketch = self._as_stored(state), self._sketch(state)
        identity = "".join(one[:_DIGITS] for one in (state.dataset_id, state.content, state.view))
        place = state.version, state.rows, state.epoch, state.position
        shuffle = state.lanes, state.shuffle_shards or 0
        entry = list(_Progress(identity, *place, *shuffle, given, state.piece or 0, sketch))
        return entry if sketch else entry[:-1]

    def resumed_within(self, blend: State, seed: int, progress: Any) -> tuple[State, int]:
        types = list(_Progress.__annotations__.values())
        if not isinstance(progress, list | tuple) or list(map(type, progress)) not in (
            types,
            types[:-1],
            types[:-2],
        ):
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
            saved.lanes,
            saved.epoch,
            saved.position,
            saved.shuffle_shards or None,
            saved.piece or None,
            blend.order_version,
        )
        return self._resumed(state, saved.sketch), saved.given

    def _resumed(self, saved: State, sketch: str) -> State:
        """A saved state, matched to these units or to those before an append or a delete. Refuses any other."""
        own, snapshot = self.epoch(saved, saved.epoch), self._storage.snapshot
        if saved.dataset_id == own.dataset_id and saved.content != own.content:
            if saved.content in snapshot.earlier_rows:
                self._sketches[saved.content] = sketch
            elif self._weights is None and (resumed := self._after_takedown(saved, sketch)):
                return resumed
        units = self._at(saved.content)[0] if saved.content in snapshot.earlier_rows else self._units
        is_known = saved.view.partition("*")[0] in units.digests(saved.version) and saved.rows == len(units)
        if is_known:
            saved = replace(saved, view=units.digest + self._weights_mark)
            if units is not self._units and saved.dataset_id == own.dataset_id and self._weights is None:
                return saved
        if saved.dataset_id == own.dataset_id and (saved.content != own.content or not is_known):
            self._storage.snapshot.refuse_if_retired(saved.version)
        own.check_resumes(saved)
        return replace(saved, version=own.version)

    def _after_takedown(self, saved: State, sketch: str) -> State | None:
        units = self._past.survivors(Former(saved.version, saved.content, saved.view, sketch))
        if units is None or len(units) != saved.rows:
            return None
        saved = replace(saved, content=units.content, view=units.digest)
        self._by_content[saved.content], self._sketches[saved.content] = (units, units.grouped()), sketch
        if saved.shuffle != "none" and self._replacement:
            holes = Holes(positions_where(lambda some: _is_empty(self._draw(saved, some)), saved.rows))
        elif saved.shuffle == "none":
            holes = Holes(units.gone(0, 0))
        else:
            holes = Holes(self._order(saved).positions_of(units.gone(saved.seed, saved.epoch)))
        resumed = replace(
            saved, rows=saved.rows - len(holes), position=int(holes.counted(np.array(saved.position)))
        )
        self._holes[replace(resumed, position=0)] = holes
        return resumed

    def _holes_in(self, state: State) -> Holes | None:
        return self._holes.get(replace(state, position=0)) if self._holes else None

    def _as_stored(self, state: State) -> State:
        """The state as it is saved: its position counts the holes too, so that it survives further takedowns."""
        if not (holes := self._holes_in(state)):
            return state
        return replace(
            state, rows=state.rows + len(holes), position=int(holes.in_order(np.array(state.position)))
        )

    def _sketch(self, state: State) -> str:
        return self._sketches.get(state.content, self._past.sketch)

    def _at(self, content: str) -> tuple[Units, Grouped]:
        """The units of an epoch over this content: only the earlier ones, if it began before an append."""
        snapshot = self._storage.snapshot
        if content not in self._by_content and content in snapshot.earlier_rows:
            units = self._units.before(snapshot.earlier_rows[content])
            self._by_content[content] = units, units.grouped()
        return self._by_content.get(content) or self._by_content[snapshot.content]

    def _demand(self, state: State, band: Band) -> Demand:
        (units, grouped), order = self._at(state.content), self._order(state)
        holes, lanes = self._holes_in(state), band.among(order.lanes)
        # The shards of an earlier version may have been rewritten.
        shards = (
            self._at(self._storage.snapshot.content)[1] if isinstance(units, Survivors) else grouped
        ).members()
        total = int(self._storage.cached_sizes[shards].sum())
        pieces, places, skew = order.open_at_once(lanes)
        unit_bytes = min(units.bytes_each(total / max(order.size, 1)), total)
        open_bytes = (places + pieces * units.overlap) * unit_bytes * (1 + _PIECE_OVERHEAD_SHARE)
        share = len(lanes) / order.lanes
        open_share = places / share / max(order.size, 1)
        return Demand(
            visits=partial(_counted_visits, order, lanes, holes) if holes else partial(order.visits, lanes),
            rows_in=partial(units.rows_in, order=grouped.order),
            shards=shards,
            total=total,
            share=share,
            open_bytes=int(open_bytes) + pieces * _PIECE_OVERHEAD_BYTES,
            open_share=open_share,
            open_shards=len(shards) * open_share / skew,
            lanes=order.lanes,
            is_dense=2 * unit_bytes * order.size >= total,
            repeats=self._weights is None and units is self._units,
        )

    def _order(self, state: State) -> Order:
        key, latest = replace(state, position=0), self._latest
        if latest is None or latest[0] != key:
            _, ends, units, _ = self._at(state.content)[1]
            if self._weights is not None:
                order: Order = WeightedOrder(ends, self._weights, state)
            elif state.shuffle == "none" and units is not None:
                order = ScatteredOrder(ends, units)
            else:
                order = state.order(ends)
            self._latest = latest = key, order
        return latest[1]


def _counted_visits(order: Order, lanes: range, holes: Holes, start: int, stop: int) -> Visits:
    return holes.counted_visits(order.visits(lanes, *holes.in_order(np.array([start, stop])).tolist()))


def _is_empty(drawn: Drawn) -> np.ndarray:
    return np.asarray(drawn.items < 0 if drawn.counts is None else drawn.counts == 0)


def _whole(short: str, digests: Iterable[str]) -> str:
    return next((one for one in digests if one.startswith(short)), short)
