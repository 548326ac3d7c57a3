"""Mix: several datasets drawn from by weight, as tensors."""

from collections.abc import Callable, Iterator, MutableMapping, Sequence
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset

from objds.errors import ConfigError
from objds.fetching.columns import Buffers, merge
from objds.fetching.located import located_reads
from objds.format.arrays import Column
from objds.loading.stages.context import Context, KeyedIndices
from objds.sources.mix.mixing import SOURCE_NAME, Mixing, scattered
from objds.torch.batched import Batched
from objds.torch.dataset import Dataset
from objds.torch.tensors import Decoded, Varying, collated, to_tensor
from objds.views.mixed import MixedItems

_TENSORS = {torch.Tensor}


class Mix(Mixing, Batched[MixedItems]):
    """Draws from several sources in exact proportions. A source repeats no item before it has given them all.

    Args:
        sources: by name, datasets, views, windows or packs, from any stores, that have the same attributes. Each
            keeps its own decoders and transform.
        weights: a number for each name; or a schedule, which is a list of `(items drawn, such a dict)` that starts
            at 0. By default every item comes once an epoch.
        length: the items in an epoch. By default, as many as the sources have together.
        with_source: add `mix_source`, the place of each item's source in `sources`.

    Example:
        >>> mix = Mix({"web": Dataset(web), "code": Dataset(code)}, weights={"web": 0.7, "code": 0.3})
        >>> loader = DataLoader(mix, 32, shuffle=True)
    """

    @property
    def _keys(self) -> list[str] | None:
        return self._names if self._as_dict else None

    @property
    def _has_decoders(self) -> bool:
        return any(source._has_decoders for source in self._parts)

    @property
    def _is_plain(self) -> bool:
        return super()._is_plain and not any(map(_changes_rows, self._parts))

    def _tensors(self, tickets: np.ndarray, context: Context) -> list[Any]:
        parts = [
            (places, source._tensors(rows, context[places])) for source, places, rows in self._split(tickets)
        ]
        columns = parts[0][1]
        if len(parts) > 1:
            columns = [
                _merged([(places, its[at]) for places, its in parts], len(tickets))
                for at in range(len(columns))
            ]
        return self._with_sources(columns, tickets)

    def _items(self, tickets: np.ndarray, context: Context) -> Sequence[Any]:
        parts = list(self.view.parts(tickets))
        if not any(_changes_rows(self._parts[source]) for source, _, _ in parts):
            return super()._items(tickets, context)
        pieces = []
        for source, places, indices in parts:
            keyed = indices.tolist() if context.keys is None else KeyedIndices.of(indices, context[places])
            items = self._parts[source].__getitems__(keyed)
            pieces.append(
                (places, [_with_source(one, source) for one in items] if self._with_source else items)
            )
        return scattered(pieces, len(tickets))

    def _reads(self, lines: np.ndarray, contexts: list[Context]) -> Iterator[Callable[[], list[Any]]]:
        """Where the sources have nothing to decode, a batch is one gather over all of them."""
        tickets = self.view.global_rows(lines.ravel())
        parts, lines = self._split(tickets), tickets.reshape(lines.shape)
        if not all(isinstance(source, Dataset) and source._plan.plain for source, _, _ in parts):
            return super()._reads(lines, contexts)
        shares = [
            source.view.storage.backend().share(source._plan, rows, places) for source, places, rows in parts
        ]
        if not all(shares):
            return super()._reads(lines, contexts)
        stored = np.empty(len(tickets), np.int64)
        for _, places, rows in parts:
            stored[places] = rows
        otherwise = partial(self._source_by_source, lines)
        reads = located_reads(list(filter(None, shares)), (len(lines), len(lines[0])), otherwise)
        gathers = map(partial, repeat(parts[0][0]._gathered), reads, stored.reshape(lines.shape), contexts)
        return map(partial, repeat(self._labelled), gathers, lines) if self._with_source else gathers

    def _labelled(self, gather: Callable[[], list[Any]], tickets: np.ndarray) -> list[Any]:
        return self._with_sources(gather(), tickets)

    def _source_by_source(self, lines: np.ndarray, line: int, _: Buffers) -> list[Column]:
        parts = self._split(lines[line])
        return merge(
            [(places, source.view.storage.read(source._plan, rows)) for source, places, rows in parts]
        )

    def _collated(self, columns: list[Any], context: Context) -> Any:
        if set(map(type, columns)) != _TENSORS:
            return super()._collated(columns, context)
        return dict(zip(self._names, columns, strict=True)) if self._as_dict else columns

    def _with_sources(self, columns: list[Any], tickets: np.ndarray) -> list[Any]:
        return [*columns, torch.from_numpy(self.view.source_of(tickets))] if self._with_source else columns

    def _require_kind(self, name: str, source: Any) -> None:
        if isinstance(source, ConcatDataset):
            raise ConfigError(f"The source {name!r} is a sum of datasets. Make each of them a source.")
        if not isinstance(source, Batched):
            raise ConfigError(
                f"A mix takes objds.torch's datasets, their views, windows and packs, and {name!r} is a "
                f"{type(source).__module__}.{type(source).__name__}. For a subset use dataset.select(indices)."
            )


def as_mix(dataset: Any) -> Any:
    """`a + b` as a mix, with the same indices. Anything else stays as it is."""
    if type(dataset) is not ConcatDataset:
        return dataset
    return Mix({str(number): one for number, one in enumerate(_terms(dataset))})


def _terms(dataset: Any) -> Iterator[Any]:
    pending = [dataset]  # A sum of a thousand is nested as deep.
    while pending:
        if type(one := pending.pop()) is ConcatDataset:
            pending += reversed(one.datasets)
        else:
            yield one


def _changes_rows(source: Batched[Any]) -> bool:
    return source.transform is not None or not source._is_plain


def _merged(pieces: list[tuple[np.ndarray, Any]], count: int) -> Any:
    first, kinds = pieces[0][1], {type(piece) for _, piece in pieces}
    if kinds == {torch.Tensor}:
        # Through NumPy, since torch would start threads of its own for so small a copy.
        kind = torch.int16 if first.dtype is torch.bfloat16 else first.dtype
        (whole,) = merge([(places, [piece.view(kind).numpy()]) for places, piece in pieces])
        return to_tensor(np.asarray(whole)).view(first.dtype)
    if kinds == {Varying}:
        (column,) = merge([(places, [piece.column]) for places, piece in pieces])
        return Varying(column, first.attribute)  # type: ignore[arg-type]
    values = scattered([(places, collated(None, piece)) for places, piece in pieces], count)
    return Decoded(values, first.varying) if kinds == {Decoded} else values


def _with_source(item: Any, source: int) -> Any:
    """An item that a transform may have made anything of."""
    number = torch.tensor(source)
    if isinstance(item, MutableMapping):
        item[SOURCE_NAME] = number
    elif isinstance(item, list):
        item.append(number)
    else:
        return (*item, number) if isinstance(item, tuple) else (item, number)
    return item
