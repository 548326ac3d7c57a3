"""The columns of AnnData's data frames: plain ones, categories that are stored as codes, and nullable ones."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from objds.importers.surveying.batches import RawBatch, even_reads
from objds.importers.surveying.fields import field_for
from objds.importers.surveying.nulls import MASK_ENDING, nulls_refused
from objds.importers.surveying.survey import Array, PartBuilder, Unreadable, row_bytes
from objds.importers.variables.base import Group, Node, ReadBox, Variable, all_values
from objds.schema import DataAttribute

_OLD_CATEGORIES = "__categories"
"""Up to AnnData 0.7, a group beside the codes."""
_TEXT_BYTES = 100


def encoding_of(node: Node) -> str | None:
    return node.text("encoding-type")


def variable_in(group: Group, key: str, dimensions: int = 1) -> Variable:
    if not isinstance(found := group.child(key), Variable) or len(found.shape) != dimensions:
        raise Unreadable(f"has a {key!r} that is no list")
    found.require_readable()
    return found


def index_key(frame: Group) -> str:
    return frame.text("_index") or "_index"


def column_keys(frame: Group) -> list[str]:
    """The keys of a data frame's index, and then of its columns."""
    order = frame.attribute("column-order")
    listed = [
        one.decode() if isinstance(one, bytes) else str(one) for one in ([] if order is None else order)
    ]
    return list(dict.fromkeys([index_key(frame), *listed]))


@dataclass(frozen=True)
class FrameColumn:
    dtype: np.dtype[Any]
    rows: int
    values: Callable[[], ReadBox]
    categories: np.ndarray | None = None
    """What its values are the codes of. -1 is a missing one."""
    mask: Callable[[], ReadBox] | None = None

    @classmethod
    def of(cls, frame: Group, key: str) -> "FrameColumn":
        node = frame.child(key)
        if isinstance(node, Variable):
            values = variable_in(frame, key)
            old = frame.child(_OLD_CATEGORIES) if node.attribute("categories") is not None else None
            categories = variable_in(old, key).values() if isinstance(old, Group) else None
            return cls(values.dtype, values.size, values.opener, categories)
        if encoding_of(node) == "categorical":
            codes = variable_in(node, "codes")
            return cls(codes.dtype, codes.size, codes.opener, cls.of(node, "categories").all_values())
        if not (encoding_of(node) or "").startswith("nullable"):
            raise Unreadable(f"is AnnData's {encoding_of(node)!r:.40}, which objds can't store")
        values = variable_in(node, "values")
        return cls(values.dtype, values.size, values.opener, mask=variable_in(node, "mask").opener)

    @property
    def is_text(self) -> bool:
        return self.dtype.kind in "OU" or (self.categories is not None and self.categories.dtype.kind == "U")

    def all_values(self) -> np.ndarray:
        """Raises `Unreadable` if any is missing."""
        values = all_values(self.values)
        if (self.mask and self.mask()(()).any()) or (self.categories is not None and (values < 0).any()):
            raise Unreadable("has missing values")
        return values if self.categories is None else self.categories[values]

    def as_categories(self) -> "FrameColumn":
        """AnnData leaves text as it is in a file where no value repeats."""
        if self.categories is not None:
            return self
        values = all_values(self.values)
        is_present = ~self.mask()(()) if self.mask else np.ones(self.rows, bool)
        codes = np.full(self.rows, -1, np.int32)
        categories, codes[is_present] = np.unique(values[is_present], return_inverse=True)
        return FrameColumn(codes.dtype, self.rows, lambda: codes.__getitem__, categories)

    def codes_array(self, name: str) -> Array:
        return self._array((DataAttribute(name, "int32"),), lambda codes, *_: {name: codes})

    def values_array(self, name: str, table: PartBuilder) -> Array:
        known = self.categories
        if known is not None:  # The code -1 finds the entry that is added at the end.
            known = np.append(known, np.zeros(1, known.dtype))
        field = field_for(name, self.dtype if known is None else known.dtype, ())
        is_masked = (self.mask is not None or known is not None or table.options.mask.matches(name)) and (
            name in table.options.mask
        )

        def batch(values: np.ndarray, missing: np.ndarray, start: int) -> RawBatch:
            if missing.any() and not is_masked:
                raise nulls_refused(table.origin, [name], f", first at row {start + missing.argmax():,}")
            values = (
                np.where(missing, "" if values.dtype.kind in "OU" else values.dtype.type(), values)
                if known is None
                else known[values]
            )
            return {name: field.convert(values), **({name + MASK_ENDING: ~missing} if is_masked else {})}

        return self._array((field.attribute, *[DataAttribute(name + MASK_ENDING, "bool")] * is_masked), batch)

    def _array(self, schema: tuple[DataAttribute, ...], make: Callable[..., RawBatch]) -> Array:
        name, size = schema[0].name, row_bytes(schema)
        array = Array(name, schema, self.rows, size and size * self.rows, partial(self._read, name, make))
        return replace(array, addresses={one.name: "a column of cells" for one in schema})

    def _read(self, name: str, make: Callable[..., RawBatch], share: float) -> Iterator[RawBatch]:
        read, read_mask = self.values(), self.mask and self.mask()

        def batch(start: int, stop: int) -> RawBatch:
            values = read(box := (slice(start, stop),))
            missing = read_mask(box).astype(bool) if read_mask else np.zeros(len(values), bool)
            if self.categories is not None:
                if values.min() < -1 or values.max() >= len(self.categories):
                    raise ValueError(f"{name!r} has codes that stand for none of its categories")
                missing = values < 0
            return make(values, missing, start)

        return even_reads(batch, self.rows, _TEXT_BYTES, share)
