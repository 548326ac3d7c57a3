"""Batches of tokens in the two forms that Transformers takes: padded with a mask, and flat."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate, get_worker_info

from objds.errors import ConfigError, DataError
from objds.labels import IGNORED, LABEL_MASKS, LABELS, MASK, POSITIONS, TOKENS
from objds.sampling.arrays import numbers_in
from objds.torch.collate import LazyRows
from objds.torch.tensors import Varying
from objds.torch.workers.transport import PipedDict

_PAIR = re.compile(r"(prompt|chosen|rejected)(_ids|_tokens)?")


def token_keys(option: str, row: Any, given: str | Sequence[str] | None = None) -> list[str]:
    """The row's sequences of tokens: those given, else `input_ids`, else those of a preference pair."""
    if not isinstance(row, Mapping):
        raise ConfigError(
            f"pad_collate's {option} needs rows that are dicts. Open the dataset with as_dict=True."
        )
    if given is not None:
        keys = [given] if isinstance(given, str) else list(given)
    elif TOKENS in row:
        keys = [TOKENS]
    else:
        keys = [key for key, value in row.items() if _is_named_as_tokens(key) and _is_numbers(value)]
    if missing := [key for key in keys or [TOKENS] if key not in row]:
        advice = "" if option == "flat" else " Name the tokens in tokens=."
        raise ConfigError(
            f"pad_collate's {option} needs {missing[0]!r}, and the rows have only {list(row)}.{advice}"
        )
    return keys


def beside(tokens: str, name: str) -> str:
    """The key of the labels or a mask of these tokens: `chosen_labels` for `chosen_input_ids` or `chosen_ids`."""
    if TOKENS in tokens:
        return tokens.replace(TOKENS, name)
    return f"{re.sub('_(ids|tokens)$', '', tokens)}_{name}"


def with_masks(
    batch: Mapping[str, Any],
    keys: list[str],
    left: bool,
    make_labels: bool,
    fill: Callable[[str, torch.Tensor], Any],
) -> dict[str, Any]:
    """A padded batch with masks, from `(values, lengths)` pairs. Integers become int64 first, so any `fill` fits."""
    result, filled = _new_dict(), {}
    always_wide = [*keys, LABELS, *(beside(key, LABELS) for key in keys)]
    for key, column in batch.items():
        if not hasattr(column, "lengths"):
            is_tensor = isinstance(column, torch.Tensor)
            result[key] = _widened(column) if key in always_wide and is_tensor else column
            if is_tensor and column.ndim == 2:
                filled[key] = torch.ones_like(column, dtype=torch.bool)
        elif column.values.ndim > 2:
            result[key] = column.values
        else:
            places = torch.arange(column.values.shape[1], device=column.lengths.device)
            filled[key] = (places.flip(0) if left else places) < column.lengths[:, None]
            values = _widened(column.values)
            result[key] = values.masked_fill_(~filled[key], fill(key, values))
    for key in keys:
        if not isinstance(result[key], torch.Tensor):
            raise DataError(f"Each row's {key!r} must be a sequence of tokens, as a tensor or an array.")
        filled.setdefault(key, torch.ones_like(result[key], dtype=torch.bool))
        _add_mask_and_labels(result, filled, key, make_labels and "prompt" not in key.split("_"))
    return result


def _add_mask_and_labels(
    batch: dict[str, Any], filled: dict[str, torch.Tensor], tokens: str, make_labels: bool
) -> None:
    """Add the attention mask and labels for the key `tokens`. `filled` is false where our collate padded."""
    labels, mask, positions = (beside(tokens, name) for name in (LABELS, MASK, POSITIONS))

    def is_parallel(one: str, other: str) -> bool:
        return one in filled and other in filled and torch.equal(filled[one], filled[other])

    filled.setdefault(mask, filled[tokens])
    is_real = batch.setdefault(mask, filled[tokens].long()) != 0
    if not is_parallel(mask, tokens) or is_real.shape != filled[tokens].shape:
        raise _unequal(mask, tokens)
    is_packed = is_parallel(positions, tokens) and holds_packs(batch[positions], is_real)
    if make_labels and labels not in batch:
        filled[labels] = filled[tokens]
        batch[labels] = masked_labels(batch[tokens], [batch[positions]] if is_packed else [])
    if labels in filled:
        masks = [key for name in LABEL_MASKS if (key := beside(tokens, name)) in batch and key != mask]
        if unequal := [key for key in masks if not is_parallel(key, labels)]:
            raise _unequal(unequal[0], labels)
        if is_parallel(labels, tokens):
            # An encoder's mask says nothing of a decoder's labels, even if both were padded to one length.
            is_padding = ~is_real & (batch[labels] == batch[tokens])
            batch[labels] = batch[labels].masked_fill(is_padding, IGNORED)
        batch[labels] = masked_labels(batch[labels], (batch[key] for key in masks))
    if is_packed:  # Transformers keeps documents apart by their positions only where there is no mask.
        del batch[mask]


def masked_labels(labels: torch.Tensor, masks: Iterable[torch.Tensor]) -> torch.Tensor:
    for mask in masks:
        labels = labels.masked_fill(mask == 0, IGNORED)
    return labels


def holds_packs(positions: torch.Tensor, is_real: torch.Tensor | None = None) -> bool:
    """Whether a second document begins in any row of the batch."""
    begins = positions[..., 1:] == 0
    return bool((begins if is_real is None else begins & is_real[..., 1:] & is_real[..., :-1]).any())


def are_shifted(labels: torch.Tensor, tokens: torch.Tensor) -> bool:
    """Whether the labels are the next tokens rather than the tokens themselves."""
    as_next = labels[..., :-1] == tokens[..., 1:]
    return bool(as_next.sum() > (labels == tokens).sum())


def flattened(batch: Sequence[Any]) -> dict[str, Any]:
    """All documents as one sequence. A document is a row or, in packs, begins at each position 0."""
    flat, lengths = _joined(batch)
    is_shifted = POSITIONS in flat and LABELS in flat and are_shifted(flat[LABELS], flat[TOKENS])
    masks = [flat[key] for key in LABEL_MASKS if key in flat]
    flat[LABELS] = masked_labels(flat.get(LABELS, flat[TOKENS]), masks)
    if MASK in flat:  # With a mask the documents would attend to each other, so what it hides must go.
        is_real = flat.pop(MASK) != 0
        lengths = [int(row.sum()) for row in is_real[0].split(lengths)]
        for key, column in flat.items():
            if isinstance(column, torch.Tensor) and column.shape == is_real.shape:
                flat[key] = column[is_real][None]
    if POSITIONS not in flat:
        counts = np.array(lengths, np.int64)
        flat[POSITIONS] = torch.from_numpy(numbers_in(np.zeros_like(counts), counts)[None])
    is_first = flat[POSITIONS].numpy() == 0
    edges = np.append(np.flatnonzero(is_first), is_first.size).astype(np.int32)
    sizes = np.diff(edges)
    if not is_shifted:
        labels = flat[LABELS].numpy().copy()
        labels[0, edges[:-1]] = IGNORED
        flat[LABELS] = torch.from_numpy(labels)
    flat["seq_idx"] = torch.from_numpy(np.arange(len(sizes), dtype=np.int32).repeat(sizes)[None])
    flat["cu_seq_lens_q"] = flat["cu_seq_lens_k"] = torch.from_numpy(edges)
    flat["max_length_q"] = flat["max_length_k"] = int(sizes.max(initial=0))
    return flat


def _joined(batch: Sequence[Any]) -> tuple[dict[str, Any], list[int]]:
    """The batch with each per-token column concatenated into one sequence, and the rows' lengths."""
    columns = batch.map_columns(_as_read) if type(batch) is LazyRows else None
    if columns is None:
        if any(row.keys() != batch[0].keys() for row in batch):
            raise DataError("The rows of the batch have differing keys.")
        columns = {key: [row[key] for row in batch] for key in batch[0]}
    lengths, flat = _lengths(columns[TOKENS]), _new_dict()
    if lengths is None:
        raise DataError(f"Each row's {TOKENS!r} must be a sequence of tokens.")
    for key, column in columns.items():
        if _lengths(column) == lengths:
            values = (
                column if isinstance(column, torch.Tensor) else torch.cat(list(map(torch.as_tensor, column)))
            )
            flat[key] = (
                values.reshape(1, -1).long() if key in (TOKENS, LABELS, POSITIONS) else values.reshape(1, -1)
            )
        elif key in (LABELS, POSITIONS, *LABEL_MASKS):
            raise _unequal(key, TOKENS)
        else:
            is_numbers = isinstance(column, list) and all(
                np.ndim(one) == 0 and not isinstance(one, str | bytes | dict | None) for one in column
            )
            flat[key] = default_collate(column) if is_numbers else column
    return flat, lengths


def _unequal(key: str, other: str) -> DataError:
    return DataError(f"Each row needs one of {key!r} for each of {other!r}, as a tensor or an array.")


def _is_named_as_tokens(key: Any) -> bool:
    return isinstance(key, str) and (TOKENS in key or bool(_PAIR.fullmatch(key)))


def _is_numbers(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray) and value.ndim == 1


def _new_dict() -> dict[str, Any]:
    return {} if get_worker_info() is None else PipedDict()


def _as_read(_key: Any, column: Any) -> Any:
    return column.tensors() if type(column) is Varying else column


def _lengths(column: Any) -> list[int] | None:
    """The length of each row, or None unless each is a flat sequence of numbers."""
    if isinstance(column, torch.Tensor):
        return [column.shape[1]] * len(column) if column.ndim == 2 else None
    return list(map(len, column)) if all(map(_is_numbers, column)) else None


def _widened(values: torch.Tensor) -> torch.Tensor:
    is_integer = not (values.is_floating_point() or values.is_complex() or values.dtype is torch.bool)
    return values.long() if is_integer else values
