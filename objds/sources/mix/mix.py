"""Mix: several sources, drawn from by weight."""

import copy
import operator
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any, Self

import numpy as np

from objds.checks import whole_number
from objds.errors import ConfigError, SchemaError
from objds.fetching.lookahead import Read
from objds.loading.batchers.batcher import Batcher
from objds.loading.columns import merged, scattered
from objds.loading.source import Source
from objds.loading.stages.context import CARRIERS, Context, KeyedIndices
from objds.sampling.arrays import by_value
from objds.sampling.blend import Blend
from objds.sampling.blend_sampler import BlendSampler
from objds.sampling.sampler import Sampler
from objds.sampling.schedules import Weights, by_size, schedule_of
from objds.sampling.shuffles import Wishes
from objds.schema import DataAttribute
from objds.sources.base import BaseSource
from objds.sources.mix.classes import joined_classes
from objds.sources.mix.columns import common_attributes, mask_name, padded_to
from objds.views.classes import Classes, label_of
from objds.views.indices import as_indices

SOURCE_NAME = "mix_source"
MOST_SOURCES = 2**16
MOST_DEPTH = 32
_LONGEST = 2**48

_Part = tuple[int, np.ndarray, Any, Context]
"""A source's number, the places of its items in the batch, what it gathered, and their context."""


class Mix(BaseSource):
    """Draws from several sources in exact proportions. A source repeats no item before it has given them all.

    An index counts the items of the sources, one source after the other.

    Args:
        sources: a dict of datasets, views, windows, packs or mixes, from any stores, that give the same columns. Each
            keeps its own decoders and transform.
        weights: a number for each name; or a schedule, which is a list of `(items drawn, such a dict)` that starts
            at 0. By default every item comes once an epoch.
        length: the items in an epoch. By default, as many as the sources have together.
        with_source: add `mix_source`, the index of each item's source in `sources`.
        pad: pad the attributes whose sizes differ between sources with zeros, and add `NAME_mask` for each. It
            takes in a mask of that name that a source has.
        join_classes: renumber labels, so that a class has one number in all sources. By default that is done where
            it is sure to be right, and refused elsewhere.

    Example:
        >>> mix = Mix({"web": Reader(web), "code": Reader(code)}, weights={"web": 0.7, "code": 0.3})
        >>> batch, mask = next(mix.batches(32))
    """

    def __init__(
        self,
        sources: Mapping[str, Any],
        weights: Weights | None = None,
        length: int | None = None,
        with_source: bool = False,
        *,
        pad: bool = False,
        join_classes: bool | None = None,
    ) -> None:
        if not (isinstance(sources, Mapping) and sources and all(isinstance(name, str) for name in sources)):
            raise ConfigError(f"sources is a dict of datasets by name, not {sources!r:.80}.")
        if len(sources) > MOST_SOURCES:
            raise ConfigError(
                f"A mix has at most {MOST_SOURCES:,} sources, and this one has {len(sources):,}."
            )
        self.sources = {str(name): source for name, source in sources.items()}
        checked = {name: self._checked(name, source) for name, source in self.sources.items()}
        self.nesting = 1 + max(one.nesting for one in checked.values())
        if self.nesting > MOST_DEPTH:
            raise ConfigError(f"Mixes nest at most {MOST_DEPTH} deep. Put the inner sources in one mix.")
        self._names, self._sizes = list(checked), [len(one) for one in checked.values()]
        self._firsts = np.cumsum([0, *(one.item_count for one in checked.values())])
        self._length = sum(self._sizes) if length is None else whole_number("length", length, 1, _LONGEST)
        self._each_once = weights is None and length is None
        self._schedule = by_size(self._sizes) if weights is None else schedule_of(weights, self._names)
        self._needs_sampler = not self._each_once or any(one.needs_sampler for one in checked.values())

        self._common, self._padded = common_attributes(checked, bool(pad))
        self._classes, self._parts = Classes(), list(checked.values())
        if join_classes is None or join_classes:
            self._classes, self._parts = joined_classes(checked, is_asked=bool(join_classes))
        self._with_source, self._row_form = bool(with_source), list[Any]()
        self.as_dict = next((one for one in self._parts if not one.changes_rows), self._parts[0]).as_dict
        self.seed_transforms = any(one.seed_transforms for one in self._parts)
        self.use_parts(self._parts, self._common)
        if len(set(self.column_names)) < len(self.column_names):
            taken = next(name for name in self.column_names if self.column_names.count(name) > 1)
            option = "with_source" if taken == SOURCE_NAME else "pad"
            raise ConfigError(
                f"{option}=True adds {taken!r}, and the sources have an attribute of that name."
            )

    def __len__(self) -> int:
        return self._length

    @property
    def classes(self) -> list[str]:
        """The name of each label, over all sources. Empty if they have none."""
        return label_of(self._classes, self.column_names)

    def passes(self, items: int | None = None) -> dict[str, float]:
        """The number of passes over each source, computed without reading anything.

        Args:
            items: how many are drawn, over all ranks and epochs. By default one epoch's.

        Example:
            >>> mix.passes(steps * batch_size * world_size)
            {'web': 0.35, 'code': 2.1}
        """
        counts = Blend(self._schedule).counts(
            len(self) if items is None else whole_number("items", items, 0, 2**61)
        )
        return {
            name: count / size for name, count, size in zip(self._names, counts, self._sizes, strict=True)
        }

    def locate(self, indices: Any) -> list[tuple[str, int]]:
        """For each index of the mix, the name of its source and its index there.

        Args:
            indices: as a sampler or `loader.indices_at` gives them.

        Example:
            >>> for name, index in mix.locate(loader.indices_at(4711)):
            ...     print(mix.sources[name][index])
        """
        items = as_indices(indices, self.item_count)
        numbers = self._numbers_of(items)
        places = zip(numbers.tolist(), (items - self._firsts[numbers]).tolist(), strict=True)
        return [(self._names[number], index) for number, index in places]

    def __iter__(self) -> Iterator[Any]:
        """The items of the first epoch, unshuffled."""
        if not self._needs_sampler:
            return super().__iter__()
        batcher = Batcher(batch_size=1, tail="short")
        cursor = batcher.cursor(self.make_sampler(batcher))
        blocks = cursor.blocks(cursor.sampler.first_state("none", Wishes(0)))
        return (self[one] for block in blocks for one in KeyedIndices.of(block.items, Context(block.keys)))

    def __repr__(self) -> str:
        return f"<Mix of {len(self):,} items from {len(self._names):,} sources: {self._names!r:.200}>"

    def use_parts(self, parts: list[Source], common: list[DataAttribute]) -> None:
        """Set the sources, and derive the mix's columns and sizes from them."""
        self._parts, self._common = parts, common
        self._padded = [one.name for one in common if one.name in self._padded]
        masks = [
            DataAttribute(mask_name(one.name), "bool", one.shape)
            for one in common
            if one.name in self._padded
        ]
        self.set_outputs([*common, *masks, *[DataAttribute(SOURCE_NAME, "int64")] * self._with_source])
        self._are_alike = [not masks and one.output_attributes == common for one in parts]
        self._some_need_keys = any(one.needs_keys for one in parts)
        self.is_compact = any(one.is_compact for one in parts)
        self.decodes, self.has_decoders = (
            any(one.decodes for one in parts),
            any(one.has_decoders for one in parts),
        )

    @property
    def item_count(self) -> int:
        return int(self._firsts[-1])

    @property
    def reads(self) -> list[Read]:
        return [read for part in self._parts for read in part.reads]

    @property
    def classes_by_column(self) -> Classes:
        return self._classes

    @property
    def needs_keys(self) -> bool:
        return self._some_need_keys or self._transform_draws

    @property
    def needs_sampler(self) -> bool:
        return self._needs_sampler

    @property
    def is_columnar(self) -> bool:
        return super().is_columnar and not any(one.changes_rows for one in self._parts)

    def make_sampler(self, batcher: Batcher) -> Sampler:
        bounds = zip(self._firsts[:-1].tolist(), self._firsts[1:].tolist(), strict=True)
        samplers = {
            name: part.make_sampler(batcher.part(start, stop, self.item_count))
            for name, part, (start, stop) in zip(self._names, self._parts, bounds, strict=True)
        }
        return BlendSampler(samplers, self._firsts, None if self._each_once else self._schedule, self._length)

    def narrowed_to(self, names: Sequence[str]) -> Self:
        other = super().narrowed_to(names)
        common = [
            one for one in self._common if one.name in names or mask_name(one.name) in names
        ] or self._common
        wanted = [*(one.name for one in common), *map(mask_name, self._padded)]
        parts = [
            part.narrowed_to([one for one in wanted if one in part.column_names]) for part in self._parts
        ]
        other.use_parts(parts, common)
        return other

    def with_class_numbers(self, numbers: Mapping[str, np.ndarray]) -> Self:
        other = copy.copy(self)
        other.use_parts([part.with_class_numbers(numbers) for part in self._parts], self._common)
        return other

    def items_at(self, key: Any) -> tuple[np.ndarray, Context]:
        if self._needs_sampler and type(key) not in CARRIERS:
            raise ConfigError(
                "This mix has weights or a length, which indices from another sampler would not follow. Read it with "
                "objds.torch.DataLoader, batch_sampler=objds.torch.BatchSampler(...), or batches(). To look at an "
                "item, use next(iter(mix)), or mix.locate(indices) and mix.sources."
            )
        return super().items_at(key)

    def gather(self, items: np.ndarray, context: Context) -> tuple[np.ndarray, list[_Part]]:
        numbers, parts = self._numbers_of(items), []
        for number, places, own in self._split(items, numbers):
            its = context if len(places) == len(items) else context[places]
            parts.append((number, places, self._parts[number].gather(own, its), its))
        return numbers, parts

    def assemble(self, gathered: tuple[np.ndarray, list[_Part]], context: Context) -> list[Any]:
        numbers, parts = gathered
        columns = merged([(places, self._columns_of(number, *rest)) for number, places, *rest in parts])
        return [*columns, numbers] if self._with_source else columns

    def items_as_given(self, items: np.ndarray, context: Context) -> Any:
        if any(one.changes_rows for one in self._parts):
            return self.read_rows(items, context)
        return super().items_as_given(items, context)

    def read_rows(self, items: np.ndarray, context: Context) -> Sequence[Any]:
        parts = self._split(items, self._numbers_of(items))
        if not any(self._parts[number].changes_rows for number, _, _ in parts) and not self._row_form:
            return super().read_rows(items, context)
        pieces = []
        for number, places, own in parts:
            if (part := self._parts[number]).changes_rows:
                indices = own.tolist() if context.keys is None else KeyedIndices.of(own, context[places])
                rows: Sequence[Any] = [self._completed(row, number) for row in part.__getitems__(indices)]
            else:
                rows = super().read_rows(items[places], context[places])
            self._require_one_form(rows, number)
            pieces.append((places, rows))
        return scattered(pieces)

    def _checked(self, name: str, source: Any) -> Source:
        if not isinstance(source, Source) or source.framework != self.framework:
            other = f" For those, use {source.framework}.Mix." if isinstance(source, Source) else ""
            raise ConfigError(
                f"{self.framework}.Mix takes the datasets, views, windows, packs and mixes of {self.framework}, and "
                f"{name!r} is a {type(source).__module__}.{type(source).__name__}."
                + (other or " For a subset use dataset.select(indices).")
            )
        if not len(source):
            raise ConfigError(f"The source {name!r} is empty. Leave it out.")
        return source

    def _numbers_of(self, items: np.ndarray) -> np.ndarray:
        numbers: np.ndarray = self._firsts.searchsorted(items, "right") - 1
        return numbers

    def _split(self, items: np.ndarray, numbers: np.ndarray) -> list[tuple[int, np.ndarray, np.ndarray]]:
        """Each source among these items, their places in the batch, and their indices in the source."""
        found = by_value(numbers) if len(items) else [(0, items)]
        return [(number, places, items.take(places) - self._firsts[number]) for number, places in found]

    def _columns_of(self, number: int, gathered: Any, context: Context) -> list[Any]:
        """A source's columns, in the mix's order and sizes."""
        part = self._parts[number]
        columns = part.compact_columns(gathered, context)
        if self._are_alike[number]:
            return columns
        named, masks = dict(zip(part.column_names, columns, strict=True)), []
        for one in self._common:
            if one.name in self._padded:
                shape = len(named[one.name]), *filter(None, one.shape)
                named[one.name], mask = padded_to(named[one.name], shape, named.get(mask_name(one.name)))
                masks.append(mask)
        return [*(named[one.name] for one in self._common), *masks]

    def _completed(self, row: Any, number: int) -> Any:
        """A source's transformed row, with the mix's padding and `mix_source` added."""
        if not (self._padded or self._with_source):
            return row
        if not isinstance(row, MutableMapping | list):
            return tuple(self._completed(list(row) if isinstance(row, tuple) else [row], number))
        added, is_dict = {}, isinstance(row, MutableMapping)
        for place, one in enumerate(self._common):
            if one.name in self._padded:
                key: Any = one.name if is_dict else place
                shape = tuple(filter(None, one.shape))
                values = self.to_numpy(row[key] if (key in row if is_dict else place < len(row)) else ())
                if values.ndim != len(shape) or not values.size or any(map(operator.gt, values.shape, shape)):
                    raise SchemaError(
                        f"pad=True pads {one.name!r} to {shape}, and the transform of the source "
                        f"{self._names[number]!r} gave it the shape {values.shape}. Pad it in the transforms instead."
                    )
                own_mask = row.pop(mask_name(key), None) if isinstance(row, MutableMapping) else None
                padded = padded_to(values, shape, None if own_mask is None else self.to_numpy(own_mask))
                row[key], added[mask_name(one.name)] = map(self.from_numpy, padded)
        if self._with_source:
            added[SOURCE_NAME] = self.from_numpy(np.array(number))
        row.update(added) if isinstance(row, MutableMapping) else row.extend(added.values())
        return row

    def _require_one_form(self, rows: Sequence[Any], number: int) -> None:
        """Raise if the sources' rows differ in type.

        Collating would cast silently, and sources may never share a batch.
        """
        if not len(rows):
            return
        row = rows[0]
        values = (
            row.items()
            if isinstance(row, Mapping)
            else enumerate(row if isinstance(row, list | tuple) else [row])
        )
        form = {key: str(value.dtype) if getattr(value, "ndim", 0) else "" for key, value in values}
        if not self._row_form:
            self._row_form[:] = number, form
        if form != self._row_form[1] and number != self._row_form[0]:
            raise SchemaError(
                f"After their transforms, the sources {self._names[self._row_form[0]]!r} and {self._names[number]!r} "
                f"give different rows: {self._row_form[1]!r:.300} and {form!r:.300}. Make them agree."
            )
