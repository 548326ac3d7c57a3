"""Users' indices, checked and made non-negative."""

import struct
from collections.abc import Iterable
from typing import Any

import numpy as np

from objds.errors import RowIndexError

_INT64 = np.dtype(np.int64)


def is_one_index(key: Any) -> bool:
    return type(key) is int or (not isinstance(key, slice | Iterable) or getattr(key, "ndim", 1) == 0)


def as_indices(key: Any, length: int) -> np.ndarray:
    """An int64 array from an index, a slice, a sequence of indices or a mask. It must not be changed."""
    indices = _as_int64(key, length)
    # As unsigned numbers, the negative ones are out of range too. For a batch, `argmax` is quicker than `max`.
    if len(indices) and not 0 <= indices.item(indices.view(np.uint64).argmax()) < length:
        outside = (indices < -length) | (indices >= length)
        if outside.any():
            raise _out_of_range(indices[outside][0], length)
        return np.where(indices < 0, indices + length, indices)
    return indices


def as_ids(given: Any) -> np.ndarray:
    if getattr(given, "dtype", None) == np.dtype(bool) or isinstance(given, slice):
        raise RowIndexError(f"Row ids are integers, as row_ids() gives them, not {given!r:.80}.")
    return _as_int64(given, 2**63 - 1)


def _as_int64(key: Any, length: int) -> np.ndarray:
    if type(key) is np.ndarray and key.dtype is _INT64 and key.ndim == 1:
        return key
    if isinstance(key, list) and key and type(key[0]) is int:
        plain = key if type(key) is list else list.copy(key)  # A subclass may iterate slowly.
        try:
            return np.frombuffer(struct.pack(f"{len(key)}q", *plain), _INT64)
        except (TypeError, struct.error):
            pass
    if isinstance(key, slice):
        return np.arange(*sliced(range(length), key), dtype=np.int64)
    if isinstance(key, range):
        # Its ends are checked first: one far out of range would otherwise be listed in memory.
        if outside := [end for end in (*key[:1], *key[-1:]) if not -length <= end < length]:
            raise _out_of_range(outside[0], length)
        return np.arange(len(key), dtype=np.int64) * (key.step if key[1:] else 0) + (key.start if key else 0)
    if isinstance(key, int) and not -(2**63) <= key < 2**63:
        raise _out_of_range(key, length)
    if hasattr(key, "cpu"):
        key = key.detach().cpu()
    try:
        indices = np.asarray(list(key) if isinstance(key, Iterable) and not hasattr(key, "shape") else key)
    except (TypeError, ValueError):
        indices = np.asarray(None)
    if indices.dtype.kind == "b" and indices.shape == (length,):
        return np.flatnonzero(indices)
    if indices.ndim > 1 or (indices.dtype.kind not in "iu" and indices.size) or isinstance(key, bytes):
        raise RowIndexError(
            f"Rows are chosen by an integer, a slice, a flat list of integers or a mask of {length:,} booleans, "
            f"not by {key!r:.80}."
        )
    if indices.dtype == np.uint64 and indices.size and indices.max() >= length:
        raise _out_of_range(indices.max(), length)
    return indices.astype(np.int64, copy=False).reshape(-1)


def sliced(rows: range, key: slice) -> tuple[int, int, int]:
    try:
        rows = rows[key]
    except (TypeError, ValueError) as error:
        raise RowIndexError(f"{key!r} can't choose rows: {error}.") from None
    return rows.start, rows.stop, rows.step


def _out_of_range(index: object, length: int) -> RowIndexError:
    return RowIndexError(f"Index {index} is out of range for {length:,} rows.")
