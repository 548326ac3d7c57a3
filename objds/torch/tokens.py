"""Batches of tokens in the two forms that Transformers takes: padded with a mask, and flat."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate, get_worker_info

from objds.errors import ConfigError, DataError
from objds.sources.packs.packing import IGNORED, LABELS, MASK, POSITIONS, TOKENS
from objds.torch.collate import LazyRows
from objds.torch.tensors import Varying
from objds.torch.workers.transport import PipedDict
from objds.views.intervals import numbers_in


def require_tokens(option: str, row: Any) -> None:
    if not isinstance(row, Mapping):
        raise ConfigError(
            f"pad_collate's {option} needs rows that are dicts. Open the dataset with as_dict=True."
        )
    if TOKENS not in row:
        raise ConfigError(f"pad_collate's {option} needs {TOKENS!r}, and the rows have only {list(row)}.")


def with_mask(
    batch: Mapping[str, Any], left: bool, make_labels: bool, fill: Callable[[str, torch.Tensor], Any]
) -> dict[str, Any]:
    """From pairs of values and lengths. Integers are widened first, so that `fill` may give what they can't store."""
    result, masks = _new_dict(), {}
    for key, column in batch.items():
        if not hasattr(column, "lengths"):
            result[key] = (
                _widened(column) if key in (TOKENS, LABELS) and isinstance(column, torch.Tensor) else column
            )
        elif column.values.ndim > 2:
            result[key] = column.values
        else:
            places = torch.arange(column.values.shape[1], device=column.lengths.device)
            masks[key] = (places.flip(0) if left else places) < column.lengths[:, None]
            values = _widened(column.values)
            result[key] = values.masked_fill_(~masks[key], fill(key, values))
    if TOKENS not in masks:
        masks[TOKENS] = torch.ones_like(result[TOKENS], dtype=torch.bool)
    result.setdefault(MASK, masks[TOKENS].long())
    if make_labels and LABELS not in result:
        result[LABELS] = result[TOKENS].masked_fill(~masks[TOKENS], IGNORED)
    return result


def flattened(batch: Sequence[Any]) -> dict[str, Any]:
    """All documents as one sequence. They are the rows, or in packs, what begins at each position 0."""
    columns = batch.map_columns(_as_read) if type(batch) is LazyRows else None
    if columns is None:
        if any(row.keys() != batch[0].keys() for row in batch):
            raise DataError("The rows of the batch have differing keys.")
        columns = {key: [row[key] for row in batch] for key in batch[0]}
    lengths, flat = _lengths(columns[TOKENS]), _new_dict()
    if lengths is None:
        raise DataError(f"Each row's {TOKENS!r} must be a sequence of tokens.")
    for key, column in columns.items():
        if key == MASK:  # With a mask, the documents would attend to each other.
            continue
        if _lengths(column) == lengths:
            values = (
                column if isinstance(column, torch.Tensor) else torch.cat(list(map(torch.as_tensor, column)))
            )
            flat[key] = (
                values.reshape(1, -1).long() if key in (TOKENS, LABELS, POSITIONS) else values.reshape(1, -1)
            )
        elif key in (LABELS, POSITIONS):
            raise DataError(f"A flat batch needs one of {key!r} for each of {TOKENS!r}.")
        else:
            is_numbers = isinstance(column, list) and all(
                np.ndim(one) == 0 and not isinstance(one, str | bytes | dict | None) for one in column
            )
            flat[key] = default_collate(column) if is_numbers else column
    if POSITIONS not in flat:
        counts = np.array(lengths, np.int64)
        flat[POSITIONS] = torch.from_numpy(numbers_in(np.zeros_like(counts), counts)[None])
    is_first = flat[POSITIONS].numpy() == 0
    edges = np.append(np.flatnonzero(is_first), is_first.size).astype(np.int32)
    sizes = np.diff(edges)
    labels = flat.get(LABELS, flat[TOKENS]).numpy().copy()
    labels[0, edges[:-1]] = IGNORED
    flat[LABELS] = torch.from_numpy(labels)
    flat["seq_idx"] = torch.from_numpy(np.arange(len(sizes), dtype=np.int32).repeat(sizes)[None])
    flat["cu_seq_lens_q"] = flat["cu_seq_lens_k"] = torch.from_numpy(edges)
    flat["max_length_q"] = flat["max_length_k"] = int(sizes.max(initial=0))
    return flat


def _new_dict() -> dict[str, Any]:
    return {} if get_worker_info() is None else PipedDict()


def _as_read(_key: Any, column: Any) -> Any:
    return column.tensors() if type(column) is Varying else column


def _lengths(column: Any) -> list[int] | None:
    """None unless each row is a flat sequence of numbers."""
    if isinstance(column, torch.Tensor):
        return [column.shape[1]] * len(column) if column.ndim == 2 else None
    if all(isinstance(one, torch.Tensor | np.ndarray) and one.ndim == 1 for one in column):
        return list(map(len, column))
    return None


def _widened(values: torch.Tensor) -> torch.Tensor:
    is_integer = not (values.is_floating_point() or values.is_complex() or values.dtype is torch.bool)
    return values.long() if is_integer else values
