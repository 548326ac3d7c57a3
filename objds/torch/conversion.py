"""Gives a source's rows and batches as tensors. A batch is converted whole, and cut into rows only if need be."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from objds.loading.source import Source
from objds.loading.stages.context import Context
from objds.torch.collate import LazyRows, collate_whole
from objds.torch.passthrough import listed_values, marked
from objds.torch.tensors import to_array, to_tensor, torch_column
from objds.torch.workers.ring import SpareSlots


class TensorSource(Source, torch.utils.data.Dataset[Any]):
    framework = "objds.torch"

    def converted(self, columns: Sequence[Any]) -> list[Any]:
        if self._are_numbers:
            return list(map(torch.from_numpy, columns))
        return list(map(torch_column, columns, self.output_attributes))

    def batch_from(self, columns: Sequence[Any], context: Context) -> Any:
        if self.transform is not None or not self._are_numbers:
            return collate_whole(self.rows_from(columns, context))
        tensors = map(torch.from_numpy, columns)
        return dict(zip(self.column_names, tensors, strict=True)) if self.as_dict else list(tensors)

    def rows_from(self, columns: Sequence[Any], context: Context) -> Sequence[Any]:
        rows = LazyRows(self.converted(columns), self.column_names if self.as_dict else None)
        if (stage := self._stage) is None:
            return rows
        if not (len(rows) and rows[0].listed):
            return stage.each(rows, context)
        listed = list(map(listed_values, rows))
        return list(map(marked, stage.each(rows, context), listed))

    def read_rows(self, items: np.ndarray, context: Context) -> Sequence[Any]:
        if self.transform is None and len(items) > 1 and get_worker_info() is not None:
            context = replace(context, buffers=SpareSlots())
        return super().read_rows(items, context)

    def collate_rows(self, rows: Sequence[Any]) -> Any:
        return collate_whole(rows)

    def from_numpy(self, array: np.ndarray) -> torch.Tensor:
        return to_tensor(array)

    def to_numpy(self, value: Any) -> np.ndarray:
        return to_array(value) if isinstance(value, torch.Tensor) else np.asarray(value)

    def draw_seed(self) -> int:
        """A seed from torch's generator, which torch's loader seeds anew in each worker."""
        return int(torch.empty((), dtype=torch.int64, device="cpu").random_())
