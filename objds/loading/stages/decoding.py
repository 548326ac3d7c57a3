"""How a view decodes its attributes, and what it does about a value that can't be decoded."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from objds.datatypes.registry import TYPES
from objds.errors import ConfigError, DataError, ObjdsWarning
from objds.fetching.stats import SUBSTITUTED
from objds.loading.stages.decode import DecodeError
from objds.loading.stages.decoders import (
    ColumnDecoder,
    Decoder,
    DenseDecoder,
    FunctionDecoder,
    Undecoded,
    require_type,
)
from objds.names import assigned
from objds.sampling.permutation import random_keys
from objds.sampling.units import Grouped
from objds.schema import DataAttribute
from objds.views.base import Items

T = TypeVar("T")
Decoders: TypeAlias = Mapping[str, Callable[..., Any] | bool | Literal["dense"]]
OnError: TypeAlias = Literal["raise", "substitute"]

_TRIES = 20
_TRIES_IN_SHARD = 4  # The row's own shard is in the cache already.

_grouped: "WeakKeyDictionary[Items, Grouped]" = WeakKeyDictionary()


class Decoding:
    def __init__(self, decode: Decoders | None, on_error: OnError, schema: Sequence[DataAttribute]) -> None:
        if on_error not in ("raise", "substitute"):
            raise ConfigError(f'on_error is "raise" or "substitute", not {on_error!r:.80}.')
        if not isinstance(decode, Mapping | None):
            raise ConfigError(f"decode is a dict such as {{'image': ImageDecoder(224)}}, not {decode!r:.80}.")
        stored = {attribute.name: attribute for attribute in schema}
        self.given, self.on_error = assigned("decode", decode or {}, stored), on_error
        self._decoders: dict[str, ColumnDecoder] = {}
        for name in self.given:
            for decoder in _column_decoders(stored[name], stored, self.given):
                if self._decoders.setdefault(changed := decoder.attribute.name, decoder) is not decoder:
                    raise ConfigError(f"Two decoders would both change {changed!r}. Name it in only one.")

    def decoder_of(self, attribute: DataAttribute) -> ColumnDecoder:
        return self._decoders.get(attribute.name) or ColumnDecoder(attribute)

    def outputs(self, attributes: Sequence[DataAttribute]) -> list[DataAttribute]:
        """These attributes as they come out when they are read together."""
        decoders, names = list(map(self.decoder_of, attributes)), {one.name for one in attributes}
        for decoder in decoders:
            decoder.require_among(names)
        return [decoder.output for decoder in decoders]

    def order_of(self, attributes: Sequence[DataAttribute]) -> list[int]:
        """The indices of the attributes that need decoding, in the order in which to decode them."""
        follows = [self.decoder_of(one).follows is not None for one in attributes]
        places = (at for at, one in enumerate(attributes) if one.varies or follows[at])
        return sorted(places, key=follows.__getitem__)

    def is_heavy(self, attributes: Sequence[DataAttribute]) -> bool:
        """Whether these attributes take work that threads would share."""
        return any(self.decoder_of(one).is_heavy for one in attributes)

    def draws(self, attributes: Sequence[DataAttribute]) -> bool:
        """Whether decoding these attributes draws random numbers from their rows' keys."""
        return bool(self._decoders) and any(self.decoder_of(one).is_random for one in attributes)

    def recovered(
        self, error: DecodeError, read: Callable[[np.ndarray], T], rows: np.ndarray, items: Items
    ) -> T:
        """The result of `read` with substitutes for the items that failed. Raises unless `on_error` is "substitute"."""
        if self.on_error == "raise":
            raise error
        chosen, tries, causes = rows.copy(), np.zeros(len(rows), int), dict[int, str]()
        while True:
            for place, cause in error.causes.items():
                causes.setdefault(place, cause)
                if tries[place] == _TRIES:
                    raise DataError(
                        f"{causes[place]}. The {_TRIES} rows that were tried in its place failed too, so the "
                        "fault may be the decoder's."
                    ) from error.__cause__
                chosen[place] = _stand_in(items, int(rows[place]), int(tries[place]))
                tries[place] += 1
            try:
                result = read(chosen)
                break
            except DecodeError as later:
                error = later
        items.storage.stats.add(SUBSTITUTED, len(causes))
        for place, cause in causes.items():
            warnings.warn(f"{cause}. Row {chosen[place]} takes its place.", ObjdsWarning, stacklevel=1)
        return result


def _stand_in(items: Items, row: int, attempt: int) -> int:
    """The substitute for a row. It depends only on the row, and is one of `items`, so no split leaks into another."""
    if items not in _grouped:
        _grouped[items] = items.grouped()
    grouped = _grouped[items]
    start, stop = 0, len(items)
    if attempt < _TRIES_IN_SHARD:
        at = int(grouped.shards.searchsorted(items.storage.shards.locate(np.array(row))))
        start, stop = int(grouped.ends[at - 1]) if at else 0, int(grouped.ends[at])
    # In even steps, so that no try is wasted on a row of a small view that failed already.
    step = max(1, (stop - start) // _TRIES)
    place = start + (int(random_keys(1, row)[0]) + attempt * step) % (stop - start)
    return int(items.global_rows(grouped.units(np.array([place])))[0])


def _column_decoders(
    attribute: DataAttribute, schema: Mapping[str, DataAttribute], decode: Decoders
) -> list[ColumnDecoder]:
    given = decode[attribute.name]
    if isinstance(given, str) and given == "dense":
        return [DenseDecoder(attribute)]
    is_decoder = isinstance(given, Decoder)
    if not (callable(given) or isinstance(given, bool)) or (is_decoder and isinstance(given, type)):
        raise ConfigError(
            f"decode[{attribute.name!r}] is an ImageDecoder(...), an AudioDecoder(...), a function of bytes, or "
            f"False for the bytes, not {given!r:.80}."
        )
    if isinstance(given, Decoder):
        return given.column_decoders(attribute, schema, decode)
    require_type(attribute, tuple(name for name, kind in TYPES.items() if kind.is_blob))
    if isinstance(given, bool):
        return [] if given else [Undecoded(attribute)]
    return [FunctionDecoder(attribute, given)]
