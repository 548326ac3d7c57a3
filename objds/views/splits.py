"""Cuts a view into train, validation and test."""

from decimal import Decimal
from fractions import Fraction
from itertools import pairwise
from numbers import Real
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import xxhash

from objds.checks import whole_number
from objds.errors import ConfigError
from objds.format.logs import lie_within
from objds.sampling.permutation import keys_at
from objds.views.intervals import Ranges
from objds.views.logs import all_logs
from objds.views.view import View

T = TypeVar("T")

# Reads a float as the fraction that was meant: 0.7 as 7/10, 1 / 3 as a third, 1 - 0.7 as 3/10.
_LARGEST_DENOMINATOR = 10**12
_STABLE = 2**34  # Keeps these keys apart from those of the orders. Users' held-out sets depend on it.
_SIDES = range(3)


class Split(NamedTuple, Generic[T]):
    train: T | None
    val: T | None
    test: T | None


class _Ratios(NamedTuple):
    train: Fraction
    val: Fraction

    def edges(self, count: int) -> list[int]:
        validation = int(count * self.val)
        training = count - validation if self.train + self.val == 1 else int(count * self.train)
        return [0, training, training + validation, count]


def split_view(
    view: View,
    train_ratio: Any,
    val_ratio: Any,
    shuffle: bool,
    seed: int,
    by: str,
    labels: np.ndarray | None = None,
    stable: bool = False,
) -> list[View | None]:
    """The train, validation and test views. `labels` has the class of each row, to stratify by."""
    ratios = _Ratios(_ratio("train_ratio", train_ratio), _ratio("val_ratio", val_ratio))
    if sum(ratios) > 1:
        raise ConfigError(f"train_ratio={train_ratio} and val_ratio={val_ratio} sum to more than 1.")
    if by not in ("row", "log"):
        raise ConfigError(f'by is "row" or "log", not {by!r:.80}.')
    seed = whole_number("seed", seed, 0, 2**128) if shuffle or stable else 0
    random = np.random.default_rng(seed) if shuffle else None
    if by == "log":
        parts = _by_log(view, ratios, random, labels, seed if stable else None)
    else:
        order = None if random is None else random.permutation(len(view))
        if stable:
            ids = map(view.storage.ids_of, view.chunks())
            sides = np.concatenate([np.empty(0, np.int8), *(_hashed(one, ratios, seed) for one in ids)])
        elif labels is not None:
            sides = _stratified(labels, order, ratios)
        else:
            bounds = pairwise(ratios.edges(len(view)))
            parts = [slice(*one) if order is None else order[slice(*one)] for one in bounds]
        if stable or labels is not None:
            parts = [sides == side if order is None else order[sides[order] == side] for side in _SIDES]
    return [one if len(one) else None for one in map(view.select, parts)]


def _ratio(name: str, value: Any) -> Fraction:
    if isinstance(value, bool) or not isinstance(value, Real | Decimal) or not 0 <= float(value) <= 1:
        raise ConfigError(f"{name} is a number from 0 to 1, not {value!r:.80}.")
    return Fraction(str(value)).limit_denominator(_LARGEST_DENOMINATOR)


def _hashed(ids: np.ndarray, ratios: _Ratios, seed: int) -> np.ndarray:
    """The split that each id goes to, from its own hash alone."""
    keys = keys_at(ids, _STABLE, seed, seed >> 64) >> np.uint64(1)
    val, test = (np.uint64(int(share * 2**63)) for share in (ratios.train, ratios.train + ratios.val))
    sides: np.ndarray = (keys >= val).astype(np.int8) + (keys >= test)
    return sides


def _stratified(labels: np.ndarray, order: np.ndarray | None, ratios: _Ratios) -> np.ndarray:
    """The split that each row goes to.

    Classes are cut in `order`, and each one's rounding error carries to the next.
    """
    _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    classes = classes.astype(np.min_scalar_type(len(sizes)))  # Small types get a radix sort.
    by_class = (
        classes.argsort(kind="stable") if order is None else order[classes[order].argsort(kind="stable")]
    )
    _, training, validation, count = ratios.edges(len(labels))
    train = _shares(sizes, training)
    val = _shares(sizes - train, validation - training)
    sides = np.empty(count, np.int8)
    counts = np.stack([train, val, sizes - train - val], axis=1).ravel()
    sides[by_class] = np.tile(np.array(_SIDES, np.int8), len(sizes)).repeat(counts)
    return sides


def _shares(sizes: np.ndarray, total: int) -> np.ndarray:
    """Integers in the proportions of `sizes`, each within 1 of its exact share, that add up to `total`."""
    whole = max(1, int(sizes.sum()))
    running = (sizes.cumsum().astype(object) * total + whole // 2) // whole
    shares: np.ndarray = np.diff(running.astype(np.int64), prepend=0)
    return shares


def _by_log(
    view: View,
    ratios: _Ratios,
    random: np.random.Generator | None,
    labels: np.ndarray | None,
    seed: int | None,
) -> list[Any]:
    """The view's indices in each split, log by log. With a `seed`, a hash of a log's name decides its split."""
    logs, rows = all_logs(view.storage), view.rows
    if not logs.names:
        raise ConfigError(f'by="log" needs logs, and {view.storage.store.url()} has none. See append_log.')
    if isinstance(rows, range) and random is None and labels is None and seed is None:
        (starts, stops), _ = Ranges(logs.starts, logs.stops).intersect(Ranges.of_rows(rows))
        ends = np.append(0, np.cumsum(stops - starts))
        if ends[-1] == len(rows):
            return [slice(*one) for one in pairwise(ends[ratios.edges(len(starts))].tolist())]
    rows = view.global_rows(slice(None))
    indices = np.flatnonzero(lie_within(rows, logs.starts, logs.stops))
    if len(indices) < len(rows):
        raise ConfigError(
            f"{len(rows) - len(indices):,} rows are in no log, and so would be in none of the splits by log. To "
            "leave them out, split reader.select_logs(reader.logs)."
        )
    log_of_row = logs.stops.searchsorted(rows[indices], "right")
    sizes = np.bincount(log_of_row)
    present = np.flatnonzero(sizes)
    present = present if random is None else present[random.permutation(len(present))]
    if seed is not None:
        hashes = [xxhash.xxh3_64_intdigest(logs.names[one].encode()) for one in present.tolist()]
        sides = _hashed(np.array(hashes, np.uint64), ratios, seed)
    elif labels is not None:
        sides = _stratified(_labels_of_logs(labels[indices], log_of_row, logs.names)[present], None, ratios)
    else:
        sides = np.repeat(_SIDES, np.diff(ratios.edges(len(present))))
    present = present[sides.argsort(kind="stable")]
    places = np.zeros_like(sizes)
    places[present] = np.arange(len(present))
    ends = np.append(0, sizes[present].cumsum())[np.bincount(sides, minlength=len(_SIDES)).cumsum()]
    return np.split(indices[places[log_of_row].argsort(kind="stable")], ends[:-1])


def _labels_of_logs(labels: np.ndarray, log_of_row: np.ndarray, names: Any) -> np.ndarray:
    classes, of_logs = np.unique(labels, return_inverse=True)[1], np.zeros(len(names), np.int64)
    of_logs[log_of_row] = classes
    if (differs := of_logs[log_of_row] != classes).any():
        name = names[log_of_row[differs.argmax()]]
        raise ConfigError(
            f'With by="log", stratify needs one class for each log, and {name!r:.200} has several.'
        )
    return of_logs
