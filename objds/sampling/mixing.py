"""Where a mix is, and each of its sources. Its saved form is stored data: later releases must resume from it.

A mix's items are counted on through its epochs, and a source's through its passes, each of which is an epoch of
that source.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from objds.errors import ConfigError, RowIndexError
from objds.sampling.blend import Blend
from objds.sampling.permutation import Ints
from objds.sampling.state import ADVICE, State, require_known_version

_DIGITS = 8
_NUMBERS = ("seed", "lanes", "rows", "epoch", "position", "drawn")


class Progress(NamedTuple):
    """What is saved of a source."""

    identity: str
    """The first digits of its dataset's id, its content and its view."""
    version: int
    rows: int
    epoch: int
    position: int
    lanes: int
    shuffle_shards: int
    given: int
    """How many items it has given since the weights last changed."""

    @property
    def digests(self) -> list[str]:
        return [self.identity[at : at + _DIGITS] for at in range(0, 3 * _DIGITS, _DIGITS)]


class Track(NamedTuple):
    """Once it has given so many items of the blend, a source is at this state."""

    state: State
    given: int


class Draws(NamedTuple):
    sources: Ints
    passes: Ints
    """Counted from that of the source's track."""
    positions: Ints


class Course:
    """Which source gives each item from `origin` on, and where in which of its passes."""

    def __init__(
        self,
        blend: Blend,
        origin: int,
        tracks: Mapping[str, Track],
        sizes: Sequence[int],
        dropped: Mapping[str, Progress],
    ) -> None:
        """`sizes` are the lengths of later passes, which an append makes longer than a track's own."""
        self.blend, self.origin, self.dropped = blend, origin, dropped
        self.names, self.tracks = list(tracks), list(tracks.values())
        self._shifts = np.array([state.position - given for state, given in self.tracks])
        self._first_sizes, self._sizes = np.array([state.rows for state, _ in self.tracks]), np.array(sizes)

    def draws(self, start: int, count: int) -> Draws:
        if start < self.origin:
            raise RowIndexError(
                "That step comes before the resume that changed the mix's weights or sources."
            )
        return self.located(*self.blend.draws(start, count))

    def located(self, sources: Ints, given: Ints) -> Draws:
        """Where these sources are, once each has given so many."""
        places, first = given + self._shifts.take(sources), self._first_sizes.take(sources)
        later = places >= first
        sizes = np.where(later, self._sizes.take(sources), first)
        passes, positions = np.divmod(places - first * later, sizes)
        return Draws(sources, passes + later, positions)


@dataclass(frozen=True)
class MixState(State):
    """`content` stands for the weights, and `view` for how many shards each source mixes."""

    drawn: int = field(default=0, compare=False)
    """The items before this epoch."""
    course: Course = field(default=None, compare=False)  # type: ignore[assignment]
    latest: tuple[State, ...] = field(default=(), compare=False)
    """Each source as it is now, for the passes after that of its track."""

    def to_dict(self) -> dict[str, Any]:
        course = self.course
        given = np.array(course.blend.counts(self.drawn + self.position))
        # A pass that has just ended is still the current one, or an epoch without weights would begin another.
        moved = given > np.array([track.given for track in course.tracks])
        _, passes, positions = course.located(np.arange(len(given)), given - moved)
        sources = {name: list(progress) for name, progress in course.dropped.items()}
        for source, (name, (state, _)) in enumerate(zip(course.names, course.tracks, strict=True)):
            later, position = (
                (int(passes[source]), int(positions[source]) + 1) if moved[source] else (0, state.position)
            )
            now = self.latest[source] if later else state
            identity = "".join(one[:_DIGITS] for one in (now.dataset_id, now.content, now.view))
            place = now.version, now.rows, state.epoch + later, position
            sources[name] = [identity, *place, state.lanes, state.shuffle_shards or 0, int(given[source])]
        numbers = {name: getattr(self, name) for name in _NUMBERS}
        described = {"shuffle": self.shuffle, "weights": self.content, "origin": course.origin}
        return {"order_version": 2, **numbers, **described, "sources": sources}


def saved_mix(saved: object) -> tuple[MixState, int, dict[str, Progress]]:
    """The state without its course, that course's origin, and each source's progress."""
    saved = require_known_version(saved)
    if "sources" not in saved:
        raise ConfigError("The state is from a loader over one dataset, and this one reads a mix.")
    kinds = dict.fromkeys([*_NUMBERS, "origin"], int) | {"shuffle": str, "weights": str}
    wrong = [name for name, kind in kinds.items() if type(saved.get(name)) is not kind]
    sources, types = saved["sources"], [str] + [int] * (len(Progress._fields) - 1)
    if not isinstance(sources, Mapping) or not all(
        isinstance(one, list | tuple) and list(map(type, one)) == types and len(one[0]) == 3 * _DIGITS
        for one in sources.values()
    ):
        wrong.append("sources")
    if wrong or not 0 <= saved["origin"] <= saved["drawn"] + saved["position"]:
        raise ConfigError(f"The state's {[*wrong, 'origin'][0]!r} is missing or wrong. {ADVICE}")
    numbers = {name: saved[name] for name in _NUMBERS}
    state = MixState("", 0, saved["weights"], "", shuffle=saved["shuffle"], **numbers)
    return state, saved["origin"], {name: Progress(*one) for name, one in sources.items()}
