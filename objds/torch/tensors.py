"""Gathered columns as tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from objds.format.arrays import Ragged
from objds.loading.columns import Arrays, Clips, as_batch
from objds.schema import DataAttribute
from objds.torch.workers.transport import piped


def to_tensor(array: np.ndarray) -> torch.Tensor:
    if array.dtype.kind == "V":  # bfloat16, which NumPy has only through ml_dtypes
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array.view(np.int64) if array.dtype.kind == "M" else array)


def to_array(tensor: torch.Tensor) -> np.ndarray:
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(DataAttribute("values", "bfloat16").dtype)
    return tensor.numpy()


def torch_column(column: Any, attribute: DataAttribute) -> Any:
    """A tensor; `Varying` or `Decoded` where rows differ in shape; a list for text, bytes and json."""
    kind = type(column)
    if kind is np.ndarray:
        return column.tolist() if attribute.type == "string" else to_tensor(column)
    if kind is Ragged:
        return (
            _sparse_tensor(as_batch(column, attribute))
            if attribute.datatype.is_sparse
            else Varying(column, attribute)
        )
    if kind is Clips:
        return [list(map(_as_tensor, one)) if type(one) is list else _as_tensor(one) for one in column]
    return Decoded(column, column.varying) if kind is Arrays else column


def _sparse_tensor(matrix: Any) -> torch.Tensor:
    """A sparse tensor from a CSR array that has been checked."""
    bounds, columns, values = map(torch.from_numpy, (matrix.indptr, matrix.indices, matrix.data))
    return torch.sparse_csr_tensor(bounds, columns, values, size=matrix.shape, check_invariants=False)


def _as_tensor(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    return to_tensor(np.require(value, value.dtype.newbyteorder("="), ["C", "W"]))


class Decoded(list[torch.Tensor]):
    """What a decoder made of each row, and the dimensions that are taken to differ."""

    def __init__(self, values: Sequence[Any], varying: tuple[int, ...]) -> None:
        super().__init__(map(_as_tensor, values))
        self.varying = varying


class Varying:
    """Rows that differ in shape, end to end. Their tensors are made lazily, since that costs more than the read."""

    def __init__(self, column: Ragged, attribute: DataAttribute) -> None:
        assert column.shapes is not None
        self.column, self.shapes, self.attribute = column, column.shapes, attribute
        self.made: list[torch.Tensor] | None = None
        self._first: torch.Tensor | None = None

    def __len__(self) -> int:
        return len(self.shapes)

    def __getitem__(self, place: int) -> torch.Tensor:
        if place or self.made is not None:
            return self.tensors()[place]
        if self._first is None:
            shape = self.shapes[0].tolist()
            self._first = to_tensor(np.ndarray(shape, self.attribute.dtype, self.column.data))
        return self._first

    def tensors(self) -> list[torch.Tensor]:
        if self.made is None:
            self.made = _split(self.column.data, self.shapes, self.attribute)
            if self._first is not None:
                self.made[0] = self._first
        return self.made

    def as_list(self) -> list[torch.Tensor]:
        if get_worker_info() is None:
            return self.tensors()
        return _WorkerList(self.tensors(), self)


def varying_dimensions(column: Any) -> tuple[int, ...]:
    """The dimensions that may differ between a column's rows. Empty unless the rows are tensors."""
    if type(column) is Varying:
        return tuple(axis for axis, size in enumerate(column.attribute.shape) if size is None)
    return column.varying if type(column) is Decoded else ()


def collated(_key: Any, column: Any) -> Any:
    """What the default collate gives for a column."""
    kind = type(column)
    return column.as_list() if kind is Varying else list(column) if kind is Decoded else column


def _split(data: np.ndarray, shapes: np.ndarray, attribute: DataAttribute) -> list[torch.Tensor]:
    if not len(shapes):
        return []
    flat = to_tensor(data.view(attribute.dtype))
    if None not in attribute.shape[1:]:
        lengths = shapes[:, 0].tolist()
        entries = flat if len(attribute.shape) == 1 else flat.view(sum(lengths), *shapes[0, 1:].tolist())
        return list(entries.unsafe_split_with_sizes(lengths))
    pieces = flat.unsafe_split_with_sizes(shapes.prod(axis=1).tolist())
    return [piece.view(shape) for piece, shape in zip(pieces, shapes.tolist(), strict=True)]


class _WorkerList(list[torch.Tensor]):
    """Leaves a loader's worker as one buffer, not tensor by tensor, unless a collate_fn has changed it."""

    def __init__(self, tensors: Any = (), source: Varying | None = None) -> None:
        super().__init__(tensors)
        self._source = source

    __copy__ = list.copy

    def __reduce__(self) -> tuple[Any, ...]:
        source = self._source
        if source is None or not self._is_unchanged(source):
            return list, (list(self),)
        return _rebuild, (piped(torch.from_numpy(source.column.data)), source.shapes, source.attribute)

    def _is_unchanged(self, source: Varying) -> bool:
        # Values changed in place are in the buffer too. Any other change shows in one of these.
        address = source.column.data.ctypes.data
        places = zip(source.tensors(), source.column.starts.tolist(), source.shapes.tolist(), strict=True)
        return len(self) == len(source) and all(
            tensor is made
            and list(tensor.shape) == shape
            and (tensor.data_ptr() == address + start or 0 in shape)
            and tensor.is_contiguous()
            and not tensor.requires_grad
            for tensor, (made, start, shape) in zip(self, places, strict=True)
        )


def _rebuild(data: torch.Tensor, shapes: np.ndarray, attribute: DataAttribute) -> list[torch.Tensor]:
    return _split(data.numpy(), shapes, attribute)
