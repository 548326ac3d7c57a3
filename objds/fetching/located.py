"""Reads of mapped rows whose addresses are worked out for many batches at once.

Each NumPy call is a large share of a small batch. A batch of a mix is one gather too, over all its sources.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from objds.fetching.columns import Buffers, Plan
from objds.fetching.mapped import MappedShards
from objds.fetching.stats import HITS, Stats
from objds.format.arrays import Column


class Share(NamedTuple):
    """What one reader gives to the lines."""

    mapped: MappedShards
    stats: Stats
    plan: Plan
    rows: np.ndarray
    places: np.ndarray | slice = slice(None)
    """Where the rows go, counted through all lines, and ascending."""


def located_reads(
    shares: Sequence[Share], shape: tuple[int, int], otherwise: Callable[[int, Buffers], list[Column]]
) -> Iterator[Callable[[Buffers], list[Column]]]:
    """A call for each line. The plans are of the same fixed columns; `otherwise` reads a line that isn't mapped."""
    (lines, size), (mapped, _, plan, *_) = shape, shares[0]
    gathering, shards = mapped.gathering, [share.plan.shards.locate(share.rows) for share in shares]
    parts = _parts(shares, lines, size)
    known: tuple[object, list[bool], list[tuple[np.ndarray, ...]]] = None, [], []

    def locate() -> tuple[object, list[bool], list[tuple[np.ndarray, ...]]]:
        # In this order, since other threads may map and close shards meanwhile.
        closings, present = gathering.closings, np.empty(lines * size, bool)
        addresses = [np.empty(lines * size, np.int64) for _ in plan.entries]
        for share, its in zip(shares, shards, strict=True):
            present[share.places] = share.mapped.present[its]
            for all_, some in zip(
                addresses, share.mapped.addresses(share.plan.entries, its, share.rows), strict=True
            ):
                all_[share.places] = some
        by_line = zip(*(one.reshape(shape) for one in addresses), strict=True)
        return closings, np.ravel(present.reshape(shape).all(axis=1)).tolist(), list(by_line)

    def read(line: int, out: Buffers) -> list[Column]:
        nonlocal known
        with gathering.lock:
            closings, is_mapped, located = known
            if gathering.closings is not closings or not is_mapped[line]:
                if not all(shares[one].mapped.holds(shards[one][a:b]) for one, a, b in parts[line]):
                    is_mapped = []
                else:
                    _, is_mapped, located = known = locate()
            if is_mapped and is_mapped[line]:
                for one, start, stop in parts[line]:
                    shares[one].stats.add(HITS, stop - start)
                if mapped.paging.is_on and is_mapped[line + 1 : line + 2] == [True]:
                    mapped.fetch(plan.entries, located[line + 1])
                return plan.shaped(mapped.copy(plan.entries, located[line], out), size)
        return otherwise(line, out)

    return (partial(read, line) for line in range(lines))


def _parts(shares: Sequence[Share], lines: int, size: int) -> list[list[tuple[int, int, int]]]:
    """For each line, the shares that have rows in it, and which of their rows."""
    parts: list[list[tuple[int, int, int]]] = [[] for _ in range(lines)]
    borders = np.arange(lines + 1) * size
    for number, share in enumerate(shares):
        edges = borders if isinstance(share.places, slice) else share.places.searchsorted(borders)
        some = np.flatnonzero(np.diff(edges))
        for line, start, stop in zip(
            some.tolist(), edges[some].tolist(), edges[some + 1].tolist(), strict=True
        ):
            parts[line].append((number, start, stop))
    return parts
