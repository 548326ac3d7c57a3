"""Runs the predicate of a filter, on columns that compare row by row."""

from collections.abc import Callable, Iterator, Set
from typing import Any

import numpy as np

from objds.errors import ConfigError
from objds.fetching.columns import Plan
from objds.loading.stages.decode import ragged_values
from objds.schema import DataAttribute
from objds.views.view import View


class _Compared(np.ndarray[Any, Any]):
    """A column that refuses to compare text with bytes or numbers, which NumPy would silently find all unequal."""

    attribute: DataAttribute | None = None
    is_whole = False
    """Whether it is the column itself, and not a row or another part of it."""

    def __array_finalize__(self, source: Any) -> None:
        is_alike = getattr(source, "dtype", None) == self.dtype
        self.attribute = getattr(source, "attribute", None) if is_alike else None

    def __eq__(self, other: object) -> Any:
        return np.asarray(self) == self._operand(other)

    def __ne__(self, other: object) -> Any:
        return np.asarray(self) != self._operand(other)

    def __contains__(self, other: object) -> bool:
        if self.attribute is None or not self.is_whole:
            return super().__contains__(other)
        raise ConfigError(
            f"`in` would give one answer for all rows of {self.attribute.name!r}. For an answer a row, use ==, "
            "np.isin, or np.array([value in one for one in column])."
        )

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        attribute = self.attribute
        if function is not np.isin or attribute is None or len(arguments) != 2 or arguments[0] is not self:
            return super().__array_function__(function, types, arguments, options)
        given = list(arguments[1]) if isinstance(arguments[1], Set) else arguments[1]  # NumPy's is one value.
        if _text_type(attribute) is None:
            for one in np.ravel(given)[:1].tolist():
                self._operand(one)
            return np.isin(np.asarray(self), np.asarray(given), **options)
        wanted = {_comparable(one, attribute) for one in np.asarray(given, object).ravel().tolist()}
        found = np.fromiter((one in wanted for one in self.ravel().tolist()), bool, self.size)
        return found.reshape(self.shape) != options.get("invert", False)

    def _operand(self, other: Any) -> Any:
        if self.attribute is None or isinstance(other, np.ndarray):
            return np.asarray(other) if isinstance(other, np.ndarray) else other
        if self.attribute.datatype.takes_lists:  # A list is one value, not one for each row.
            return _objects([other])
        other = _comparable(other, self.attribute)
        # NumPy's own text types drop trailing NULs.
        return _objects([other]) if self.dtype == object and np.isscalar(other) else other


def _text_type(attribute: DataAttribute) -> type | None:
    datatype = attribute.datatype
    return str if datatype.is_text else bytes if datatype.is_label or datatype.takes_itemsize else None


def _comparable(value: Any, attribute: DataAttribute) -> Any:
    if attribute.dtype.kind == "M":
        return np.asarray(value, "M8")
    wanted = _text_type(attribute)
    if wanted is bytes and isinstance(value, str):
        return value.encode()
    if np.isscalar(value) and not isinstance(value, wanted or int | float | complex | np.number | np.bool_):
        advice = " For a class, compare with classes.index(name)." * (wanted is None)
        raise ConfigError(
            f"{attribute.name!r} holds {attribute.type} values, which never equal {value!r:.80}.{advice}"
        )
    return value


def rows_where(predicate: Callable[[dict[str, Any]], Any], view: View, plan: Plan) -> Iterator[np.ndarray]:
    """The global rows for which the predicate holds, in batches."""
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


def _compared(column: Any, attribute: DataAttribute, rows: np.ndarray) -> _Compared:
    values = _objects(ragged_values(column, attribute, rows)) if attribute.varies else column
    compared = values.view(_Compared)
    compared.attribute, compared.is_whole = attribute, True
    return compared


def _objects(values: list[Any]) -> np.ndarray:
    return np.fromiter(values, object, len(values))
