"""pad_collate: a batch whose variable-length values are padded to one tensor."""

from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import default_collate, get_worker_info

from objds.errors import ConfigError, DataError
from objds.format.arrays import as_bytes
from objds.torch.collate import DictRow, LazyRows, ListRow, listed_in_all
from objds.torch.tensors import Varying, collated, to_tensor, varying_dimensions
from objds.torch.workers.transport import piped

Dimensions = tuple[int, ...]


class Padded(NamedTuple):
    values: torch.Tensor
    lengths: torch.Tensor
    """Each row's own size: shaped (rows,) where one dimension varies, and (rows, n) where n do."""


class _WorkerPadded(Padded):
    """Leaves a loader's worker quickly, and arrives as a plain `Padded`."""

    def __copy__(self) -> Padded:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Padded, tuple(map(piped, self))


def pad_collate(
    batch: Sequence[Any],
    *,
    value: float | Mapping[Any, float] = 0,
    dims: Mapping[Any, int | Sequence[int]] | None = None,
) -> Any:
    """Like the default collate, but each variable-length tensor becomes `(values, lengths)`.

    `value` fills the gaps, and `dims` says which dimensions vary, both by a row's key or position. Without
    `dims`, they are those declared; in rows that a transform built anew, the first of every tensor.
    """
    if not len(batch):
        raise DataError("pad_collate needs at least one row.")
    if type(batch) is LazyRows and dims is None:
        keys = []

        def convert(key: Any, column: Any) -> Any:
            keys.append(key)
            varying = varying_dimensions(column)
            return _pad(key, column, varying, value) if varying else collated(key, column)

        if (whole := batch.map_columns(convert)) is not None:
            _require_known("value", value, keys)
            return whole
    return _collate_rows(list(batch), value, dims)


def _collate_rows(rows: list[Any], value: Any, dims: Mapping[Any, Any] | None) -> Any:
    first = rows[0]
    if not isinstance(first, Mapping | list | tuple):
        return _collate_rows([[row] for row in rows], value, dims)[0]
    keys = list(first) if isinstance(first, Mapping) else list(range(len(first)))
    if not isinstance(dims, Mapping | None):
        raise ConfigError(f"dims is a dict such as {{'tokens': 0}}, not {dims!r:.80}.")
    _require_known("value", value, keys)
    _require_known("dims", dims, keys)
    for number, row in enumerate(rows):
        if len(row) != len(first) or (isinstance(first, Mapping) and row.keys() != first.keys()):
            raise DataError(f"Row {number} of the batch has other keys, or more or fewer, than the first.")
    declared = first.listed if isinstance(first, ListRow | DictRow) else None
    passed = listed_in_all(rows)
    columns: list[Any] = []
    for key in keys:
        column = [row[key] for row in rows]
        if dims is not None:
            varying = tuple(np.atleast_1d(dims.get(key, ())).tolist())
        elif declared is not None:
            varying = declared.get(key, ())
        else:
            varying = passed.get(key, (0,) if _is_array(column[0]) and column[0].ndim else ())
        if varying and (dims is not None or _is_array(column[0])):
            columns.append(_pad(key, column, varying, value))
        elif key in passed or not (_is_array(column[0]) or isinstance(column[0], int | float)):
            columns.append(column)
        else:
            columns.append(default_collate(column))
    if isinstance(first, Mapping):
        return dict(zip(keys, columns, strict=True))
    return getattr(first, "plain", type(first))(*columns) if hasattr(first, "_fields") else columns


def _is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or (
        isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OSU"
    )


def _require_known(option: str, given: Any, keys: list[Any]) -> None:
    if isinstance(given, Mapping) and (unknown := [key for key in given if key not in keys]):
        raise ConfigError(f"pad_collate's {option} names {unknown[0]!r}, and the rows have only {keys}.")


def _pad(key: Any, column: Any, varying: Dimensions, value: Any) -> Padded:
    fill = value.get(key, 0) if isinstance(value, Mapping) else value
    if type(column) is Varying and varying == (0,):
        padded = _pad_end_to_end(key, column, fill)
    else:
        padded = _pad_each(key, column.tensors() if type(column) is Varying else column, varying, fill)
    return padded if get_worker_info() is None else _WorkerPadded(*padded)


def _pad_end_to_end(key: Any, column: Varying, fill: float) -> Padded:
    """Copies each row's bytes into place, and makes no tensor for a row."""
    data, starts, stops, _ = column.column
    dtype, lengths = column.attribute.dtype, column.shapes[:, 0].copy()
    filler = _filler(key, fill, _torch_type(dtype))
    values = np.empty((len(lengths), *column.shapes[lengths.argmax()].tolist()), dtype)
    target = as_bytes(values)
    if any(filler):
        values.fill(np.frombuffer(filler, dtype)[0])
    else:
        target.fill(0)
    place, step, source, into = 0, values.nbytes // len(values), data.data, target.data
    for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
        into[place : place + stop - start] = source[start:stop]
        place += step
    return Padded(to_tensor(values), torch.from_numpy(lengths))


@cache
def _torch_type(dtype: np.dtype[Any]) -> torch.dtype:
    return to_tensor(np.empty(0, dtype)).dtype


def _pad_each(key: Any, column: Sequence[Any], varying: Dimensions, fill: float) -> Padded:
    try:
        rows = [to_tensor(row) if isinstance(row, np.ndarray) else torch.as_tensor(row) for row in column]
    except (TypeError, ValueError, RuntimeError) as error:
        raise ConfigError(f"Can't pad {key!r}: its rows are not numbers ({error}).") from None
    first = rows[0]
    if not all(isinstance(axis, int) and -first.ndim <= axis < first.ndim for axis in varying):
        raise ConfigError(f"Can't pad {key!r} in the dimensions {varying}: it has {first.ndim}.")
    axes = [axis % first.ndim for axis in varying]
    fixed = [axis for axis in range(first.ndim) if axis not in axes]
    for number, row in enumerate(rows):
        if (row.dtype, row.ndim) != (first.dtype, first.ndim) or any(
            row.shape[axis] != first.shape[axis] for axis in fixed
        ):
            raise DataError(
                f"Can't pad {key!r} in the dimensions {varying}: row 0 of the batch is {first.dtype} "
                f"{tuple(first.shape)}, and row {number} is {row.dtype} {tuple(row.shape)}. Name the "
                "dimensions that vary in dims=, or make the rows alike in a transform."
            )
    shapes = np.array([row.shape for row in rows], np.int64)
    _filler(key, fill, first.dtype)
    values = first.new_full((len(rows), *shapes.max(axis=0).tolist()), fill)
    for place, row in enumerate(rows):
        values[place][tuple(map(slice, row.shape))] = row
    return Padded(values, torch.from_numpy(shapes[:, axes[0] if len(axes) == 1 else axes].copy()))


def _filler(key: Any, fill: float, dtype: torch.dtype) -> bytes:
    try:
        return _encoded(repr(fill), fill, dtype)
    except (RuntimeError, TypeError, ValueError, OverflowError):
        raise ConfigError(f"Can't pad {key!r} with {fill!r:.80}: it is no {dtype} value.") from None


@lru_cache(maxsize=64)
def _encoded(_text: str, fill: float, dtype: torch.dtype) -> bytes:
    """The text keeps 0.0 and -0.0 apart in the cache."""
    one = torch.full((1,), fill, dtype=dtype, device="cpu")
    if not (dtype.is_floating_point or dtype.is_complex) and one.item() != fill:
        raise ValueError
    return one.view(torch.uint8).numpy().tobytes()
