"""Dataset: rows as tensors, gathered a batch at a time."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from objds.read.backends.base import Read
from objds.read.items.view import View
from objds.read.rows import Rows
from objds.torch.batched import Batched
from objds.torch.collate import collate_whole
from objds.torch.tensors import move_into, shared_buffers, torch_values
from objds.torch.workers.transport import PIPE_BYTES


class Dataset(Rows, Batched[View]):
    """A version of a dataset. An index gives a list of tensors; a slice or a list of indices, a batch of them."""

    _DICT_BY_DEFAULT = False
    _SQUEEZE_BY_DEFAULT = True

    def _batch_reads(self, lines: np.ndarray) -> Iterator[Callable[[], Any]]:
        if type(self) is not Dataset:
            return super()._batch_reads(lines)
        view = self.view
        rows = view.global_rows(lines.ravel()).reshape(lines.shape)
        end = view.rows.stop if isinstance(view.rows, range) else int(rows[-1, -1]) + 1
        return map(
            partial, [self._batch] * len(rows), view.source.backend().reads(self._plan, rows, end), rows
        )

    def _batch(self, read: Read, rows: np.ndarray) -> Any:
        columns = self._finished(read(), rows)
        if self.transform is not None or not self._plan.plain:
            return collate_whole(self._rows_of(self._as_tensors(columns, rows)))
        tensors = list(map(torch.from_numpy, columns))
        return dict(zip(self._names, tensors, strict=True)) if self._as_dict else tensors

    @property
    def _keys(self) -> list[str] | None:
        return self._names if self._as_dict else None

    def _tensors(self, rows: np.ndarray, out: list[np.ndarray] | None = None) -> list[Any]:
        return self._as_tensors(self._read(rows, out), rows)

    def _as_tensors(self, columns: list[Any], rows: np.ndarray) -> list[Any]:
        if self._plan.plain:
            return list(map(torch.from_numpy, columns))
        for place, attribute in enumerate(self._plan.attributes):
            columns[place] = torch_values(columns[place], attribute, rows)
        if self._with_index:
            columns[-1] = torch.from_numpy(columns[-1])
        return columns

    def _shared_tensors(self, rows: np.ndarray) -> list[Any]:
        widths = [entries.width for entries in self._plan.entries] + [rows.itemsize] * self._with_index
        if self._plan.varies or sum(widths) * len(rows) <= PIPE_BYTES:
            return self._tensors(rows)
        buffers = shared_buffers([width * len(rows) for width in widths])
        columns = self._tensors(rows, [buffer.numpy() for buffer in buffers])
        return [
            column if isinstance(column, list) else move_into(buffer, column)
            for buffer, column in zip(buffers, columns, strict=True)
        ]
