"""What the two kinds of Packed have in common: everything but the type of an array."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, Literal

import numpy as np

from objds.checks import whole_number
from objds.errors import ConfigError, DataError, ObjdsError, UnknownNameError
from objds.fetching.slices import PlacesPlan, SlicePlan, StretchPlan
from objds.format.arrays import Column
from objds.loading.stages.functions import Transforming
from objds.schema import NUMBER_TYPES, DataAttribute
from objds.sources.packs.best_fit import BestFit
from objds.sources.packs.concat import Concat
from objds.sources.packs.layout import Layout, layouts_of
from objds.sources.packs.pieces import Packs, Pieces, read_pieces
from objds.sources.rows import INDEX_NAME, Rows
from objds.views.documents import Documents

TOKENS, LABELS, POSITIONS, MASK = "input_ids", "labels", "position_ids", "attention_mask"
IGNORED = -100
"""The label that losses skip."""
_METHODS: dict[str, Callable[..., Packs]] = {"concat": Concat, "best_fit": BestFit}
_LONGEST = 2**24
_TOKENS_AT_ONCE = 2**21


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
        self._plan = SlicePlan(dataset.view.storage.shards, attributes)
        documents = Documents(dataset.view, tokens)
        self._shards = documents.shards
        self.view = _METHODS[method](documents, tokens, self.length, eos is not None)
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

        Args:
            key: one pack's index, or a slice, a list or a mask of them.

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
        (layout,) = layouts_of(pieces, self.length, 1)
        plan = self._plan.cut(pieces.skips, pieces.skips + pieces.stored)
        columns: list[Any] = read_pieces(self.view.storage, plan, pieces.rows, pieces.spilled)
        self._require_parallel(pieces, [column.shapes[:, 0] for column in columns])
        return self._laid_out(columns, layout)

    def _line_reads(self, lines: np.ndarray) -> Iterator[Callable[[], list[Column]]]:
        """A `_read` for each line. Once no shard is missing, many lines share the work of finding their pieces."""
        storage, at_once = self.view.storage, max(1, _TOKENS_AT_ONCE // (lines.shape[1] * self.length))
        for some in np.split(lines, range(at_once, len(lines), at_once)):
            reads = [partial(self._read, packs) for packs in some]
            if storage.shards is storage.stored and storage.backend().holds(self._shards):
                with suppress(ObjdsError):  # It is raised again with the batch that it belongs to.
                    reads = self._located_reads(some)
            yield from reads

    def _located_reads(self, lines: np.ndarray) -> list[partial[list[Column]]]:
        storage, pieces = self.view.storage, self.view.pieces(lines.ravel())
        places = np.array(storage.read(PlacesPlan(storage.shards, self._plan.attributes), pieces.rows))
        self._require_parallel(pieces, places[:, :, 1])
        starts = places[:, :, 0] + pieces.skips
        # Where all of a batch's shards allow, each piece is read on over its gap, and so lands in its place.
        size, reaches = lines.shape[1] * self.length, np.diff(pieces.places, append=lines.size * self.length)
        line, overruns = pieces.places // size, np.zeros(len(lines), bool)
        overruns[line[(starts + reaches > places[:, :, 2]).any(axis=0)]] = True
        plan = StretchPlan.of(self._plan, starts, starts + np.where(overruns[line], pieces.stored, reaches))
        return [
            partial(self._read_located, plan, layout)
            for layout in layouts_of(pieces, self.length, len(lines))
        ]

    def _read_located(self, plan: StretchPlan, layout: Layout) -> list[Column]:
        return self._laid_out(self.view.storage.read(plan.of_rows(layout.pieces), layout.rows), layout)

    def _laid_out(self, columns: list[Any], layout: Layout) -> list[Column]:
        attributes = self._plan.attributes
        values = {
            one.name: column.data.view(one.dtype) for one, column in zip(attributes, columns, strict=True)
        }
        tokens = layout.spread(values.pop(attributes[0].name), np.int64, self.eos or 0)
        if LABELS in values:
            labels = layout.spread(values.pop(LABELS), np.int64, self.eos or 0)
            labels[layout.eos[labels[layout.eos - 1] == IGNORED]] = IGNORED
        else:
            # memcpy is ten times slower on AMD's Zen 3 between two such arrays that malloc lays side by side.
            labels = np.positive(tokens)
        labels[layout.places] = labels[layout.padding] = IGNORED
        flat = [tokens, labels, layout.positions(), *map(layout.alongside, values.values())]
        if self.dataset._with_index:
            flat.append(layout.row_of_each())
        return [one.reshape(-1, self.length) for one in flat]

    def _require_parallel(self, pieces: Pieces, lengths: Any) -> None:
        tokens, *others = self._plan.attributes
        for one, its in zip(others, lengths[1:], strict=True):
            if np.count_nonzero(differs := its != pieces.lengths):
                bad = int(differs.argmax())
                raise DataError(
                    f"Row {pieces.rows[bad]} has {pieces.lengths[bad]:,} of {tokens.name!r} and {its[bad]:,} of "
                    f"{one.name!r}, so they can't be packed side by side. Leave one out, with columns=."
                )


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
