"""Spans: the rows that a window takes of each attribute, as offsets from its anchor."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np

from objds.errors import ConfigError, UnknownNameError

MAX_OFFSET = 2**24


class Span(NamedTuple):
    attribute: str
    offsets: range | tuple[int, ...]
    single: bool = False
    """Whether it was given as one offset, so that its values have no time axis."""

    @property
    def start(self) -> int:
        return self.offsets[0] if isinstance(self.offsets, range) else min(self.offsets)

    @property
    def stop(self) -> int:
        return (self.offsets[-1] if isinstance(self.offsets, range) else max(self.offsets)) + 1

    @property
    def is_dense(self) -> bool:
        return isinstance(self.offsets, range) and self.offsets.step == 1

    @property
    def form(self) -> tuple[Any, ...]:
        """The span as it enters the digest in saved states."""
        if not isinstance(self.offsets, range):
            return (self.offsets,)
        return (self.start, self.stop, self.single, self.offsets.step)[: 3 if self.is_dense else 4]

    def as_given(self, name: str) -> Any:
        offsets = self.offsets
        if name == self.attribute and isinstance(offsets, range):
            return self.start if self.single else (self.start, self.stop, *self.form[3:])
        given = {
            "offsets": self.start if self.single else offsets if isinstance(offsets, range) else list(offsets)
        }
        return given if name == self.attribute else {"attribute": self.attribute, **given}


def parse_spans(spans: Any, names: Sequence[str]) -> dict[str, Span]:
    """The span of each column.

    A key that is not in `names` is a glob; a name beats a glob, and an earlier glob a later.
    """
    if not isinstance(spans, Mapping) or not spans:
        raise ConfigError(f"spans is a dict such as {{'state': (-4, 1), 'meta': 0}}, not {spans!r:.80}.")
    parsed: dict[str, Span] = {}
    for key, given in spans.items():
        offsets, single = _parse_offsets(key, given)
        if isinstance(given, Mapping) and "attribute" in given:
            if given["attribute"] not in names:
                raise UnknownNameError(
                    f"spans names {given['attribute']!r}, and the dataset has only {list(names)}."
                )
            parsed[key] = Span(given["attribute"], offsets, single)
            continue
        matching = [key] if key in names else [name for name in names if fnmatchcase(name, str(key))]
        if not matching:
            raise UnknownNameError(f"spans names {key!r}, and the dataset has only {list(names)}.")
        free = (name for name in matching if name == key or not (name in spans or name in parsed))
        parsed |= {name: Span(name, offsets, single) for name in free}
    return parsed


def reach_of(spans: Mapping[str, Span]) -> tuple[int, int]:
    """The half-open range of offsets that holds all spans."""
    return min(span.start for span in spans.values()), max(span.stop for span in spans.values())


def stretches_read(spans: Mapping[str, Span]) -> set[tuple[int, int]]:
    """The ranges of offsets that are read. A span with gaps doesn't read the rows between."""
    dense = {(span.start, span.stop) for span in spans.values() if span.is_dense}
    return dense | {(one, one + 1) for span in spans.values() if not span.is_dense for one in span.offsets}


def _parse_offsets(name: str, given: Any) -> tuple[range | tuple[int, ...], bool]:
    if isinstance(given, list):
        raise ConfigError(
            f"The span of {name!r} is the list {given!r:.80}, which could mean a range or single rows. Write the "
            f"tuple (start, stop) for a half-open range, or {{'offsets': {given!r:.80}}} for just those rows."
        )
    bounds = given
    if isinstance(given, Mapping) and {"offsets"} <= given.keys() <= {"offsets", "attribute"}:
        bounds = given["offsets"]
        if isinstance(bounds, list | tuple | np.ndarray):
            if np.ndim(bounds) == 1 and len(bounds) and all(map(_is_offset, bounds)):
                return tuple(map(int, bounds)), False
            bounds = None
    if _is_offset(bounds):
        return range(int(bounds), int(bounds) + 1), True
    bounds = (bounds.start, bounds.stop, bounds.step) if isinstance(bounds, range) else bounds
    if isinstance(bounds, tuple) and len(bounds) in (2, 3) and all(map(_is_offset, bounds)):
        start, stop, step = map(int, (*bounds, 1)[:3])
        if start < stop and step > 0:
            return range(start, stop, step), False
    raise ConfigError(
        f"The span of {name!r} is one offset, (start, stop) with start < stop and perhaps a positive step, or "
        f"{{'offsets': [...]}}, in whole numbers within {MAX_OFFSET:,} of the anchor, not {given!r:.80}."
    )


def _is_offset(value: Any) -> bool:
    return (
        isinstance(value, int | np.integer) and not isinstance(value, bool) and abs(int(value)) <= MAX_OFFSET
    )
