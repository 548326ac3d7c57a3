"""Dataset: rows as tensors, gathered a batch at a time."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from objds.fetching.backend import Read
from objds.loading.stages.context import Context
from objds.sources.rows import Rows
from objds.torch.batched import Batched
from objds.torch.tensors import torch_values
from objds.torch.workers.ring import SpareSlots
from objds.views.view import View


class Dataset(Rows, Batched[View]):
    """A version of a dataset. An index gives a list of tensors; a slice or a list of indices, a batch of them.

    Args:
        as_dict: `True` makes a row a dict.
        squeeze: `False` keeps the dimension of a `(1,)` attribute.
        config, num_worker_threads, clear, cache_folder_path, index, columns, transform, decode, on_error,
            seed_transforms, with_index, version, cache_limit, offline, timeout, progress, allow_sources: as for
            `objds.Reader`.

    Example:
        >>> dataset = Dataset(DataConfig.from_url("s3://bucket/digits"), cache_limit="200GB")
        >>> image, label = dataset[0]
    """

    _DICT_BY_DEFAULT = False
    _SQUEEZE_BY_DEFAULT = True

    @property
    def _keys(self) -> list[str] | None:
        return self._names if self._as_dict else None

    @property
    def _has_decoders(self) -> bool:
        return any(map(callable, self._decoding.given.values()))

    def _reads(self, lines: np.ndarray, contexts: list[Context]) -> Iterator[Callable[[], list[Any]]]:
        view = self.view
        rows = view.global_rows(lines.ravel()).reshape(lines.shape)
        end = view.rows.stop if isinstance(view.rows, range) else int(rows[-1, -1]) + 1
        reads = view.storage.backend().reads(self._plan, rows, end)
        return map(partial, repeat(self._gathered), reads, rows, contexts)

    def _gathered(self, read: Read, rows: np.ndarray, context: Context) -> list[Any]:
        out, plan = None, self._plan
        if context.buffers is not None and not plan.varies:
            out = [context.empty(entries, (entries.width * len(rows),)) for entries in plan.entries]
        return self._as_tensors(self._finished(read(out), rows), rows, context)

    def _tensors(self, rows: np.ndarray, context: Context) -> list[Any]:
        if self.transform is not None or len(rows) < 2 or get_worker_info() is None:
            return self._as_tensors(self._read(rows), rows, context)
        read = partial(self.view.storage.read, self._plan, rows)
        return self._gathered(read, rows, Context(context.keys, context.seeded, SpareSlots()))

    def _collated(self, columns: list[Any], context: Context) -> Any:
        if self.transform is not None or not self._plan.plain:
            return super()._collated(columns, context)
        return dict(zip(self._names, columns, strict=True)) if self._as_dict else columns

    def _as_tensors(self, columns: list[Any], rows: np.ndarray, context: Context) -> list[Any]:
        if self._plan.plain:
            return list(map(torch.from_numpy, columns))
        convert = partial(torch_values, self._decoding)
        columns = self._decoded(convert, columns, rows, context)
        for place, attribute in enumerate(self._plan.attributes):
            if not attribute.varies:
                columns[place] = convert(columns[place], attribute, rows, context)
        if self._with_index:
            columns[-1] = torch.from_numpy(columns[-1])
        return columns
