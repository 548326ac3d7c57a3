"""The weights of a mix, as users give them."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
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
