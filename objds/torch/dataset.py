"""Dataset: rows as tensors, gathered a batch at a time."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from objds.read.backends.located import Located
from objds.read.items.indices import is_one_index
from objds.read.rows import Rows
from objds.torch.collate import LazyRows, collating_reads, make_row
from objds.torch.tensors import move_into, shared_buffers, torch_values
from objds.torch.workers.transport import PIPE_BYTES


class Dataset(Rows, torch.utils.data.Dataset[Any]):
    """A version of a dataset. An index gives a list of tensors; a slice or a list of indices, a batch of them."""

    _DICT_BY_DEFAULT = False
    _SQUEEZE_BY_DEFAULT = True

    def __getitem__(self, key: Any) -> Any:
        rows = self.view.global_rows(key)
        if is_one_index(key):
            row = make_row(self._tensors(rows), 0, self._keys)
            return row if self.transform is None else self.transform(row)
        gathered = LazyRows(self._tensors(rows), self._keys)
        return gathered.whole() if self.transform is None else list(map(self.transform, gathered))

    def __getitems__(self, indices: Any) -> Sequence[Any]:
        """What torch's loader calls with a batch's indices."""
        if type(self).__getitem__ is not Dataset.__getitem__:
            return [
                self[index] for index in (indices.tolist() if isinstance(indices, np.ndarray) else indices)
            ]
        rows = self.view.global_rows(indices)
        if self.transform is not None:
            return list(map(self.transform, LazyRows(self._tensors(rows), self._keys)))
        in_worker = get_worker_info() is not None and len(rows)
        return LazyRows(self._shared_tensors(rows) if in_worker else self._tensors(rows), self._keys)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def batch_reads(self, lines: np.ndarray) -> Iterator[Callable[[], Any]]:
        """Internal: for each line of indices, a call that gives what the default collate makes of them."""
        if type(self) is not Dataset:
            return collating_reads(self, lines)
        view, source = self.view, self.view.source
        rows = view.global_rows(lines.ravel()).reshape(lines.shape)
        if len(lines) > 1:  # One line alone can't tell a scan from one rank's share of it.
            end = view.rows.stop if isinstance(view.rows, range) else int(rows[-1, -1]) + 1
            source.foresee(self._plan, rows.ravel(), end)
        if self.transform is not None or not self._plan.plain:
            return collating_reads(self, lines)
        located = None if source.options.index else Located(source, self._plan, rows)
        return (partial(self._plain_batch, some, located, line) for line, some in enumerate(rows))

    def _plain_batch(self, rows: np.ndarray, located: Located | None, line: int) -> Any:
        arrays = located and located.read(line)
        columns = list(map(torch.from_numpy, self._finished(arrays, rows) if arrays else self._read(rows)))
        return dict(zip(self._names, columns, strict=True)) if self._as_dict else columns

    @property
    def _keys(self) -> list[str] | None:
        return self._names if self._as_dict else None

    def _tensors(self, rows: np.ndarray, out: list[np.ndarray] | None = None) -> list[Any]:
        columns: list[Any] = self._read(rows, out)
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
