"""pad_collate: a batch whose variable-length values are padded to one tensor."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import default_collate

from objds.errors import DataError
from objds.torch.batch import LazyRows


class Padded(NamedTuple):
    values: torch.Tensor
    lengths: torch.Tensor


def pad_collate(batch: Sequence[Any], *, value: float = 0) -> Any:
    """Like the default collate, but each variable-length attribute becomes `(values, lengths)`."""
    whole = batch.whole() if type(batch) is LazyRows else None
    whole = default_collate(list(batch)) if whole is None else whole
    if isinstance(whole, Mapping):
        return {key: _pad(key, column, value) for key, column in whole.items()}
    return [_pad(key, column, value) for key, column in enumerate(whole)]


def _pad(key: Any, column: Any, value: float) -> Any:
    if not (isinstance(column, list) and column and isinstance(column[0], torch.Tensor)):
        return column
    if len({row.shape[1:] for row in column}) > 1:
        raise DataError(f"pad_collate pads the first dimension, and the rows of {key!r} differ in others.")
    lengths = torch.tensor([len(row) for row in column])
    return Padded(torch.nn.utils.rnn.pad_sequence(column, True, value), lengths)
