"""What the two kinds of Packed have in common: everything but the type of an array."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, Literal

import numpy as np

from objds.checks import whole_number
from objds.errors import ConfigError, DataError, UnknownNameError
from objds.format.arrays import Column
from objds.read.items.best_fit import BestFit
from objds.read.items.concat import Concat
from objds.read.items.documents import Documents
from objds.read.items.intervals import numbers_in
from objds.read.items.packs import Packs, Pieces, read_pieces
from objds.read.rows import INDEX_NAME, Rows
from objds.read.slices import SlicePlan
from objds.read.stages.functions import Transforming
from objds.schema import NUMBER_TYPES, DataAttribute

TOKENS, LABELS, POSITIONS, MASK = "input_ids", "labels", "position_ids", "attention_mask"
IGNORED = -100
"""The label that losses skip."""
_METHODS: dict[str, Callable[..., Packs]] = {"concat": Concat, "best_fit": BestFit}
_LONGEST = 2**24


class Packing(Transforming):
    transform, _as_dict = None, True
    view: Packs

    def __init__(
        self,
        dataset: Rows,
        attribute: str,
        length: int,
        method: Literal["concat", "best_fit"] = "concat",
        eos: int | None = None,
    ) -> None:
        _require_plain(dataset)
        if not isinstance(method, str) or method not in _METHODS:
            raise ConfigError(f'method is "concat" or "best_fit", not {method!r:.80}.')
        self.dataset, self.method, self.length = dataset, method, whole_number("length", length, 1, _LONGEST)
        self.eos = None if eos is None else whole_number("eos", eos, 0)
        tokens, *alongside = attributes = _attributes(dataset, attribute)
        self._plan = SlicePlan(dataset.view.source.shards, attributes)
        self.view = _METHODS[method](Documents(dataset.view, tokens), tokens, self.length, eos is not None)
        if not len(self.view):
            raise ConfigError(f"{dataset!r} has no tokens of {attribute!r} to pack.")
        self._outputs = [DataAttribute(name, "int64", (self.length,)) for name in (TOKENS, LABELS, POSITIONS)]
        self._outputs += [
            DataAttribute(one.name, one.type, (self.length,)) for one in alongside if one.name != LABELS
        ]
        self._outputs += [DataAttribute(INDEX_NAME, "int64", (self.length,))] * bool(dataset._with_index)
        self._names = [one.name for one in self._outputs]

    def __len__(self) -> int:
        return len(self.view)

    @property
    def padding(self) -> float:
        """The share of all places that hold no token."""
        return 1 - self.view.tokens / (len(self) * self.length)

    def rows(self, key: Any) -> np.ndarray:
        """The global row of each document in a pack, or in several, in their order there.

        Example:
            >>> documents = Reader(config)[packed.rows(4711)]
        """
        packs = self.view.global_rows(key)
        return self.view.pieces(packs).rows if len(packs) else packs

    def __repr__(self) -> str:
        name = self._plan.attributes[0].name
        return f"<{len(self):,} packs of {self.length:,} {name!r} ({self.method}) from {self.dataset!r}>"

    @property
    def _forms(self) -> dict[str, str]:
        return {one.name: repr(one) for one in self._outputs}

    def _read(self, packs: np.ndarray, /) -> list[Column]:
        if not len(packs):
            return [np.empty((0, self.length), one.dtype) for one in self._outputs]
        pieces = self.view.pieces(packs)
        stored = np.minimum(pieces.counts, pieces.lengths - pieces.skips)
        plan = self._plan.cut(pieces.skips, pieces.skips + stored)
        columns: list[Any] = read_pieces(self.view.source, plan, pieces.rows, pieces.spilled)
        for one, column in zip(plan.attributes[1:], columns[1:], strict=True):
            _require_parallel(pieces, plan.attributes[0].name, one.name, column.shapes[:, 0])
        values = {
            one.name: column.data.view(one.dtype)
            for one, column in zip(plan.attributes, columns, strict=True)
        }
        layout = _Layout(pieces, stored, self.length)

        tokens = layout.spread(values.pop(plan.attributes[0].name), np.int64, self.eos or 0)
        if LABELS in values:
            labels = layout.spread(values.pop(LABELS), np.int64, self.eos or 0)
            labels[layout.eos[labels[layout.eos - 1] == IGNORED]] = IGNORED
        else:
            labels = tokens.copy()
        labels[pieces.places] = labels[layout.padding] = IGNORED
        flat = [tokens, labels, layout.positions(), *map(layout.alongside, values.values())]
        if self.dataset._with_index:
            flat.append(layout.rows())
        return [one.reshape(len(packs), self.length) for one in flat]


class _Layout:
    """Where everything goes in packs that are laid end to end."""

    def __init__(self, pieces: Pieces, stored: np.ndarray, length: int) -> None:
        self._pieces, self._size = pieces, len(pieces.filled) * length
        self.eos = (pieces.places + stored)[stored < pieces.counts]
        self._starts, self._counts, self.padding = pieces.places, pieces.counts, self.eos[:0]
        padded = (pieces.filled < length).nonzero()[0]
        if len(padded):  # Padding counts as one more document, so that no real one attends to it.
            starts = padded * length + pieces.filled[padded]
            self.padding = numbers_in(starts, length - pieces.filled[padded])
            edges = np.concatenate([pieces.places, starts, [self._size]])
            edges.sort()
            self._starts, self._counts = edges[:-1], edges[1:] - edges[:-1]
        self._gaps, self._is_stored = np.concatenate([self.eos, self.padding]), None
        if len(self._gaps):
            self._is_stored = np.ones(self._size, bool)
            self._is_stored[self._gaps] = False

    def spread(self, values: np.ndarray, dtype: Any, filler: int) -> np.ndarray:
        """The stored values in their places."""
        if self._is_stored is None:
            return values.astype(dtype, copy=False)
        spread = np.empty(self._size, dtype)
        spread[self._is_stored], spread[self._gaps] = values, filler
        return spread

    def alongside(self, values: np.ndarray) -> np.ndarray:
        """An `eos` gets the value of the token before it, if that is its document's."""
        spread = self.spread(values, values.dtype, 0)
        following = np.setdiff1d(self.eos, self._pieces.places, assume_unique=True)
        spread[following] = spread[following - 1]
        return spread

    def positions(self) -> np.ndarray:
        positions: np.ndarray = self._starts.repeat(self._counts)
        np.subtract(_counting(self._size), positions, out=positions)
        return positions

    def rows(self) -> np.ndarray:
        rows = np.full(len(self._starts), -1)
        rows[self._starts.searchsorted(self._pieces.places)] = self._pieces.rows
        return rows.repeat(self._counts)


@lru_cache(maxsize=4)
def _counting(size: int) -> np.ndarray:
    return np.arange(size, dtype=np.int64)


def _attributes(dataset: Rows, name: str) -> list[DataAttribute]:
    """The tokens, and then the dataset's other sequences of numbers."""
    held = {one.name: one for one in dataset.attributes}
    if not isinstance(name, str) or name not in held:
        raise UnknownNameError(f"{name!r:.80} can't be packed: the dataset has only {list(held)}.")
    tokens = held.pop(name)
    others = [one for one in held.values() if one.shape == (None,) and one.type in NUMBER_TYPES]
    for one in [tokens, *(one for one in others if one.name == LABELS)]:
        if one.shape != (None,) or one.type not in NUMBER_TYPES or one.dtype.kind not in "iu":
            raise ConfigError(f"Packs are made of integers of the shape (None,), not of {one!r}.")
    if taken := [one.name for one in others if one.name in (TOKENS, POSITIONS)]:
        raise ConfigError(f"Packs have {taken[0]!r} of their own. Leave the dataset's out, with columns=.")
    # With a mask, Transformers would let the documents of a pack attend to each other.
    return [tokens, *(one for one in others if one.name != MASK)]


def _require_parallel(pieces: Pieces, tokens: str, name: str, lengths: np.ndarray) -> None:
    if np.count_nonzero(differs := lengths != pieces.lengths):
        bad = int(differs.argmax())
        raise DataError(
            f"Row {pieces.rows[bad]} has {pieces.lengths[bad]:,} of {tokens!r} and {lengths[bad]:,} of {name!r}, "
            "so they can't be packed side by side. Leave one out, with columns=."
        )


def _require_plain(dataset: Any) -> None:
    if not isinstance(dataset, Rows):
        raise ConfigError(
            f"Packs are made from a Dataset, a Reader or a view of one, not a {type(dataset).__name__}."
        )
    if dataset.transform is not None or not type(dataset).__getitem__.__module__.startswith("objds."):  # type: ignore[index]
        raise ConfigError(
            "This dataset changes each row, by a transform or its own __getitem__, and packs are made of the "
            "stored rows. Open it plainly, and give the loader a batch_transform."
        )
