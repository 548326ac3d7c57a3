"""A batch that looks like a list of rows, and that the default collate takes whole."""

import operator
from collections import UserList
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch.utils.data import default_collate, get_worker_info
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from objds.errors import ConfigError
from objds.labels import POSITIONS
from objds.torch.callers import frames_in
from objds.torch.tensors import Decoded, Varying, collated, varying_dimensions
from objds.torch.workers.transport import PipedDict, PipedList

_LISTED = (list, Varying, Decoded)
_COLLATOR_MODULES = "transformers.data.data_collator", "transformers.trainer_utils"


class ListRow(list[Any]):
    """A row as a list. `listed` maps the positions that collate to a list to their variable dimensions."""

    listed: Mapping[Any, tuple[int, ...]] = MappingProxyType({})


class DictRow(dict[str, Any]):
    listed: Mapping[Any, tuple[int, ...]] = MappingProxyType({})


def make_row(columns: Sequence[Any], place: int, names: Sequence[str] | None) -> ListRow | DictRow:
    values = [column[place] for column in columns]
    row = ListRow(values) if names is None else DictRow(zip(names, values, strict=True))
    keys = range(len(columns)) if names is None else names
    pairs = zip(keys, columns, strict=True)
    if listed := {key: varying_dimensions(column) for key, column in pairs if type(column) in _LISTED}:
        row.listed = listed
    return row


class LazyRows(UserList[Any]):
    """Makes its rows only if someone other than the default collate looks at them.

    It passes for a list, as collators expect. A subclass of list would look empty to code written in C.
    """

    __class__ = list  # type: ignore[assignment]

    def __init__(self, columns: list[Any], names: Sequence[str] | None) -> None:
        self._columns, self._names = columns, names
        self._first: Any = None
        self._first_values: list[Any] = []
        self._rows: list[Any] | None = None

    def whole(self) -> Any:
        """The collated batch; None if rows may have been replaced, reordered or reshaped."""
        return self.map_columns(collated)

    def map_columns(self, convert: Callable[[Any, Any], Any]) -> Any:
        """As `whole`, with each column passed through `convert(key, column)`."""
        if self._rows is not None or (self._first is not None and not self._first_is_unchanged()):
            return None
        keys = range(len(self._columns)) if self._names is None else self._names
        columns = list(map(convert, keys, self._columns))
        in_worker = get_worker_info() is not None
        if self._names is None:
            return PipedList(columns) if in_worker else columns
        return (PipedDict if in_worker else dict)(zip(keys, columns, strict=True))

    def _first_is_unchanged(self) -> bool:
        values = self._first
        if self._names is not None:
            if list(values) != self._names:
                return False
            values = values.values()
        return len(values) == len(self._first_values) and all(map(operator.is_, values, self._first_values))

    @property
    def data(self) -> list[Any]:
        if self._rows is None:
            if self._names is not None and POSITIONS in self._names:
                _refuse_merging_collators(self._columns[self._names.index(POSITIONS)])
            self._rows = [
                make_row(self._columns, at, self._names) if at else self[0] for at in range(len(self))
            ]
        return self._rows

    @data.setter
    def data(self, rows: list[Any]) -> None:
        self._rows = rows

    def __len__(self) -> int:
        return len(self._columns[0]) if self._rows is None else len(self._rows)

    def __getitem__(self, key: Any) -> Any:
        if self._rows is not None or type(key) is not int or key or not len(self):
            return self.data[key]
        if self._first is None:  # The default collate looks at the first row's type.
            self._first = make_row(self._columns, 0, self._names)
            self._first_values = list(self._first if self._names is None else self._first.values())
        return self._first

    def __iter__(self) -> Iterator[Any]:
        return iter(self.data)

    def __copy__(self) -> Any:
        return self.data.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self.data,)


def _refuse_merging_collators(positions: Any) -> None:
    """Refuse Transformers' and TRL's collators for packs: they add a mask of ones, or renumber the positions."""
    if not (isinstance(positions, torch.Tensor) and positions.ndim == 2):
        return
    for frame in frames_in(*_COLLATOR_MODULES):
        caller: Any = frame.f_locals.get("self")
        if type(caller).__name__ == "RemoveColumnsCollator":
            caller = caller.data_collator
        if (name := type(caller).__name__).startswith("DataCollator") and (positions[:, 1:] == 0).any():
            raise ConfigError(
                f"{name} would let the documents of a pack attend to each other. Use "
                "objds.torch.transformers.Trainer without a data_collator, or collate packs with "
                "transformers.default_data_collator."
            )


def collate_whole(rows: Sequence[Any]) -> Any:
    """What the default collate gives, without its search for the rows' type."""
    whole = rows.whole() if type(rows) is LazyRows else None
    return default_collate(list(rows)) if whole is None else whole


def listed_in_all(rows: Sequence[Any]) -> dict[Any, tuple[int, ...]]:
    first: Mapping[Any, tuple[int, ...]] = getattr(rows[0], "listed", {})
    return {key: at for key, at in first.items() if all(key in getattr(row, "listed", ()) for row in rows)}


def collate_rows(batch: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    if type(batch) is LazyRows and (whole := batch.whole()) is not None:
        return whole
    first, listed = batch[0], listed_in_all(batch)
    if any(len(row) != len(first) for row in batch):
        raise RuntimeError("each element in list of batch should be of equal size")

    def column(key: Any) -> Any:
        values = [row[key] for row in batch]
        if isinstance(values[0], torch.Tensor) and values[0].is_sparse:
            return torch.stack(values).to_sparse_csr()
        return values if key in listed else collate(values, collate_fn_map=collate_fn_map)

    return (
        {key: column(key) for key in first}
        if isinstance(first, Mapping)
        else list(map(column, range(len(first))))
    )


default_collate_fn_map[ListRow] = default_collate_fn_map[DictRow] = collate_rows
