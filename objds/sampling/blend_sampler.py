"""The sampler of a mix: a blend chooses the source at each position, and that source's own sampler the item."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from objds.errors import ConfigError
from objds.format.digest import digest_of
from objds.ranks import Cluster
from objds.sampling.arrays import by_value, numbers_in
from objds.sampling.blend import NEVER, Blend, Schedule
from objds.sampling.blend_state import NUMBERS, BlendState, SourceState, Timeline, parse_blend_state
from objds.sampling.orders import Mode
from objds.sampling.permutation import Ints, scrambled
from objds.sampling.sampler import Band, Feed, Sampler
from objds.sampling.schedules import by_size, in_positions, one_after_another
from objds.sampling.shuffles import MOST_OPEN, Wishes
from objds.sampling.state import ADVICE, State
from objds.sampling.steps import MOST_POSITIONS, Steps
from objds.sampling.units import Drawn

_STEPS_SAMPLED = 256
# With fewer items a step on a node, the sources' lanes can keep in step, and a node gets one source alone.
_FEWEST_TO_SORT = 4


class BlendSampler(Sampler):
    def __init__(
        self, sources: Mapping[str, Sampler], firsts: Ints, schedule: Schedule | None, items: int
    ) -> None:
        """`firsts` has the mix's index of each source's first item. Without a `schedule`, each item comes once."""
        self._names, self._sources, self._firsts = list(sources), list(sources.values()), firsts
        self._each_once, self.item_count = schedule is None, items
        lengths = [one.length for one in self._sources]
        if schedule is None:
            self._schedule, self.length = by_size(lengths), sum(lengths)
        else:
            rates = [Fraction(one.length, one.item_count) for one in self._sources]
            self._schedule, self.length = in_positions(schedule, items, rates)
        self._digest = digest_of([repr([self._names, schedule and self._schedule]).encode()])[:16]
        self._largest_shares = np.array([shares for _, shares in self._schedule], np.float64).max(axis=0)
        self._first_datasets = np.cumsum([0, *(one.datasets for one in self._sources)])
        self.most_items = max(one.most_items for one in self._sources)
        self.datasets = int(self._first_datasets[-1])
        self.is_shared = any(one.is_shared for one in self._sources)
        self._wishes = Wishes(0)
        self._passes: dict[int, tuple[Timeline, int, State]] = {}

    def first_state(self, shuffle: Mode, wishes: Wishes) -> State:
        self._wishes, lanes = wishes, max(wishes.lanes or 1, MOST_OPEN)
        state = BlendState("", 0, self._digest, "", self.length, shuffle, wishes.seed, lanes)
        starts = [self._first_state_of(number, state) for number in range(len(self._sources))]
        return self._with_timeline(state, 0, [SourceState(one, 0) for one in starts], {})

    def epoch(self, state: State, epoch: int, step: int = 1) -> State:
        assert isinstance(state, BlendState)
        later, timeline = epoch - state.epoch, state.timeline
        # What drop_last leaves of an epoch begins the next, or a source would lose items of its pass.
        step = 1 if self._each_once else step
        each, this = self.length - self.length % step, state.rows - (state.rows - state.position) % step
        drawn = max(0, state.drawn + later * each + (this - each) * (later > 0))
        state = replace(state, epoch=epoch, position=0, rows=self.length, drawn=drawn)
        if not self._each_once and drawn >= timeline.origin:
            return state
        sources = [
            SourceState(source.epoch(one, max(0, one.epoch + later) * self._each_once), 0)
            for source, (one, _) in zip(self._sources, timeline.sources, strict=True)
        ]
        return self._with_timeline(state, drawn * self._each_once, sources, timeline.dropped)

    def abandoned(self, state: State) -> State:
        """The state after leaving an epoch early: the schedule and the sources go on from what the loop took."""
        assert isinstance(state, BlendState)
        if not self._each_once:
            return replace(state, rows=state.position)
        sources = [
            SourceState(source.abandoned(now), given)
            for source, (now, given) in zip(self._sources, self._source_states(state), strict=True)
        ]
        return self._with_timeline(state, state.timeline.origin, sources, state.timeline.dropped)

    def saved(self, state: State) -> dict[str, Any]:
        assert isinstance(state, BlendState)
        named = zip(self._names, self._sources, self._source_states(state), strict=True)
        return {
            **{name: getattr(state, name) for name in NUMBERS},
            "shuffle": state.shuffle,
            "weights": state.content,
            "origin": state.timeline.origin,
            "sources": {**state.timeline.dropped, **{name: one.progress(*now) for name, one, now in named}},
        }

    def loaded(self, state_dict: object, own: State) -> State:
        state, origin, saved = parse_blend_state(state_dict)
        own.require_shuffle(state)
        resumed = {
            number: self._resumed(number, state, saved[name])
            for number, name in enumerate(self._names)
            if name in saved
        }
        dropped = {name: saved[name] for name in saved.keys() - set(self._names)}
        # Rows that were deleted since make an epoch without weights shorter.
        left = sum(one.state.rows - one.state.position for one in resumed.values())
        is_shorter = self._each_once and left < state.rows - state.position
        if state.content == self._digest and len(resumed) == len(self._sources) and not is_shorter:
            return self._with_timeline(state, origin, list(resumed.values()), dropped)
        states = self._with_newcomers(state, {number: one.state for number, one in resumed.items()})
        if self._each_once and state.position == state.rows:
            states = [replace(one, position=one.rows) for one in states]
        elif self._each_once:
            state = replace(state, rows=state.position + sum(one.rows - one.position for one in states))
        state, origin = replace(state, content=self._digest), state.drawn + state.position
        return self._with_timeline(state, origin, [SourceState(one, 0) for one in states], dropped)

    def draw(self, state: State, positions: Ints) -> Drawn:
        parts = []
        for number, epoch, places, within in self._by_pass(state, positions):
            drawn = self._sources[number].draw(epoch, within)
            parts.append((places, drawn._replace(items=drawn.items + self._firsts[number])))
        return _interleaved(parts, len(positions))

    def lanes(self, state: State, cluster: Cluster) -> int:
        return 1

    def lanes_of(self, state: State, positions: Ints, total: int | None = None) -> Ints:
        lanes = np.empty_like(positions)
        for number, epoch, places, within in self._by_pass(state, positions):
            lanes[places] = self._sources[number].lanes_of(epoch, within, total or state.lanes)
        return lanes

    def deal(self, state: State, steps: Steps, slots: Ints) -> Ints:
        """A step is cut over the nodes by its items' lanes in their sources.

        A node's ranks take its part in a random turn, since a fixed one could keep in step with the blend, and give
        a rank the same source for ever.
        """
        assert isinstance(state, BlendState)
        cluster, by_lane = steps.cluster, _deals_by_lane(state, steps)
        if cluster.world_size == 1:
            return slots
        start = int(slots[0, 0] - (slots[0, 0] - steps.start) % steps.stride)
        width = min(steps.stride, state.rows - start)
        ranks = cluster.node_ranks if by_lane else range(cluster.world_size)
        first, stop = (-(-edge * width // cluster.world_size) for edge in (ranks.start, ranks.stop))
        starts = start + np.arange(len(slots))[:, None] * width
        within = slots - starts
        if width == steps.stride:
            turns = _noise(state.drawn + starts) % len(ranks) * steps.batch_size
            within = first + (within - first + turns) % (stop - first)
        if by_lane:
            everyone = start + np.arange(len(slots) * width)
            keys = self.lanes_of(state, everyone) << 16 | _noise(state.drawn + everyone) & 0xFFFF
            offsets = keys.reshape(-1, width).argsort(kind="stable")
            offsets[:, first:stop].sort()
            within = np.take_along_axis(offsets, within, axis=1)
        positions: Ints = starts + within
        return positions

    def bands(self, state: State, steps: Steps) -> list[Band]:
        """Each node's band, estimated from the coming steps. A row outside its node's band is merely not read ahead."""
        nodes = steps.cluster.nodes
        if not _deals_by_lane(state, steps):
            return [Band(range(state.lanes), state.lanes)] * len(nodes)
        count = max(1, min(_STEPS_SAMPLED, MOST_POSITIONS // steps.stride))
        lanes = np.sort(
            self.lanes_of(state, state.position + np.arange(count * steps.stride)).reshape(count, -1)
        )
        edges = np.cumsum((0, *nodes)) * steps.batch_size
        low, high = lanes[:, edges[:-1]].min(axis=0).tolist(), lanes[:, edges[1:] - 1].max(axis=0).tolist()
        return [Band(range(first, last + 1), state.lanes) for first, last in zip(low, high, strict=True)]

    def shares(self, state: State, position: int, soon: int) -> tuple[np.ndarray, int]:
        assert isinstance(state, BlendState)
        blend, now = state.timeline.blend, state.drawn + position
        own = np.array([blend.shares(now), blend.shares(now + soon)], np.float64).max(axis=0)
        change, shares = min(blend.phase_end(now), blend.phase_end(now + soon) - soon) - state.drawn, []
        for number, (source, share) in enumerate(zip(self._sources, own.tolist(), strict=True)):
            epoch, place, position_of = self._place_of(state, position, number)
            its, its_change = source.shares(epoch, place, int(soon * share))
            shares.append(its * share)
            if share and its_change < NEVER // 2:
                change = min(change, max(position + 1, position_of(min(its_change, epoch.rows))))
        return np.concatenate(shares), change

    def feed(self, state: State, position: int, dataset: int) -> Feed:
        assert isinstance(state, BlendState)
        number = int(self._first_datasets.searchsorted(dataset, "right")) - 1
        epoch, place, position_of = self._place_of(state, position, number)
        inner = self._sources[number].feed(epoch, place, dataset - int(self._first_datasets[number]))
        return inner._replace(
            position_of=lambda later: position_of(min(inner.position_of(later), epoch.rows))
        )

    def progress(self, state: State, given: int) -> dict[str, Any]:
        return self.saved(state) | {"given": given}

    def resumed_within(self, blend: State, seed: int, progress: Any) -> tuple[State, int]:
        if not isinstance(progress, Mapping) or type(progress.get("given")) is not int:
            raise ConfigError(f"Its entry in the state's 'sources' is not that of a mix. {ADVICE}")
        return self.loaded(progress, blend), progress["given"]

    def _first_state_of(self, number: int, state: State) -> State:
        """A source's first state. The sources divide `shuffle_shards` by their weights."""
        _, lanes, shards, share = self._wishes
        part = float(self._largest_shares[number] / self._largest_shares.sum())
        wishes = Wishes(self._seed(state, number), lanes, shards and shards * part, share * part)
        first = self._sources[number].first_state(state.shuffle, wishes)
        return replace(first, order_version=state.order_version)  # A saved mix holds one for all its sources.

    def _with_newcomers(self, state: State, states: dict[int, State]) -> list[State]:
        """The sources' states after a change of weights or sources. Those that have given nothing start afresh."""
        if state.content != self._digest:
            states = {number: one for number, one in states.items() if one.epoch or one.position}
        return [states.get(one) or self._first_state_of(one, state) for one in range(len(self._sources))]

    def _resumed(self, number: int, state: State, progress: Any) -> SourceState:
        try:
            return SourceState(
                *self._sources[number].resumed_within(state, self._seed(state, number), progress)
            )
        except ConfigError as error:
            raise ConfigError(
                f"The source {self._names[number]!r} can't resume. {error} Under a new name it starts afresh."
            ) from None

    def _seed(self, state: State, number: int) -> int:
        """A source's seed, from its name: two of one size aren't read in step, and none depends on the others."""
        return int(digest_of([f"{state.seed} {self._names[number]!a}".encode()])[:15], 16)

    def _with_timeline(
        self, state: BlendState, origin: int, sources: Sequence[SourceState], dropped: Mapping[str, Any]
    ) -> BlendState:
        schedule, left = self._schedule, [one.rows - one.position + given for one, given in sources]
        if self._each_once and any(left):
            schedule = one_after_another(left, origin) if state.shuffle == "none" else by_size(left)
        lengths = [one.length for one in self._sources]
        return replace(
            state,
            view=repr([(one.lanes, one.shuffle_shards, one.piece) for one, _ in sources]),
            timeline=Timeline(Blend(schedule, origin), origin, sources, lengths, dropped),
        )

    def _source_states(self, state: BlendState) -> Iterator[SourceState]:
        """Each source's state at the blend's position."""
        timeline = state.timeline
        given = np.array(timeline.blend.counts(state.drawn + state.position))
        # A pass that has just ended is still the current one, or an epoch without weights would begin another.
        moved = given > np.array([one.given for one in timeline.sources])
        _, passes, positions = timeline.places_after(np.arange(len(given)), given - moved)
        for number, (now, _) in enumerate(timeline.sources):
            if moved[number]:
                now = replace(
                    self._pass(timeline, number, int(passes[number])), position=int(positions[number]) + 1
                )
            yield SourceState(now, int(given[number]))

    def _pass(self, timeline: Timeline, number: int, later: int) -> State:
        """The state of one of a source's passes."""
        own = timeline.sources[number].state
        if not later:
            return own
        known = self._passes.get(number)
        if known is None or known[0] is not timeline or known[1] != later:
            known = timeline, later, self._sources[number].epoch(own, max(0, own.epoch + later))
            self._passes[number] = known
        return known[2]

    def _by_pass(self, state: State, positions: Ints) -> Iterator[tuple[int, State, Ints, Ints]]:
        """These positions by source and pass: the source, the pass's state, their indices, and its own positions."""
        assert isinstance(state, BlendState)
        timeline = state.timeline
        for number, (places, its) in timeline.draws(state.drawn + positions).items():
            ends = np.array([its.min(), its.max()])
            _, (lowest, highest), (place, _) = timeline.places_after(np.full(2, number), ends)
            if lowest == highest:
                yield number, self._pass(timeline, number, int(lowest)), places, its + (place - ends[0])
                continue
            _, passes, within = timeline.places_after(np.full(len(its), number), its)
            for later, some in by_value(passes - lowest):
                yield number, self._pass(timeline, number, int(lowest) + later), places[some], within[some]

    def _place_of(
        self, state: BlendState, position: int, number: int
    ) -> tuple[State, int, Callable[[int], int]]:
        """A source's pass at this position, its position in it, and a map from its later positions to the blend's."""
        timeline, now = state.timeline, state.drawn + position
        given, (_, passes, places) = timeline.at(now)
        place = int(places[number])

        def position_of(later: int) -> int:
            return timeline.blend.position_of(number, given[number] - place + later, now) - state.drawn

        return self._pass(timeline, number, int(passes[number])), place, position_of


def _deals_by_lane(state: State, steps: Steps) -> bool:
    nodes = steps.cluster.nodes
    return len(nodes) > 1 and state.shuffle == "lanes" and min(nodes) * steps.batch_size >= _FEWEST_TO_SORT


def _interleaved(parts: list[tuple[Ints, Drawn]], count: int) -> Drawn:
    """The draws of several sources, each given with the places of its positions."""
    counts = None
    if parts[0][1].counts is not None:
        counts = np.empty(count, np.int64)
        for places, drawn in parts:
            assert drawn.counts is not None
            counts[places] = drawn.counts
        starts, count = counts.cumsum() - counts, int(counts.sum())
        parts = [(numbers_in(starts[places], counts[places]), drawn) for places, drawn in parts]
    items = np.empty(count, np.int64)
    formers = np.full(count, None) if any(drawn.formers is not None for _, drawn in parts) else None
    for places, drawn in parts:
        items[places] = drawn.items
        if formers is not None and drawn.formers is not None:
            formers[places] = drawn.formers
    return Drawn(items, counts, formers)


def _noise(numbers: Ints) -> Ints:
    return (scrambled(numbers.astype(np.uint64)) >> np.uint64(1)).astype(np.int64)
