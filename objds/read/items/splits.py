"""Cuts a view into train, validation and test."""

import warnings
from decimal import Decimal
from fractions import Fraction
from itertools import pairwise
from numbers import Real
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from objds.config.options import whole_number
from objds.errors import ConfigError, ObjdsWarning
from objds.format.logs import lie_within
from objds.read.items.intervals import Ranges
from objds.read.items.logs import all_logs
from objds.read.items.view import View

T = TypeVar("T")

# Reads a float as the fraction that was meant: 0.7 as 7/10, 1 / 3 as a third, 1 - 0.7 as 3/10.
_LARGEST_DENOMINATOR = 10**12


class Split(NamedTuple, Generic[T]):
    train: T | None
    val: T | None
    test: T | None


def split_view(
    view: View, train_ratio: Any, val_ratio: Any, shuffle: bool, seed: int, by: str
) -> list[View | None]:
    train, val = _ratio("train_ratio", train_ratio), _ratio("val_ratio", val_ratio)
    if train + val > 1:
        raise ConfigError(f"train_ratio={train_ratio} and val_ratio={val_ratio} sum to more than 1.")
    if by not in ("row", "log"):
        raise ConfigError(f'by is "row" or "log", not {by!r:.80}.')
    random = np.random.default_rng(whole_number("seed", seed, 0, 2**128)) if shuffle else None
    if by == "log":
        order, edges = _by_log(view, train, val, random)
    else:
        order, edges = (
            None if random is None else random.permutation(len(view)),
            _edges(len(view), train, val),
        )
    return [
        view.select(slice(start, stop) if order is None else order[start:stop]) if start < stop else None
        for start, stop in pairwise(edges)
    ]


def _ratio(name: str, value: Any) -> Fraction:
    if isinstance(value, bool) or not isinstance(value, Real | Decimal) or not 0 <= float(value) <= 1:
        raise ConfigError(f"{name} is a number from 0 to 1, not {value!r:.80}.")
    return Fraction(str(value)).limit_denominator(_LARGEST_DENOMINATOR)


def _edges(count: int, train: Fraction, val: Fraction) -> list[int]:
    validation = int(count * val)
    training = count - validation if train + val == 1 else int(count * train)
    return [0, training, training + validation, count]


def _by_log(
    view: View, train: Fraction, val: Fraction, random: np.random.Generator | None
) -> tuple[np.ndarray | None, list[int]]:
    """The view's indices, log by log (None if they come so already), and where to cut them."""
    logs, rows = all_logs(view.source), view.rows
    if not logs.names:
        raise ConfigError(f'by="log" needs logs, and {view.source.store.url()} has none. See append_log.')
    if isinstance(rows, range) and random is None:
        (starts, stops), _ = Ranges(logs.starts, logs.stops).intersect(Ranges.of_rows(rows))
        ends = np.append(0, np.cumsum(stops - starts))
        if ends[-1] == len(rows):
            return None, ends[_edges(len(starts), train, val)].tolist()
    rows = view.global_rows(slice(None))
    indices = np.flatnonzero(lie_within(rows, logs.starts, logs.stops))
    if len(indices) < len(rows):
        message = f"{len(rows) - len(indices):,} rows are in no log, and so in none of the splits by log."
        warnings.warn(message, ObjdsWarning, stacklevel=4)
    log_of_row = logs.stops.searchsorted(rows[indices], "right")
    sizes = np.bincount(log_of_row)
    present = np.flatnonzero(sizes)
    present = present if random is None else present[random.permutation(len(present))]
    places = np.zeros_like(sizes)
    places[present] = np.arange(len(present))
    ends = np.append(0, sizes[present].cumsum())
    return indices[places[log_of_row].argsort(kind="stable")], ends[_edges(len(present), train, val)].tolist()
