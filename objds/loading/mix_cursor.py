"""The cursor over a mix: a blend chooses the source at each position, and that source's own cursor the item."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import accumulate

import numpy as np

from objds.errors import ConfigError
from objds.loading.cursor import Block, Cursor, Tail
from objds.loading.mix_sources import first_states, resumed_states
from objds.loading.source_cursor import SourceCursor
from objds.sampling.blend import Blend, Schedule
from objds.sampling.forecast import LARGE_WASTE, NEGLIGIBLE_BYTES, checked_lanes
from objds.sampling.mixing import Course, Draws, MixState, Progress, Track, saved_mix
from objds.sampling.orders import Mode, bit_reversal
from objds.sampling.permutation import Ints, _mix
from objds.sampling.residency import Residency
from objds.sampling.state import State
from objds.views.mixed import MixedItems, by_value

_MOST_AT_ONCE = 2**19
_STEPS_SAMPLED = 256
# With fewer items a step on a node, the sources' lanes can keep in step, and a node gets one source alone.
_FEWEST_TO_SORT = 4


class MixCursor(Cursor):
    items: MixedItems

    def __init__(self, items: MixedItems, batch_size: int, tail: Tail, replacement: bool = False) -> None:
        super().__init__(items, batch_size, tail)
        self.sources = [SourceCursor(one, batch_size, tail, replacement) for one in items.sources]
        self.own_limit = min(filter(None, (one.own_limit for one in self.sources)), default=None)
        cached = (one for one in self.sources if not one.items.storage.options.index)
        self._one_a_cache = list({one.items.storage.options.cache.path: one for one in cached}.values())
        self._most_shards: int | None = None

    def first_state(self, shuffle: Mode, seed: int, lanes: int | None, shuffle_shards: int | None) -> State:
        seed, lanes, self._most_shards = checked_lanes(seed, lanes, shuffle_shards)
        state = MixState("", 0, self.items.digest, "", len(self.items), shuffle, seed, lanes)
        everyone = range(len(self.sources))
        starts = first_states(self.items, self.sources, everyone, state, self._most_shards, self.own_limit)
        return self._on_course(state, 0, [Track(one, 0) for one in starts], {})

    def loaded(self, state_dict: object, own: State) -> State:
        state, origin, saved = saved_mix(state_dict)
        own.require_shuffle(state)
        items = self.items
        states = resumed_states(items, self.sources, state, saved, self._most_shards, self.own_limit)
        dropped = {name: saved[name] for name in saved.keys() - set(items.names)}
        if state.content == items.digest and saved.keys() >= set(items.names):
            tracks = [Track(one, saved[name].given) for name, one in zip(items.names, states, strict=True)]
            return self._on_course(state, origin, tracks, dropped)
        if items.each_once and state.position == state.rows:
            states = [replace(one, position=one.rows) for one in states]
        elif items.each_once:
            state = replace(state, rows=state.position + sum(one.rows - one.position for one in states))
        state = replace(state, content=items.digest)
        return self._on_course(
            state, state.drawn + state.position, [Track(one, 0) for one in states], dropped
        )

    def epoch(self, state: State, epoch: int) -> State:
        assert isinstance(state, MixState)
        later, length, course = epoch - state.epoch, len(self.items), state.course
        # What drop_last leaves of an epoch begins the next, or a source would lose items of its pass.
        step = self.stride if self.tail == "drop" and not self.items.each_once else 1
        each, this = length - length % step, state.rows - (state.rows - state.position) % step
        drawn = max(0, state.drawn + later * each + (this - each) * (later > 0))
        state = replace(state, epoch=epoch, position=0, rows=length, drawn=drawn)
        if not self.items.each_once and drawn >= course.origin:
            return state
        tracks = [
            Track(cursor.epoch(one, max(0, one.epoch + later) * self.items.each_once), 0)
            for cursor, (one, _) in zip(self.sources, course.tracks, strict=True)
        ]
        return self._on_course(state, drawn * self.items.each_once, tracks, course.dropped)

    def cache_limit(self) -> int | None:
        return min(filter(None, (one.cache_limit() for one in self._one_a_cache)), default=None)

    def review(self, state: State, limit: int | None) -> str | None:
        assert isinstance(state, MixState)
        if state.shuffle == "none":
            return None
        sources, bands = np.flatnonzero(self.items.largest_shares).tolist(), self.bands(state)
        cursors, starts = (
            [self.sources[one] for one in sources],
            [state.course.tracks[one].state for one in sources],
        )
        sizes = [
            cursor.sizes(cursor.grouped_in(start)) for cursor, start in zip(cursors, starts, strict=True)
        ]
        each, total = list(zip(cursors, starts, sizes, strict=True)), sum(int(one.sum()) for one in sizes)

        def residencies(band: range) -> Iterator[Residency]:
            for cursor, start, its in each:
                yield Residency(cursor.spans(start, band_of(cursor, start, band, state.lanes)), its)

        if limit is not None and total > limit:
            need = max(sum(one.need for one in residencies(band)) for band in set(bands))
            if need > limit:
                raise ConfigError(
                    f"cache_limit is {limit} bytes, too small for the shards that the {len(each)} sources of this "
                    f"mix keep open. Use cache_limit={need} or more, or open some of them with index=True."
                )
        if len(bands) == 1 or total < NEGLIGIBLE_BYTES or state.shuffle != "lanes":
            return None
        shared = sum(
            its.sum() * sum(len(band_of(cursor, start, band, state.lanes)) for band in bands) / start.lanes
            for cursor, start, its in each
        )
        if shared <= LARGE_WASTE * total:
            return None
        return (
            f"On {len(bands)} nodes, this mix downloads about {shared / total:.2f} times what it reads. Larger "
            "steps, more lanes or a larger cache_limit would bring that down."
        )

    def pass_of(self, state: MixState, source: int, later: int) -> State:
        """The start of a source's pass, counted from that of its track."""
        own = state.course.tracks[source].state
        if later > 0:
            return self.sources[source].epoch(own, own.epoch + later)
        return replace(own, epoch=max(0, own.epoch + later), position=0)

    def bands(self, state: MixState) -> list[range]:
        """The lanes that each node draws from, in the coming steps. A row outside them is merely not read ahead."""
        nodes, stride = self.cluster.nodes, self.stride
        if not self._deals_by_lane(state):
            return [range(state.lanes)] * len(nodes)
        steps = max(1, min(_STEPS_SAMPLED, _MOST_AT_ONCE // stride))
        draws = state.course.draws(state.drawn + state.position, steps * stride)
        lanes = np.sort(_lanes_of(state, draws).reshape(steps, stride))
        edges = np.cumsum((0, *nodes)) * self.batch_size
        low, high = lanes[:, edges[:-1]].min(axis=0), lanes[:, edges[1:] - 1].max(axis=0)
        return [range(first, last + 1) for first, last in zip(low.tolist(), high.tolist(), strict=True)]

    def blocks(self, state: State) -> Iterator[Block]:
        assert isinstance(state, MixState)
        stride, at_once = self.stride, max(1, _MOST_AT_ONCE // self.stride)
        for all_slots, real in self.steps(state).blocks(self.tail == "pad"):
            for slots in np.split(all_slots, range(at_once, len(all_slots), at_once)):
                start = int(slots[0, 0] - (slots[0, 0] - state.position) % stride)
                draws = state.course.draws(state.drawn + start, min(len(slots) * stride, state.rows - start))
                if self.cluster.world_size > 1:
                    slots = self._dealt(state, start, slots, draws)
                    draws = Draws(*(one.take(slots.ravel() - start) for one in draws))
                yield Block(self._tickets(state, draws).reshape(slots.shape), slots, real)

    def indices(self, state: State, positions: Ints) -> Ints:
        assert isinstance(state, MixState)
        return self._tickets(state, _draws_at(state, positions))

    def _lanes(self, state: State) -> int:
        return 1

    def _lane_of(self, state: State, positions: Ints) -> Ints:
        assert isinstance(state, MixState)
        return _lanes_of(state, _draws_at(state, positions))

    def _deals_by_lane(self, state: MixState) -> bool:
        nodes = self.cluster.nodes
        return len(nodes) > 1 and state.shuffle == "lanes" and min(nodes) * self.batch_size >= _FEWEST_TO_SORT

    def _dealt(self, state: MixState, start: int, slots: Ints, draws: Draws) -> Ints:
        """The positions that fall to these slots of their steps.

        A step is cut over the nodes by its items' lanes in their sources. A node's ranks take its part in a random
        turn, since a fixed one could keep in step with the blend, and give a rank the same source for ever.
        """
        cluster, width = self.cluster, len(draws.sources) // len(slots)
        by_lane = self._deals_by_lane(state)
        ranks = cluster.node_ranks if by_lane else range(cluster.world_size)
        first, stop = (-(-edge * width // cluster.world_size) for edge in (ranks.start, ranks.stop))
        starts = start + np.arange(len(slots))[:, None] * width
        within = slots - starts
        if width == self.stride:
            turns = _noise(state.drawn + starts) % len(ranks) * self.batch_size
            within = first + (within - first + turns) % (stop - first)
        if by_lane:
            ties = _noise(state.drawn + start + np.arange(len(draws.sources))) & 0xFFFF
            offsets = (_lanes_of(state, draws) << 16 | ties).reshape(-1, width).argsort(kind="stable")
            offsets[:, first:stop].sort()
            within = np.take_along_axis(offsets, within, axis=1)
        positions: Ints = starts + within
        return positions

    def _tickets(self, state: MixState, draws: Draws) -> Ints:
        tickets = np.empty(len(draws.sources), np.int64)
        for source, places in by_value(draws.sources):
            passes = draws.passes.take(places)
            lowest = int(passes.min())
            for later, some in by_value(passes - lowest) if passes.max() > lowest else [(0, slice(None))]:
                own, its = self.pass_of(state, source, lowest + later), places[some]
                tickets[its] = self.sources[source].indices(own, draws.positions.take(its))
        tickets += self.items.starts.take(draws.sources)
        return tickets

    def _on_course(
        self, state: MixState, origin: int, tracks: Sequence[Track], dropped: Mapping[str, Progress]
    ) -> MixState:
        items = self.items
        left = [one.rows - one.position + given for one, given in tracks]
        schedule = (
            _each_once(left, origin, state.shuffle) if items.each_once and any(left) else items.schedule
        )
        named = dict(zip(items.names, tracks, strict=True))
        return replace(
            state,
            view=repr([(one.lanes, one.shuffle_shards) for one, _ in tracks]),
            course=Course(Blend(schedule, origin), origin, named, items.sizes, dropped),
            latest=tuple(cursor.epoch(one, 0) for cursor, (one, _) in zip(self.sources, tracks, strict=True)),
        )


def band_of(cursor: SourceCursor, start: State, band: range, lanes: int) -> range:
    """A band of the mix's lanes, as those of a source, which may have fewer."""
    each = lanes // cursor.order(start).lanes
    return range(band.start // each, (band.stop - 1) // each + 1)


def _each_once(left: list[int], origin: int, shuffle: Mode) -> Schedule:
    """Sources with so many items left, which all end together; or without a shuffle, one after the other."""
    if shuffle != "none":
        total = sum(left)
        return [(0, [Fraction(count, total) for count in left])]
    starts = accumulate(left, initial=origin)
    return [
        (start, [0] * source + [1] + [0] * (len(left) - source - 1))
        for source, (start, count) in enumerate(zip(starts, left, strict=False))
        if count
    ]


def _draws_at(state: MixState, positions: Ints) -> Draws:
    first = int(positions.min())
    draws = state.course.draws(state.drawn + first, int(positions.max()) + 1 - first)
    return Draws(*(one.take(positions - first) for one in draws))


def _lanes_of(state: MixState, draws: Draws) -> Ints:
    return bit_reversal(state.lanes).take(draws.positions & (state.lanes - 1))


def _noise(numbers: Ints) -> Ints:
    return (_mix(numbers.astype(np.uint64)) >> np.uint64(1)).astype(np.int64)
