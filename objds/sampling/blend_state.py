"""Where a blend is, and each of its sources.

A blend's positions are counted on through its epochs, and a source's through its passes, which are its own epochs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from objds.errors import ConfigError, RowIndexError
from objds.sampling.blend import Blend, Draws
from objds.sampling.permutation import Ints
from objds.sampling.state import ADVICE, State, require_known_version

NUMBERS = ("seed", "lanes", "rows", "epoch", "position", "drawn", "order_version")


class SourceState(NamedTuple):
    """A source's state after `given` draws."""

    state: State
    given: int


class Places(NamedTuple):
    """For each of some draws: its source, that source's pass, and the position in it."""

    sources: Ints
    passes: Ints
    """The number of the pass, counted from the epoch of the source's `SourceState`."""
    positions: Ints


class Timeline:
    """Which source gives each position from `origin` on, and from where in which of its passes."""

    def __init__(
        self,
        blend: Blend,
        origin: int,
        sources: Sequence[SourceState],
        lengths: Sequence[int],
        dropped: Mapping[str, Any],
    ) -> None:
        """`lengths` are those of the sources' later passes, which an append makes longer than the current one.

        `dropped` has the saved progress of sources that have left the mix, and may come back.
        """
        self.blend, self.origin, self.sources, self.dropped = blend, origin, sources, dropped
        self._shifts = np.array([state.position - given for state, given in sources])
        self._first_lengths, self._lengths = np.array([state.rows for state, _ in sources]), np.array(lengths)
        self._latest: tuple[int, list[int], Places] | None = None

    def draws(self, positions: Ints) -> dict[int, Draws]:
        if positions.min() < self.origin:
            raise RowIndexError(
                "That step comes before the resume that changed the mix's weights or sources."
            )
        return self.blend.draws(positions)

    def places_after(self, sources: Ints, given: Ints) -> Places:
        """Where these sources are after `given` draws each."""
        places, first = given + self._shifts.take(sources), self._first_lengths.take(sources)
        later = places >= first
        lengths = np.where(later, self._lengths.take(sources), first)
        passes, positions = np.divmod(places - first * later, lengths)
        return Places(sources, passes + later, positions)

    def at(self, position: int) -> tuple[list[int], Places]:
        """Each source's draws before this position, and where its next one comes from."""
        latest = self._latest
        if latest is None or latest[0] != position:
            given = self.blend.counts(position)
            self._latest = latest = position, given, self.places_after(np.arange(len(given)), np.array(given))
        return latest[1:]


@dataclass(frozen=True)
class BlendState(State):
    """A mix's state. `content` is a digest of the weights, and `view` of how each source is shuffled."""

    drawn: int = field(default=0, compare=False)
    """The number of positions before this epoch."""
    timeline: Timeline = field(default=None, compare=False)  # type: ignore[assignment]


def parse_blend_state(saved: object) -> tuple[BlendState, int, Mapping[str, Any]]:
    """The state without its timeline, that timeline's origin, and each source's progress."""
    saved = require_known_version(saved)
    if "sources" not in saved:
        raise ConfigError("The state is from a loader over one dataset, and this one reads a mix.")
    kinds = dict.fromkeys([*NUMBERS, "origin"], int) | {"shuffle": str, "weights": str}
    wrong = [name for name, kind in kinds.items() if type(saved.get(name)) is not kind]
    if not isinstance(saved["sources"], Mapping):
        wrong.append("sources")
    if wrong or not 0 <= saved["origin"] <= saved["drawn"] + saved["position"]:
        raise ConfigError(f"The state's {[*wrong, 'origin'][0]!r} is missing or wrong. {ADVICE}")
    numbers = {name: saved[name] for name in NUMBERS}
    state = BlendState("", 0, saved["weights"], "", shuffle=saved["shuffle"], **numbers)
    return state, saved["origin"], saved["sources"]
