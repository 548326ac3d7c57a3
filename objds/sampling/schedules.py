"""The weights of a mix: from what users give to the schedule of a blend."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

from objds.checks import whole_number
from objds.errors import ConfigError
from objds.sampling.blend import Schedule

Weights: TypeAlias = Mapping[str, float] | Sequence[tuple[int, Mapping[str, float]]]
MOST_PHASES = 10_000


def schedule_of(weights: Weights, names: Sequence[str]) -> Schedule:
    phases: Any = [(0, weights)] if isinstance(weights, Mapping) else weights
    if not (isinstance(phases, list | tuple) and phases and all(map(_is_phase, phases))):
        raise ConfigError(
            f"weights is a dict by source, or a list of (items drawn, such a dict), not {weights!r:.80}."
        )
    if len(phases) > MOST_PHASES:
        raise ConfigError(
            f"A schedule has at most {MOST_PHASES:,} entries, and this one has {len(phases):,}."
        )
    starts = [whole_number("The start of an entry of weights", start, 0, 2**61) for start, _ in phases]
    if starts[0] or sorted(set(starts)) != starts:
        raise ConfigError(f"A schedule starts at 0 and ascends, and these weights start at {starts!r:.80}.")
    named = {name for _, given in phases for name in given}
    if unknown := sorted(named.difference(names), key=repr):
        raise ConfigError(f"weights names {unknown[0]!r}, and the sources are {list(names)!r:.200}.")
    if missing := [name for name in names if name not in named]:
        raise ConfigError(f"The source {missing[0]!r} has no weight. To leave it out for now, give it 0.")
    return [(start, _shares(given, names)) for start, (_, given) in zip(starts, phases, strict=True)]


def by_size(sizes: Sequence[int]) -> Schedule:
    """Shares with which sources of these sizes all end together."""
    total = sum(sizes)
    return [(0, [Fraction(size, total) for size in sizes])]


def one_after_another(sizes: Sequence[int], origin: int) -> Schedule:
    starts = accumulate(sizes, initial=origin)
    return [
        (start, [0] * source + [1] + [0] * (len(sizes) - source - 1))
        for source, (start, size) in enumerate(zip(starts, sizes, strict=False))
        if size
    ]


def in_positions(schedule: Schedule, items: int, rates: Sequence[Fraction]) -> tuple[Schedule, int]:
    """A schedule and a count of items, in positions, where source i takes `rates[i]` positions for an item.

    A position may be a batch, and a source with short rows has more in each. So it needs fewer of the batches.
    """
    phases: list[tuple[int, Sequence[Fraction | int]]] = []
    position, length = Fraction(), Fraction()
    for (start, shares), (stop, _) in pairwise([*schedule, (max(items, schedule[-1][0]), ())]):
        taken = [share * rate for share, rate in zip(shares, rates, strict=True)]
        total = sum(taken)
        if phases and phases[-1][0] == round(position):  # The phase before is shorter than a batch.
            phases.pop()
        phases.append((round(position), [part / total for part in taken]))
        position += (stop - start) * total
        length += max(0, min(stop, items) - start) * total
    return phases, max(1, round(length))


def _is_phase(entry: Any) -> bool:
    return isinstance(entry, list | tuple) and len(entry) == 2 and isinstance(entry[1], Mapping)


def _shares(given: Mapping[str, Any], names: Sequence[str]) -> list[Fraction]:
    weights = [_weight(name, given.get(name, 0)) for name in names]
    if not (total := sum(weights)):
        raise ConfigError(f"All weights are zero in {dict(given)!r:.200}, so there is nothing to draw.")
    return [weight / total for weight in weights]


def _weight(name: str, given: Any) -> Fraction:
    try:
        number = math.nan if isinstance(given, str | bytes) else float(given)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise ConfigError(f"A weight is a finite number and not negative, and {name!r} has {given!r:.80}.")
    return Fraction(repr(number))  # As it was written, so that 0.7 and 0.3 are the same as 7 and 3.
