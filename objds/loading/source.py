"""Source: numbered items, and the way from some of them to a batch. It knows no order and no framework."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from objds.errors import DataError
from objds.fetching.lookahead import Read
from objds.fetching.storage import RowStorage
from objds.format.arrays import Ragged, as_bytes
from objds.loading.batchers.batcher import Batcher
from objds.loading.columns import as_batch, listed, stacked
from objds.loading.stages.context import Context, KeyedIndices, context_of, numpy_seed, without_context
from objds.loading.stages.functions import Transforming, getitem_of
from objds.sampling.sampler import Sampler
from objds.schema import DataAttribute
from objds.views.classes import Classes
from objds.views.indices import as_indices, is_one_index


class Source(Transforming, ABC):
    """Numbered items that can be read in batches. Users subclass sources, so members here have unusual names."""

    framework = "objds"
    """The package whose sources give the same kind of arrays as this one."""
    nesting = 0
    """How many mixes deep its datasets lie."""
    as_dict = True
    decodes = False
    """Whether `assemble` does work that threads would share."""
    has_decoders = False
    """Whether some of that work is a decoder of the user's choice."""
    is_compact = False
    """Whether `assemble` may give integers in narrower types than declared, which are quicker to merge and to hold."""
    output_attributes: list[DataAttribute]
    """The columns, as they come out before any transform."""
    column_names: list[str]
    class_numbers: Mapping[str, np.ndarray] = {}

    # What each kind of source answers

    @abstractmethod
    def __len__(self) -> int:
        """The number of items in an epoch."""

    @property
    def item_count(self) -> int:
        """How many different items there are. An index is below it."""
        return len(self)

    @property
    @abstractmethod
    def reads(self) -> list[Read]:
        """The stored attributes that it gathers, for each of its datasets in turn."""

    @property
    @abstractmethod
    def classes_by_column(self) -> Classes: ...

    @abstractmethod
    def make_sampler(self, batcher: Batcher) -> Sampler: ...

    @abstractmethod
    def gather(self, items: np.ndarray, context: Context) -> Any:
        """Read the stored values of these items, for one batch or several. All I/O happens here."""

    @abstractmethod
    def assemble(self, gathered: Any, context: Context) -> list[Any]:
        """Decodes and arranges what was gathered into columns, on any thread."""

    @property
    def storages(self) -> list[RowStorage]:
        return [one.storage for one in self.reads]

    def global_rows(self, items: np.ndarray, context: Context) -> np.ndarray:
        """What `loader.indices_at` reports for these items."""
        return items

    def narrowed_to(self, names: Sequence[str]) -> Self:
        """The same items as dicts, with at least these columns. It may leave the others out."""
        other = copy.copy(self)
        other.as_dict = True
        return other

    @property
    def needs_keys(self) -> bool:
        """Whether reading an item draws random numbers from its key."""
        return self._transform_draws

    @property
    def needs_sampler(self) -> bool:
        """Whether an epoch differs from each item once, so that only objds's samplers draw it correctly."""
        return False

    @property
    def is_columnar(self) -> bool:
        """Whether its rows are made from its columns, and not by a subclass's own code or by other sources."""
        return type(self).__getitem__ is Source.__getitem__ and type(self).__getitems__ is Source.__getitems__

    @property
    def changes_rows(self) -> bool:
        return self.transform is not None or not self.is_columnar

    def set_outputs(self, attributes: list[DataAttribute]) -> None:
        self.output_attributes, self.column_names = attributes, [one.name for one in attributes]
        self._are_numbers = all(not one.varies and one.dtype.kind in "biufc" for one in attributes)
        """Whether every column is an array of one of NumPy's own number types."""

    # The one way from items to columns

    def compact_columns(self, gathered: Any, context: Context) -> list[Any]:
        columns = self.assemble(gathered, context)
        for name, numbers in self.class_numbers.items():
            if name in self.column_names:
                place = self.column_names.index(name)
                columns[place] = _renumbered(columns[place], self.output_attributes[place], numbers)
        return columns

    def widened(self, columns: Sequence[Any]) -> Sequence[Any]:
        """Compact columns in their declared types."""
        if not self.is_compact:
            return columns
        pairs = zip(columns, self.output_attributes, strict=True)
        return [column.astype(one.dtype, copy=False) for column, one in pairs]

    def columns_from(self, gathered: Any, context: Context) -> Sequence[Any]:
        return self.widened(self.compact_columns(gathered, context))

    def read_columns(self, items: np.ndarray, context: Context) -> Sequence[Any]:
        return self.columns_from(self.gather(items, context), context)

    def with_class_numbers(self, numbers: Mapping[str, np.ndarray]) -> Self:
        """The same items, in which label `i` of each of these columns reads as `numbers[name][i]`."""
        other = copy.copy(self)
        before = self.class_numbers
        after = {name: its[before[name]] if name in before else its for name, its in numbers.items()}
        other.class_numbers = {**before, **after}
        return other

    # The form of rows and batches. A framework replaces these.

    def converted(self, columns: Sequence[Any]) -> list[Any]:
        return list(map(as_batch, columns, self.output_attributes))

    def batch_from(self, columns: Sequence[Any], context: Context) -> Any:
        """The default collate's result for the items in these columns."""
        if self.transform is not None:
            return self.collate_rows(self.rows_from(columns, context))
        values = self.converted(columns)
        return dict(zip(self.column_names, values, strict=True)) if self.as_dict else values

    def rows_from(self, columns: Sequence[Any], context: Context) -> Sequence[Any]:
        values = self.converted(
            [
                listed(column, attribute) if attribute.datatype.is_sparse else column
                for column, attribute in zip(columns, self.output_attributes, strict=True)
            ]
        )
        rows: list[Any] = [
            [column[place] if type(column) is list else column[place, ...] for column in values]
            for place in range(len(values[0]))
        ]
        if self.as_dict:
            rows = [dict(zip(self.column_names, row, strict=True)) for row in rows]
        return rows if (stage := self._stage) is None else stage.each(rows, context)

    def collate_rows(self, rows: Sequence[Any]) -> Any:
        return stacked(rows)

    def from_numpy(self, array: np.ndarray) -> Any:
        return array

    def to_numpy(self, value: Any) -> np.ndarray:
        return np.asarray(value)

    def draw_seed(self) -> int:
        """A random seed, for items that come without keys."""
        return numpy_seed()

    # Indexing

    def read_rows(self, items: np.ndarray, context: Context) -> Sequence[Any]:
        return self.rows_from(self.read_columns(items, context), context)

    def items_at(self, key: Any) -> tuple[np.ndarray, Context]:
        """The items that a user's key chooses, with the context that came along or a new one."""
        items = as_indices(without_context(key), self.item_count)
        return items, context_of(
            key, len(items), self.seed_transforms, self.draw_seed if self.needs_keys else None
        )

    def items_as_given(self, items: np.ndarray, context: Context) -> Any:
        """Several items: one batch, or a list where rows may have any form."""
        if self.transform is not None:
            return self.read_rows(items, context)
        return self.batch_from(self.read_columns(items, context), context)

    def __getitem__(self, key: Any) -> Any:
        items, context = self.items_at(key)
        return self.read_rows(items, context)[0] if is_one_index(key) else self.items_as_given(items, context)

    def __getitems__(self, indices: Any) -> Sequence[Any]:
        """The rows of a batch of indices, as torch's loader asks for them."""
        if type(self).__getitem__ is Source.__getitem__:
            return self.read_rows(*self.items_at(indices))
        draw = self.draw_seed if self.seed_transforms else None
        context = context_of(indices, len(indices), self.seed_transforms, draw)
        if context.keys is not None and type(indices) is not KeyedIndices and not self.needs_sampler:
            indices = KeyedIndices.of(np.asarray(indices), context)
        return getitem_of(self).each(
            indices.tolist() if isinstance(indices, np.ndarray) else indices, context
        )


def _renumbered(column: Any, attribute: DataAttribute, numbers: np.ndarray) -> Any:
    """A column of labels, mapped through `numbers`. Negative labels mean "none", and stay."""
    if type(column) is Ragged:
        return column._replace(
            data=as_bytes(_renumbered(column.data.view(attribute.dtype), attribute, numbers))
        )
    if isinstance(column, list):
        return type(column)(None if one is None else _renumbered(one, attribute, numbers) for one in column)
    if column.max(initial=0) >= len(numbers):
        raise DataError(
            f"A source has the label {column.max()} in {attribute.name!r} and only {len(numbers)} classes, so the "
            "mix can't tell what it means. Mend that source's classes.json, or pass join_classes=False."
        )
    return np.where(column < 0, column, numbers.astype(attribute.dtype).take(column, mode="clip"))
