"""pad_collate: a batch whose variable-length values are padded to one tensor."""

from collections.abc import Mapping, Sequence
from functools import cache, lru_cache, partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch.utils.data import default_collate, get_worker_info

from objds.checks import whole_number
from objds.errors import ConfigError, DataError
from objds.format.arrays import as_bytes
from objds.labels import IGNORED, LABELS, TOKENS
from objds.torch.collate import DictRow, LazyRows, ListRow, listed_in_all
from objds.torch.tensors import Varying, collated, to_tensor, varying_dimensions
from objds.torch.tokens import beside, flattened, token_keys, with_masks
from objds.torch.workers.transport import piped

Dimensions = tuple[int, ...]
_LARGEST_MULTIPLE = 2**24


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


class _Style(NamedTuple):
    value: Any
    left: bool
    multiple: int

    def size(self, longest: int) -> int:
        return longest + -longest % self.multiple


def pad_collate(
    batch: Sequence[Any],
    *,
    value: float | Mapping[Any, float] = 0,
    dims: Mapping[Any, int | Sequence[int]] | None = None,
    side: Literal["right", "left"] = "right",
    multiple_of: int = 1,
    attention_mask: bool = False,
    labels: bool = False,
    tokens: str | Sequence[str] | None = None,
    flat: bool = False,
) -> Any:
    """Like the default collate, but each variable-length tensor becomes `(values, lengths)`.

    Args:
        batch: a list of rows, which are dicts, lists, tuples or bare tensors.
        value: the padding: one number, or one for each of a row's keys or positions.
        dims: which dimensions vary, by key or position. By default those declared; in rows that a transform built
            anew, the first of every tensor.
        side: "right" or "left", where the padding goes.
        multiple_of: rounds the padded size up.
        attention_mask: give a dict of plain tensors and an `attention_mask`, as Transformers takes it. Packs get
            no mask, which would let their documents attend to each other.
        labels: with `attention_mask`, add the tokens as the `labels` where the rows have none. Labels are -100
            wherever a row's `attention_mask`, `assistant_masks`, `completion_mask` or `loss_mask` is 0.
        tokens: with `attention_mask`, the keys that get a mask and labels. By default `input_ids`, or those of a
            preference pair.
        flat: pad nothing, and give all documents as one sequence with their bounds, as Transformers takes packs.

    Example:
        >>> collate = partial(pad_collate, value=tokenizer.pad_token_id, attention_mask=True, multiple_of=8)
    """
    if not len(batch):
        raise DataError("pad_collate needs at least one row.")
    if side not in ("right", "left"):
        raise ConfigError(f'side is "right" or "left", not {side!r:.80}.')
    style = _Style(value, side == "left", whole_number("multiple_of", multiple_of, 1, _LARGEST_MULTIPLE))
    if flat:
        if attention_mask or dims is not None or tokens is not None or style != (0, False, 1):
            raise ConfigError(
                "flat=True pads nothing, so it takes no value, dims, side, multiple_of, tokens or attention_mask."
            )
        token_keys("flat", batch[0], TOKENS)
        return flattened(batch)
    if not attention_mask:
        if labels or tokens is not None:
            raise ConfigError("labels=True and tokens= go with attention_mask=True.")
        return _collate(batch, style, dims)
    keys = token_keys("attention_mask", batch[0], tokens)
    fills: dict[str, float] = dict.fromkeys([LABELS, *(beside(key, LABELS) for key in keys)], IGNORED)
    _require_known("value", value, [*batch[0], *fills])
    fills |= value if isinstance(value, Mapping) else dict.fromkeys(keys, value)

    def fill(key: str, values: torch.Tensor) -> Any:
        _filler(key, fills.get(key, 0), values.dtype)
        return fills.get(key, 0)

    return with_masks(_collate(batch, style._replace(value=0), dims), keys, style.left, labels, fill)


class Rounding:
    """A `collate_fn` that says what it rounds lengths up to."""

    multiple_of: int


def multiple_in(collate: Any) -> Any:
    """The multiple that a `collate_fn` rounds lengths up to, as far as that can be seen."""
    if isinstance(collate, Rounding):
        return collate.multiple_of
    is_ours = isinstance(collate, partial) and collate.func is pad_collate
    return collate.keywords.get("multiple_of", 1) if is_ours else 1


def _collate(batch: Sequence[Any], style: _Style, dims: Mapping[Any, Any] | None) -> Any:
    if type(batch) is LazyRows and dims is None:
        keys = []

        def convert(key: Any, column: Any) -> Any:
            keys.append(key)
            varying = varying_dimensions(column)
            return _pad(key, column, varying, style) if varying else collated(key, column)

        if (whole := batch.map_columns(convert)) is not None:
            _require_known("value", style.value, keys)
            return whole
    return _collate_rows(list(batch), style, dims)


def _collate_rows(rows: list[Any], style: _Style, dims: Mapping[Any, Any] | None) -> Any:
    first = rows[0]
    if not isinstance(first, Mapping | list | tuple):
        return _collate_rows([[row] for row in rows], style, dims)[0]
    keys = list(first) if isinstance(first, Mapping) else list(range(len(first)))
    if not isinstance(dims, Mapping | None):
        raise ConfigError(f"dims is a dict such as {{'tokens': 0}}, not {dims!r:.80}.")
    _require_known("value", style.value, keys)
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
            columns.append(_pad(key, column, varying, style))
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


def _pad(key: Any, column: Any, varying: Dimensions, style: _Style) -> Padded:
    fill = style.value.get(key, 0) if isinstance(style.value, Mapping) else style.value
    if type(column) is Varying and varying == (0,):
        padded = _pad_end_to_end(key, column, fill, style)
    else:
        padded = _pad_each(key, column.tensors() if type(column) is Varying else column, varying, fill, style)
    return padded if get_worker_info() is None else _WorkerPadded(*padded)


def _pad_end_to_end(key: Any, column: Varying, fill: float, style: _Style) -> Padded:
    """Copies each row's bytes into place, and makes no tensor for a row."""
    data, starts, stops, _ = column.column
    dtype, lengths = column.attribute.dtype, column.shapes[:, 0].copy()
    filler = _filler(key, fill, _torch_type(dtype))
    values = np.empty((len(lengths), style.size(int(lengths.max())), *column.shapes[0, 1:].tolist()), dtype)
    target = as_bytes(values)
    if any(filler):
        values.fill(np.frombuffer(filler, dtype)[0])
    else:
        target.fill(0)
    place, step, source, into = 0, values.nbytes // len(values), data.data, target.data
    for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
        at = place + step - (stop - start) if style.left else place
        into[at : at + stop - start] = source[start:stop]
        place += step
    return Padded(to_tensor(values), torch.from_numpy(lengths))


@cache
def _torch_type(dtype: np.dtype[Any]) -> torch.dtype:
    return to_tensor(np.empty(0, dtype)).dtype


def _pad_each(key: Any, column: Sequence[Any], varying: Dimensions, fill: float, style: _Style) -> Padded:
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
    sizes = [
        size if axis in fixed else style.size(size) for axis, size in enumerate(shapes.max(axis=0).tolist())
    ]
    values = first.new_full((len(rows), *sizes), fill)
    for place, row in enumerate(rows):
        box = map(slice, np.subtract(sizes, row.shape), sizes) if style.left else map(slice, row.shape)
        values[place][tuple(box)] = row
    return Padded(values, torch.from_numpy(shapes[:, axes[0] if len(axes) == 1 else axes].copy()))


def _filler(key: Any, fill: float, dtype: torch.dtype) -> bytes:
    try:
        return _encoded(repr(fill), fill, dtype)
    except (RuntimeError, TypeError, ValueError, OverflowError):
        raise ConfigError(f"Can't pad {key!r} with {fill!r:.80}: it is no {dtype} value.") from None


@lru_cache(maxsize=64)
def _encoded(_text: str, fill: float, dtype: torch.dtype) -> bytes:
    """The fill value's bytes. `_text` is only a cache key, which keeps 0.0 and -0.0 apart."""
    one = torch.full((1,), fill, dtype=dtype, device="cpu")
    if not (dtype.is_floating_point or dtype.is_complex) and one.item() != fill:
        raise ValueError
    return one.view(torch.uint8).numpy().tobytes()
