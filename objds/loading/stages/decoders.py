"""The Decoder protocol, and the decoders that any blob can have."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from objds.datatypes.sparse import Sparse
from objds.errors import ConfigError
from objds.loading.stages.context import Context, Use
from objds.loading.stages.decode import each_value, ragged_values
from objds.loading.stages.functions import Stage
from objds.schema import DataAttribute


class StoredColumn(NamedTuple):
    """One attribute's values in a batch, as they were gathered."""

    column: Any
    rows: np.ndarray
    """The global row of each value."""
    context: Context
    """The batch's context, with a key for each row."""
    shared: dict[str, Any]
    """By attribute, what its decoder leaves for those that follow it in this batch."""
    offsets: Sequence[int] = (0,)
    """The offsets of each item's rows in their window."""

    def slot(self, place: int) -> tuple[int, int]:
        """A row's item and offset, which it has in common with the other attributes' values."""
        item, step = divmod(place, len(self.offsets))
        return item, self.offsets[step]


@dataclass
class ColumnDecoder:
    """Decodes one attribute. This one does so as its data type says."""

    attribute: DataAttribute
    follows: str | None = None
    """An attribute that must be decoded first, if it is read."""

    def require_among(self, names: Collection[str]) -> None:
        """Raise `ConfigError` if the decoder needs an attribute that is not among `names`."""

    @property
    def output(self) -> DataAttribute:
        """The attribute as its values come out. It has a fixed shape where a batch of them is one array."""
        return self.attribute

    @property
    def varying_axes(self) -> tuple[int, ...] | None:
        """The axes in which its values may differ, if they are arrays. None if they never are."""
        return self.attribute.datatype.varying_axes

    @property
    def is_heavy(self) -> bool:
        """Whether it takes work that threads would share."""
        return self.attribute.datatype.is_media

    @property
    def is_random(self) -> bool:
        """Whether it needs its rows' keys."""
        return False

    def decode(self, stored: StoredColumn) -> Any:
        """An array, or a list with a value for each row. Numbers and sparse rows stay as they are.

        Raises `DecodeError`.
        """
        if not self.attribute.datatype.is_blob or self.attribute.datatype.is_sparse:
            return stored.column
        return ragged_values(stored.column, self.attribute, stored.rows)


@runtime_checkable
class Decoder(Protocol):
    """What users give for an attribute in `decode=`, other than a function."""

    def column_decoders(
        self, attribute: DataAttribute, schema: Mapping[str, DataAttribute], decode: Mapping[str, Any]
    ) -> list[ColumnDecoder]:
        """The decoders for an attribute, and for any other that it changes. Raises `ConfigError` for a wrong type."""


class Undecoded(ColumnDecoder):
    varying_axes, is_heavy = None, False

    def decode(self, stored: StoredColumn) -> Any:
        if self.attribute.datatype.needs_earlier_rows:
            return stored.column
        return each_value(lambda data, _: bytes(data), stored.column, self.attribute, stored.rows)


class DenseDecoder(ColumnDecoder):
    """Gives sparse rows as one array, with their zeros."""

    is_heavy = True

    def __init__(self, attribute: DataAttribute) -> None:
        if not isinstance(sparse := attribute.datatype, Sparse):
            raise ConfigError(
                f'"dense" decodes sparse attributes, and {attribute.name!r} is {attribute.type}.'
            )
        super().__init__(attribute)
        self._sparse = sparse

    @property
    def output(self) -> DataAttribute:
        return DataAttribute(self.attribute.name, self._sparse.value_type, self.attribute.shape)

    def decode(self, stored: StoredColumn) -> Any:
        return self._sparse.batch(*stored.column[:3]).toarray()


class FunctionDecoder(ColumnDecoder):
    varying_axes, is_heavy = (0,), True

    def __init__(self, attribute: DataAttribute, function: Callable[..., Any]) -> None:
        if attribute.datatype.needs_earlier_rows:
            raise ConfigError(
                f"A frame of {attribute.name!r} has no bytes of its own for a function to decode. Use a plain "
                "ImageDecoder, and a transform for the rest."
            )
        super().__init__(attribute)
        self._stage = Stage(function, "The decoder", Use.DECODE)

    @property
    def is_random(self) -> bool:
        return self._stage.takes_rng

    def decode(self, stored: StoredColumn) -> Any:
        column, rows, context, *_ = stored
        keys = context.keys_for(Use.DECODE).tolist() if self.is_random else [0] * len(rows)
        return each_value(
            lambda data, at: self._stage.call(bytes(data), keys[at]), column, self.attribute, rows
        )


def require_type(attribute: DataAttribute, types: tuple[str, ...]) -> None:
    if attribute.type not in types:
        raise ConfigError(
            f"That decoder is for attributes of the types {types}, and {attribute.name!r} is {attribute.type}. "
            "Use a transform or a batch_transform."
        )
