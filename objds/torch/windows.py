"""Windows: runs of rows around anchors, which never leave their log."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import torch

from objds.config.options import whole_number
from objds.errors import ConfigError, UnknownNameError
from objds.format.digest import digest_of
from objds.read.items.anchors import (
    Spaced,
    every_position,
    invalid_rows,
    listed_anchors,
    parse_spans,
    stretches_of,
)
from objds.read.items.indices import is_one_index
from objds.read.items.view import View
from objds.read.items.windows import RowByRow, WindowReader
from objds.read.rows import INDEX_NAME
from objds.schema import DataAttribute
from objds.torch.collate import LazyRows, collating_reads, make_row
from objds.torch.dataset import Dataset
from objds.torch.tensors import torch_values

MASK_NAME = "window_mask"
_MAX_STRIDE = 2**32


class Windows(torch.utils.data.Dataset[Any]):
    """One item for each anchor: the rows of each attribute's span around it, in the order of `spans`.

    Args:
        spans: for each attribute a half-open range about the anchor, or one offset.
        anchors: the name of a stored set, or global rows. By default, every row where the window fits.
        stride: take every so many anchors.
        edges: what to do about a given anchor whose window doesn't fit. "pad" adds a mask to each item.
        valid: leave out the windows that touch a row where this attribute is false.
        transform: a function of one item.
    """

    def __init__(
        self,
        dataset: Dataset,
        spans: Mapping[str, int | tuple[int, int]],
        anchors: Any = None,
        stride: int = 1,
        edges: Literal["error", "drop", "pad"] = "error",
        *,
        valid: str | None = None,
        transform: Callable[[Any], Any] | None = None,
    ) -> None:
        _require_plain(dataset)
        if edges not in ("error", "drop", "pad"):
            raise ConfigError(f'edges is "error", "drop" or "pad", not {edges!r:.80}.')
        if transform is not None and not callable(transform):
            raise ConfigError(f"transform is a function of one window, not {transform!r:.80}.")
        stride = whole_number("stride", stride, 1, _MAX_STRIDE)
        self.dataset, self.transform, self._padded = dataset, transform, edges == "pad"
        self._spans = spans_of = parse_spans(spans)
        held = {one.name: one for one in dataset.attributes}
        if unknown := [name for name in spans_of if name not in held]:
            raise UnknownNameError(f"spans names {unknown[0]!r}, and the dataset has only {list(held)}.")
        self._attributes = [held[name] for name in spans_of]
        self._squeezed = {dataset.attributes[place].name for place in dataset._squeezed}
        names = [*spans_of, *[MASK_NAME] * self._padded, *[INDEX_NAME] * bool(dataset._with_index)]
        self._keys = names if dataset._as_dict else None
        if self._keys and len(set(names)) < len(names):
            raise ConfigError(f'edges="pad" adds {MASK_NAME!r}, which spans names too. Use as_dict=False.')

        view = dataset.view
        stretches, invalid = stretches_of(view), invalid_rows(dataset, valid)
        chosen = (
            every_position(view.source, stretches, spans_of, stride, invalid)
            if anchors is None
            else listed_anchors(view, anchors, stretches, spans_of, stride, edges, invalid)
        )
        self.view = _Anchors(chosen, repr([*map(tuple, spans_of.values()), *spans_of, self._padded]))
        self._reader = WindowReader(view.source, self._attributes, spans_of, stretches, self._padded)

    def __len__(self) -> int:
        return len(self.view)

    @property
    def anchors(self) -> np.ndarray:
        """The global row of each window's anchor."""
        return self.view.chosen.global_rows(slice(None))

    def select(self, indices: Any) -> Self:
        """These windows, in this order."""
        other = copy.copy(self)
        chosen = View(self.view.source, self.view.chosen.global_rows(indices).copy())
        other.view = _Anchors(chosen, self.view.form)
        return other

    def __getitem__(self, key: Any) -> Any:
        columns = self._tensors(key)
        if is_one_index(key):
            item = make_row(columns, 0, self._keys)
            return item if self.transform is None else self.transform(item)
        items = LazyRows(columns, self._keys)
        return items.whole() if self.transform is None else [self.transform(item) for item in items]

    def __getitems__(self, indices: Any) -> Sequence[Any]:
        """What torch's loader calls with a batch's indices."""
        if type(self).__getitem__ is not Windows.__getitem__:
            return [self[int(index)] for index in indices]
        items = LazyRows(self._tensors(indices), self._keys)
        return items if self.transform is None else [self.transform(item) for item in items]

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def batch_reads(self, lines: np.ndarray) -> Iterator[Callable[[], Any]]:
        """Internal: for each line of indices, a call that gives what the default collate makes of them."""
        return collating_reads(self, lines)

    def __repr__(self) -> str:
        spans = {name: span.start if span.single else span[:2] for name, span in self._spans.items()}
        return f"<{len(self):,} Windows of {spans} over {self.dataset!r}>"

    def _tensors(self, key: Any) -> list[Any]:
        anchors = self.view.chosen.global_rows(key)
        windows = self._reader.read(anchors)
        columns = [self._values(windows[one.name], one, anchors) for one in self._attributes]
        if self._padded:
            columns.append(torch.from_numpy(self._reader.mask(anchors)))
        if self.dataset._with_index:
            columns.append(torch.from_numpy(anchors.copy()))
        return columns

    def _values(self, windows: np.ndarray | RowByRow, attribute: DataAttribute, anchors: np.ndarray) -> Any:
        single = self._spans[attribute.name].single
        if isinstance(windows, RowByRow):
            values = torch_values(windows.values, attribute, windows.rows)
            lists = [
                [values[at] if real else None for at, real in enumerate(line, number * len(line))]
                for number, line in enumerate(windows.real.tolist())
            ]
            return [line[0] for line in lists] if single else lists
        if attribute.name in self._squeezed:
            windows = windows.squeeze(2)
        return torch_values(windows.squeeze(1) if single else windows, attribute, anchors)


class _Anchors:
    """The windows as a loader's order sees them: each lies in the shard of its anchor."""

    def __init__(self, chosen: View | Spaced, form: str) -> None:
        self.chosen, self.form = chosen, form
        self.source, self.grouped = chosen.source, chosen.grouped

    def __len__(self) -> int:
        return len(self.chosen)

    @cached_property
    def digest(self) -> str:
        return digest_of([self.chosen.digest.encode(), self.form.encode()])


def _require_plain(dataset: Any) -> None:
    if not isinstance(dataset, Dataset):
        raise ConfigError(
            f"Windows are cut from an objds.torch.Dataset or a view of one, not a {type(dataset).__name__}."
        )
    if dataset.transform is not None or type(dataset).__getitem__ is not Dataset.__getitem__:
        raise ConfigError(
            "This dataset changes each row, by a transform or its own __getitem__, and windows are cut from "
            "the stored rows. Open it plainly, and pass Windows a transform= of whole windows."
        )
