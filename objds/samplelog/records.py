"""The rows that a range of steps holds, and their columns as arrays."""

from collections.abc import Collection, Sequence

import numpy as np

from objds.errors import DataError
from objds.samplelog.saves import TRAIN, Column, Save
from objds.samplelog.winners import Load, evaluation_pieces, training_pieces


class Records:
    """Rows are numbered through all the pieces; `order` lists those that count, in position order."""

    def __init__(self, part: str, saves: Sequence[Save], load: Load) -> None:
        self._load = load
        if part == TRAIN:
            self.pieces = training_pieces(saves)
            self.order = np.arange(sum(piece.rows for piece in self.pieces))
        else:
            self.pieces, self.order = evaluation_pieces(saves, load)
        self.names = sorted({name for piece in self.pieces for name in piece.columns})

    def for_each_row(self, of_each_piece: Sequence[int], dtype: type = np.int64) -> np.ndarray:
        return np.repeat(np.array(of_each_piece, dtype), [piece.rows for piece in self.pieces])

    def having(self, names: Collection[str]) -> np.ndarray:
        """The rows that have all of these columns."""
        complete = self.for_each_row([piece.columns.keys() >= set(names) for piece in self.pieces], bool)
        rows: np.ndarray = self.order[complete[self.order]]
        return rows

    def load(self, names: Collection[str], nan_names: Collection[str] = ()) -> None:
        """Fetch at once what `values` and `without_nans` will need."""
        self._load(
            (save, name)
            for piece in self.pieces
            for name, save in piece.columns.items()
            if name in names or (name in nan_names and _may_be_nan(save, name))
        )

    def without_nans(self, rows: np.ndarray, names: Collection[str]) -> np.ndarray:
        has_nan = [np.zeros(piece.rows, bool) for piece in self.pieces]
        for piece, flags in zip(self.pieces, has_nan, strict=True):
            for name, save in piece.columns.items():
                if name in names and _may_be_nan(save, name):
                    values = save.values[name]
                    flags |= np.isnan(values).any(axis=tuple(range(1, values.ndim)))
        return rows[~np.concatenate(has_nan)[rows]] if has_nan else rows

    def values(self, column: Column, rows: np.ndarray) -> np.ndarray:
        """A column's values in these rows, as a new array. `column` gives the type if no row has it."""
        saves = [piece.columns[column.name] for piece in self.pieces if column.name in piece.columns]
        if not saves:
            return np.empty((0, *column.shape), column.attribute.dtype)
        arrays = [save.values[column.name] for save in saves]
        for save, array in zip(saves, arrays, strict=True):
            if (array.dtype, array.shape[1:]) != (arrays[0].dtype, arrays[0].shape[1:]):
                raise DataError(
                    f"Writers disagreed on column {column.name!r}: it is {_form(saves[0], column.name)}, and "
                    f"{_form(save, column.name)}. Read single steps, leave it out with names=, or save it again."
                )
        if len(saves) < len(self.pieces):
            rows = (self.for_each_row([column.name in piece.columns for piece in self.pieces]).cumsum() - 1)[
                rows
            ]
        return np.concatenate(arrays).take(rows, axis=0)


def _column_of(save: Save, name: str) -> Column:
    return next(column for column in save.source.columns if column.name == name)


def _may_be_nan(save: Save, name: str) -> bool:
    return _column_of(save, name).type.startswith(("float", "bfloat", "complex"))


def _form(save: Save, name: str) -> str:
    return f"{_column_of(save, name)} at step {save.step} of rank {save.source.ranks.rank}"
