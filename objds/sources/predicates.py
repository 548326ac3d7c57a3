"""Runs the predicate of a filter, on columns that compare row by row."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from objds.errors import ConfigError
from objds.fetching.columns import Plan
from objds.format.arrays import Column, Ragged
from objds.loading.stages.decode import ragged_values
from objds.schema import DataAttribute
from objds.views.view import View


class _Compared(np.ndarray[Any, Any]):
    """A column. NumPy finds text unequal to all bytes and numbers, which would keep or drop every row in silence."""

    attribute: DataAttribute | None = None

    def __array_finalize__(self, source: Any) -> None:
        is_alike = getattr(source, "dtype", None) == self.dtype
        self.attribute = getattr(source, "attribute", None) if is_alike else None

    def __eq__(self, other: object) -> Any:
        return np.asarray(self) == self._operand(other)

    def __ne__(self, other: object) -> Any:
        return np.asarray(self) != self._operand(other)

    def _operand(self, other: Any) -> Any:
        if self.attribute is None or isinstance(other, np.ndarray):
            return np.asarray(other) if isinstance(other, np.ndarray) else other
        name, kind, datatype = self.attribute.name, self.attribute.type, self.attribute.datatype
        if datatype.takes_lists:  # A list is one value, not one for each row.
            return _objects([other])
        wanted = str if datatype.is_text else bytes if datatype.is_label or datatype.takes_itemsize else None
        if wanted is bytes and isinstance(other, str):
            other = other.encode()
        if np.isscalar(other) and not isinstance(
            other, wanted or int | float | complex | np.number | np.bool_
        ):
            advice = " For a class, compare with classes.index(name)." * (wanted is None)
            raise ConfigError(f"{name!r} holds {kind} values, which never equal {other!r:.80}.{advice}")
        # NumPy's own text types drop trailing NULs.
        return _objects([other]) if self.dtype == object and np.isscalar(other) else other


def rows_where(predicate: Callable[[dict[str, Any]], Any], view: View, plan: Plan) -> Iterator[np.ndarray]:
    """The global rows for which it holds, some at a time."""
    for rows, columns in view.scan(plan):
        batch = {
            one.name: _compared(its, one, rows) for one, its in zip(plan.attributes, columns, strict=True)
        }
        mask = np.asarray(predicate(batch))
        if mask.dtype != bool or mask.shape[:1] != rows.shape or mask.size != len(rows):
            raise ConfigError(
                f"filter's predicate must return one bool for each of the {len(rows):,} rows it is given, and "
                f"returned {mask.dtype} of shape {mask.shape}."
            )
        yield rows.compress(mask.reshape(-1))


def _compared(column: Column, attribute: DataAttribute, rows: np.ndarray) -> _Compared:
    values = _objects(ragged_values(column, attribute, rows)) if isinstance(column, Ragged) else column
    compared = values.view(_Compared)
    compared.attribute = attribute
    return compared


def _objects(values: list[Any]) -> np.ndarray:
    return np.fromiter(values, object, len(values))
