"""Gathered columns as tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from objds.format.arrays import Column, Ragged
from objds.read.values import ragged_values
from objds.schema import DataAttribute

_ALIGNMENT = 64


def to_tensor(array: np.ndarray) -> torch.Tensor:
    if array.dtype.kind == "V":  # bfloat16, which NumPy has only through ml_dtypes
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def torch_values(column: Column, attribute: DataAttribute, rows: np.ndarray) -> Any:
    """A tensor, or a list where rows differ in size or are text."""
    if not isinstance(column, Ragged):
        return column.tolist() if attribute.type == "string" else to_tensor(column)
    if column.shapes is None:
        values = ragged_values(column, attribute, rows)
        return list(map(torch.from_numpy, values)) if attribute.type == "image" else values
    flat = to_tensor(column.data.view(attribute.dtype))
    if None not in attribute.shape[1:]:
        lengths = column.shapes[:, 0].tolist()
        entries = flat.view(sum(lengths), *column.shapes[0, 1:].tolist()) if lengths else flat
        return list(entries.unsafe_split_with_sizes(lengths))
    pieces = flat.unsafe_split_with_sizes(
        ((column.stops - column.starts) // attribute.dtype.itemsize).tolist()
    )
    return [piece.view(shape) for piece, shape in zip(pieces, column.shapes.tolist(), strict=True)]


def shared_buffers(sizes: Sequence[int]) -> list[torch.Tensor]:
    """Byte tensors in one piece of shared memory, which a worker hands over at the cost of one."""
    padded = [-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes]
    storage = torch.UntypedStorage._new_shared(sum(padded))  # type: ignore[no-untyped-call]
    whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
    return [part[:size] for part, size in zip(whole.split_with_sizes(padded), sizes, strict=True)]


def move_into(buffer: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` as a view of `buffer`, copied unless it was gathered there."""
    moved = buffer.view(tensor.dtype).view(tensor.shape)
    return moved if moved.data_ptr() == tensor.data_ptr() else moved.copy_(tensor)
