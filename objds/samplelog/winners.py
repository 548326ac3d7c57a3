"""Which saves count, and the order of their rows. It depends on the saves alone, never on their commits."""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from objds.samplelog.saves import Save

Load = Callable[[Iterable[tuple[Save, str]]], None]


class WinningRows(NamedTuple):
    """Rows that lie together, and the save that gives each of their columns."""

    step: int
    rank: int
    rows: int
    columns: dict[str, Save]


def training_pieces(saves: Iterable[Save]) -> list[WinningRows]:
    """Each rank's part of each batch, in position order."""
    pieces: list[WinningRows] = []
    for step, of_step in _by_step(saves):
        *_, latest_run = _runs(of_step)
        parts: dict[int, WinningRows] = {}
        for save in latest_run:
            rank = save.source.ranks.rank
            if rank not in parts or parts[rank].rows != save.rows:
                parts[rank] = WinningRows(step, rank, save.rows, {})
            parts[rank].columns.update(_columns(save))
        pieces += [parts[rank] for rank in sorted(parts)]
    return pieces


def evaluation_pieces(saves: Sequence[Save], load: Load) -> tuple[list[WinningRows], np.ndarray]:
    """A piece for each save, and which of all their rows are read, in order."""
    updated_by = {(save.step, save.source.update_by) for save in saves}
    load((save, name) for save in saves for name in _columns(save) if (save.step, name) in updated_by)
    pieces: list[WinningRows] = []
    orders, start = [np.empty(0, np.int64)], 0
    for step, of_step in _by_step(saves):
        pieces += [WinningRows(step, save.source.ranks.rank, save.rows, _columns(save)) for save in of_step]
        orders.append(start + _evaluation_order(of_step))
        start += sum(save.rows for save in of_step)
    return pieces, np.concatenate(orders)


def _by_step(saves: Iterable[Save]) -> Iterable[tuple[int, list[Save]]]:
    ordered = sorted(saves, key=lambda save: (save.step, save.stamp, save.writer))
    return [(step, list(of_step)) for step, of_step in groupby(ordered, lambda save: save.step)]


def _runs(saves: Sequence[Save]) -> list[list[Save]]:
    """Saves in order of time, cut where the number of ranks changes."""
    return [list(run) for _, run in groupby(saves, lambda save: save.source.ranks.world_size)]


def _columns(save: Save) -> dict[str, Save]:
    return {column.name: save for column in save.source.columns}


def _evaluation_order(saves: Sequence[Save]) -> np.ndarray:
    lengths = [save.rows for save in saves]
    # Row `places[i]` holds a position in the result, and row `shown[i]` supplies its values.
    places = shown = np.empty(0, np.int64)
    start = 0
    for name, stretch in _stretches(saves):
        stop = start + sum(save.rows for save in stretch)
        added = np.arange(start, stop)
        places, shown = np.append(places, added), np.append(shown, added)
        if name is not None:
            updates = np.zeros(len(shown), bool)
            updates[len(shown) - len(added) :] = np.repeat(
                [save.source.update_by is not None for save in stretch], [save.rows for save in stretch]
            )
            kept, filled_by = _apply_updates(_sample_numbers(saves, name)[shown], updates)
            places, shown = places[kept], shown[filled_by[kept]]
        start = stop
    runs = [number for number, run in enumerate(_runs(saves)) for _ in run]
    ranks = [save.source.ranks.rank for save in saves]
    order: np.ndarray = shown[np.lexsort([np.repeat(key, lengths)[places] for key in (ranks, runs)])]
    return order


def _stretches(saves: Sequence[Save]) -> list[tuple[str | None, list[Save]]]:
    """Saves in order of time, cut where updates turn to another index column."""
    stretches: list[tuple[str | None, list[Save]]] = [(None, [])]
    for save in saves:
        if save.source.update_by not in (None, stretches[-1][0]):
            stretches.append((save.source.update_by, []))
        stretches[-1][1].append(save)
    return stretches


def _sample_numbers(saves: Sequence[Save], name: str) -> np.ndarray:
    """A number for each row, equal where the index is. A row without that index matches no other."""
    indexed = [name in save.values and save.values[name].size == save.rows for save in saves]
    indices = [save.values[name].reshape(-1) for save, has in zip(saves, indexed, strict=True) if has]
    has_index = np.repeat(indexed, [save.rows for save in saves])
    numbers = -1 - np.arange(len(has_index))
    numbers[has_index] = np.unique(np.concatenate(indices), return_inverse=True, equal_nan=False)[1]
    return numbers


def _apply_updates(samples: np.ndarray, updates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Applies updates to rows in order of time: which rows keep a position, and the row whose values each one shows."""
    rows = np.arange(len(samples))
    _, first, group = np.unique(samples, return_index=True, return_inverse=True)
    last_update = np.full(len(first), -1)
    np.maximum.at(last_update, group[updates], rows[updates])
    return ~updates | (first[group] == rows), np.maximum(rows, last_update[group])
