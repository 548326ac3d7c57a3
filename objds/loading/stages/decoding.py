"""How a view decodes its attributes, and what it does about a value that can't be decoded."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from objds.errors import ConfigError, DataError, ObjdsWarning
from objds.fetching.stats import SUBSTITUTED
from objds.format.arrays import Ragged
from objds.loading.stages.context import Context, Use, uniform
from objds.loading.stages.decode import DecodeError, each_value, ragged_values
from objds.loading.stages.functions import Stage
from objds.loading.stages.images import DRAWS, ImageDecoder
from objds.names import assigned
from objds.sampling.permutation import random_keys
from objds.sampling.units import Grouped
from objds.schema import DataAttribute
from objds.views.base import Items

T = TypeVar("T")
Decoders: TypeAlias = Mapping[str, Callable[..., Any] | bool]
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
        self._decoders: dict[str, ImageDecoder | Stage] = {}
        for name, decoder in self.given.items():
            _require_decodable(stored[name], decoder)
            if isinstance(decoder, ImageDecoder) and type(decoder).__call__ is ImageDecoder.__call__:
                self._decoders[name] = decoder
            elif decoder is not True:
                self._decoders[name] = Stage(decoder or bytes, "The decoder", Use.DECODE)

    def is_heavy(self, attributes: Sequence[DataAttribute]) -> bool:
        """Whether these attributes take work that threads would share."""
        ways = ((self.given.get(one.name, True), one.type) for one in attributes)
        return any(callable(decoder) or (decoder and kind == "image") for decoder, kind in ways)

    def draws(self, attributes: Sequence[DataAttribute]) -> bool:
        """Whether they need their rows' keys."""
        used = (self._decoders.get(one.name) for one in attributes) if self._decoders else ()
        return any(one.takes_rng if isinstance(one, Stage) else one and one._is_random for one in used)

    def decoder_of(self, attribute: DataAttribute) -> ImageDecoder | Stage | None:
        return self._decoders.get(attribute.name)

    def varying_axes(self, attribute: DataAttribute) -> tuple[int, ...] | None:
        """Those in which its decoded values may differ, if they are arrays. None if they never are."""
        if (decoder := self.decoder_of(attribute)) is None:
            return (0, 1) if attribute.type == "image" else None
        return (1, 2) if isinstance(decoder, ImageDecoder) else (0,)

    def decoded(self, attribute: DataAttribute) -> DataAttribute:
        """The attribute as its values come out, where a batch of them is one array."""
        decoder = self.decoder_of(attribute)
        shape = decoder._shape if isinstance(decoder, ImageDecoder) else None
        return attribute if shape is None else DataAttribute(attribute.name, "uint8", shape)

    def values(self, column: Ragged, attribute: DataAttribute, rows: np.ndarray, context: Context) -> Any:
        """One array from an `ImageDecoder` that has a size, else a list."""
        decoder, count = self.decoder_of(attribute), len(rows)
        if decoder is None:
            return ragged_values(column, attribute, rows)
        if isinstance(decoder, Stage):
            keys = context.keys_for(Use.DECODE).tolist() if decoder.takes_rng else [0] * count
            return each_value(lambda data, at: decoder.call(bytes(data), keys[at]), column, attribute, rows)
        draws = uniform(context.keys_for(Use.DECODE), DRAWS).tolist() if decoder._is_random else [[]] * count
        out: Any = (
            context.empty(attribute.name, (count, *decoder._shape)) if decoder._shape else [None] * count
        )
        images = each_value(
            lambda data, at: decoder._decode(data, draws[at], out[at]), column, attribute, rows
        )
        return out if decoder._shape else images

    def recovered(
        self, error: DecodeError, read: Callable[[np.ndarray], T], rows: np.ndarray, items: Items
    ) -> T:
        """What `read` gives once other items stand in for those that failed. Raises unless that was asked for."""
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
    """Always one of the same items, so that no split leaks into another. It depends on nothing but the row."""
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


def _require_decodable(attribute: DataAttribute, decoder: object) -> None:
    if not (callable(decoder) or isinstance(decoder, bool)) or decoder is ImageDecoder:
        raise ConfigError(
            f"decode[{attribute.name!r}] is an ImageDecoder(...), a function of bytes, or False for the bytes, "
            f"not {decoder!r:.80}."
        )
    kinds = ("image", "bytes") if isinstance(decoder, ImageDecoder) else ("image", "bytes", "str", "json")
    if attribute.type not in kinds:
        raise ConfigError(
            f"That decoder is for attributes of the types {kinds}, and {attribute.name!r} is {attribute.type}. "
            "Use a transform or a batch_transform."
        )
