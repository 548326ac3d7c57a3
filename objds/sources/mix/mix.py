"""Mix: several readers drawn from by weight, as NumPy arrays."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from objds.errors import ConfigError
from objds.fetching.columns import merge
from objds.format.arrays import Column, Ragged
from objds.format.columns import taken
from objds.loading.stages.context import Context, context_of, numpy_seed
from objds.loading.stream import Streaming
from objds.schema import DataAttribute
from objds.sources.mix.mixing import SOURCE_NAME, Mixing, scattered
from objds.views.indices import is_one_index


class Mix(Mixing, Streaming):
    """Draws from several sources in exact proportions. A source repeats no item before it has given them all.

    Args:
        sources: by name, readers, views or packs, from any stores, that have the same attributes.
        weights: a number for each name; or a schedule, which is a list of `(items drawn, such a dict)` that starts
            at 0. By default every item comes once an epoch.
        length: the items in an epoch. By default, as many as the sources have together.
        with_source: add `mix_source`, the place of each item's source in `sources`.

    Example:
        >>> mix = Mix({"web": Reader(web), "code": Reader(code)}, weights={"web": 0.7, "code": 0.3})
        >>> batch, mask = next(mix.batches(32))
    """

    def __getitem__(self, key: Any) -> Any:
        tickets = self.view.global_rows(key)
        context = context_of(key, len(tickets), False, numpy_seed if self._draws else None)
        values = self._values(self._read(tickets), tickets, context)
        if is_one_index(key):
            values = [column[0] if isinstance(column, list) else column[0, ...] for column in values]
        return dict(zip(self._names, values, strict=True)) if self._as_dict else values

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    @property
    def _outputs(self) -> list[DataAttribute]:
        return [*self._parts[0]._outputs, *[DataAttribute(SOURCE_NAME, "int64")] * self._with_source]

    def _read(self, tickets: np.ndarray, /) -> list[Column]:
        return merge([(places, source._read(rows)) for source, places, rows in self._split(tickets)])

    def _values(self, columns: list[Column], tickets: np.ndarray, context: Context, /) -> list[Any]:
        values: list[Any] = list(columns)
        if any(isinstance(column, Ragged) for column in columns):  # Each source has its own decoders.
            parts = [
                (places, source._values([taken(one, places) for one in columns], rows, context[places]))
                for source, places, rows in self._split(tickets)
            ]
            for at in range(len(columns)):
                pieces = [(places, its[at]) for places, its in parts]
                if all(isinstance(piece, np.ndarray) for _, piece in pieces):
                    (values[at],) = merge([(places, [piece]) for places, piece in pieces])
                else:
                    values[at] = scattered(pieces, len(tickets))
        return [*values, self.view.source_of(tickets)] if self._with_source else values

    def _only(self, names: Sequence[str], /) -> Self:
        other, kept = (
            copy.copy(self),
            [name for name in names if not (self._with_source and name == SOURCE_NAME)],
        )
        other._parts = [source._only(kept) for source in self._parts]
        other._names = [one.name for one in other._outputs]
        return other

    def _require_kind(self, name: str, source: Any) -> None:
        if not isinstance(source, Streaming):
            raise ConfigError(
                f"objds.Mix takes readers, their views and objds.Packed, and {name!r} is a "
                f"{type(source).__module__}.{type(source).__name__}. For torch's datasets use objds.torch.Mix."
            )
        if getattr(source, "transform", None) is not None:
            raise ConfigError(
                f"objds.Mix gives whole batches, and {name!r} has a transform of single rows. Open it without one, "
                "and pass batches() a batch_transform."
            )
