"""Packed: documents packed into sequences of one length."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from objds.checks import whole_number
from objds.errors import ConfigError, DataError, UnknownNameError
from objds.fetching.slices import SlicePlan
from objds.labels import IGNORED, LABEL_MASKS, LABELS, MASK, POSITIONS, TOKENS
from objds.loading.columns import merged
from objds.loading.stages.context import Context
from objds.process import PerProcess
from objds.sampling.units import Former
from objds.schema import NUMBER_TYPES, DataAttribute
from objds.sources.base import DatasetSource
from objds.sources.packs.best_fit import BestFit, Overflow
from objds.sources.packs.concat import Concat
from objds.sources.packs.fragments import Fragments, Packs, read_fragments
from objds.sources.packs.layout import PackLayout, layout_of
from objds.sources.rows import INDEX_NAME, Rows, require_stored_rows
from objds.views.documents import Documents
from objds.views.survivors import earlier_items
from objds.views.takedown import Takedown

_LONGEST = 2**24
_MARKING_ANSWERS = {LABELS, *LABEL_MASKS} - {MASK}

_Gathered: TypeAlias = tuple[np.ndarray, Fragments, list[Any], Takedown | None]
"""Some packs' places in the batch, their fragments and values, and the takedown that they came before, if any."""


class Packed(DatasetSource):
    """Sequences of one length, made of a dataset's documents. Each has `input_ids`, `labels` and `position_ids`.

    Positions restart in each document, and its first label is -100. The dataset's other sequences of numbers,
    such as `labels` or a loss mask, are packed alongside, and labels honour the masks.

    Args:
        dataset: a dataset or a view of one. Its rows are taken in stored order.
        attribute: the name of the token ids, which are integers of the shape `(None,)`.
        length: the number of tokens in every sequence.
        method: "concat" joins the documents and cuts them anywhere. "best_fit" keeps them whole, and pads a little.
            The default is "concat" where documents may be split, and else "best_fit".
        eos: a token to put after each document. It pads too; without it, 0 does.
        overflow: what becomes of a document that doesn't fit: "split", "truncate" or "drop". The default is "split",
            but rows that have labels or a loss mask are refused rather than cut.
        shift: give each position the label of the next one, for models that don't shift labels themselves.

    Example:
        >>> packed = Packed(Reader(config), "input_ids", 2048, eos=0)
        >>> batch, mask = next(packed.batches(8))
    """

    view: Packs
    is_compact = True

    def __init__(
        self,
        dataset: Rows,
        attribute: str,
        length: int,
        method: Literal["concat", "best_fit"] | None = None,
        eos: int | None = None,
        *,
        overflow: Overflow | None = None,
        shift: bool = False,
    ) -> None:
        require_stored_rows(dataset, "Packs are made", "give the loader a batch_transform")
        self.dataset, self.length, self.shift = (
            dataset,
            whole_number("length", length, 1, _LONGEST),
            bool(shift),
        )
        self.eos = None if eos is None else whole_number("eos", eos, 0)
        tokens, *alongside = attributes = _attributes(dataset, attribute)
        self.method, overflow = _method_and_overflow(method, overflow, [one.name for one in alongside])
        self._plan, documents = (
            SlicePlan(dataset.view.storage.shards, attributes),
            Documents(dataset.view, tokens),
        )
        self._earlier: PerProcess[dict[Former, tuple[Takedown, Packs, SlicePlan]]] = PerProcess()
        if self.method == "concat":
            self.view = Concat(documents, tokens, self.length, eos is not None)
        else:
            self.view = BestFit(documents, tokens, self.length, eos is not None, overflow)
        if not len(self.view):
            fitting = f" that fit {self.length:,}" * (overflow == "drop")
            raise ConfigError(f"{dataset!r} has no tokens of {attribute!r} to pack{fitting}.")
        labels = next((one for one in alongside if one.name == LABELS), tokens)
        self._token_type = _type_holding(tokens.dtype, self.eos or 0)
        self._label_type = _type_holding(labels.dtype, self.eos or 0, IGNORED)
        # With an attention mask, Transformers would let the documents of a pack attend to each other.
        types = dict.fromkeys((TOKENS, LABELS, POSITIONS), "int64")
        types |= {one.name: one.type for one in alongside if one.name not in (LABELS, MASK)}
        types |= {INDEX_NAME: "int64"} if dataset.with_index else {}
        self.set_outputs([DataAttribute(name, kind, (self.length,)) for name, kind in types.items()])

    @property
    def padding(self) -> float:
        """The fraction of all packs' positions that is padding."""
        return 1 - self.view.tokens / (len(self) * self.length)

    def rows(self, key: Any) -> np.ndarray:
        """The global row of each document in a pack, or in several, in their order there.

        Args:
            key: one pack's index, or a slice, a list or a mask of them.

        Example:
            >>> documents = Reader(config)[packed.rows(4711)]
        """
        packs = self.view.global_rows(key)
        return self.view.fragments(packs, True).rows if len(packs) else packs

    def __repr__(self) -> str:
        name = self._plan.attributes[0].name
        return f"<{len(self):,} packs of {self.length:,} {name!r} ({self.method}) from {self.dataset!r}>"

    def gather(self, items: np.ndarray, context: Context) -> list[_Gathered]:
        if context.formers is None:
            return [self._gathered(np.arange(len(items)), items, None, context)] if len(items) else []
        wanted: dict[Former | None, list[tuple[int, int]]] = {}
        for place, (item, meant) in enumerate(zip(items.tolist(), context.formers, strict=True)):
            former, index = meant or (None, item)
            wanted.setdefault(former, []).append((place, index))
        columns = {former: np.array(pairs).T for former, pairs in wanted.items()}
        return [
            self._gathered(places, indices, former, context) for former, (places, indices) in columns.items()
        ]

    def assemble(self, gathered: list[_Gathered], context: Context) -> list[Any]:
        if not gathered:
            return [np.empty((0, self.length), one.dtype) for one in self.output_attributes]
        return merged([(one[0], self._columns(*one[1:])) for one in gathered])

    def _gathered(
        self, places: np.ndarray, items: np.ndarray, former: Former | None, context: Context
    ) -> _Gathered:
        takedown, packs, plan = (
            (None, self.view, self._plan) if former is None else self._before_takedown(former)
        )
        fragments = packs.fragments(items, context.planned)
        plan = plan.cut(fragments.skips, fragments.skips + fragments.stored)
        return (
            places,
            fragments,
            read_fragments(packs.storage, plan, fragments.rows, context.planned),
            takedown,
        )

    def _before_takedown(self, former: Former) -> tuple[Takedown, Packs, SlicePlan]:
        known = self._earlier.get(dict)
        if former not in known:
            found = earlier_items(self.view, former, lambda packs: packs)
            if found is None or not isinstance(packs := found[1], Packs):
                raise ConfigError(
                    f"The packs of version {former.version}, with which this epoch began, can no longer be found. "
                    "Begin another epoch with set_epoch()."
                )
            known[former] = found[0], packs, SlicePlan(packs.storage.shards, self._plan.attributes)
        return known[former]

    def _columns(self, fragments: Fragments, stored: list[Any], takedown: Takedown | None) -> list[Any]:
        attributes = self._plan.attributes
        self._require_parallel(fragments, stored)
        layout = layout_of(fragments, self.length)
        values = {
            one.name: column.data.view(one.dtype) for one, column in zip(attributes, stored, strict=True)
        }
        tokens = layout.spread(values.pop(attributes[0].name), self._token_type, self.eos or 0)
        labels = self._labels(layout, tokens, values.pop(LABELS, None))
        columns = {name: layout.alongside(one) for name, one in values.items()}
        if self.dataset.with_index:
            columns[INDEX_NAME] = layout.row_of_each()
        if takedown is not None:
            rows = layout.row_of_each()
            is_gone = takedown.is_gone(rows)
            tokens[is_gone], labels[is_gone] = self.eos or 0, IGNORED
            for column in columns.values():
                column[is_gone] = 0
            if self.dataset.with_index:
                columns[INDEX_NAME] = np.where(is_gone | (rows < 0), -1, takedown.rows_before(rows))
        for name in columns.keys() & LABEL_MASKS:
            labels[columns[name] == 0] = IGNORED
        if (
            MASK in columns and not values[MASK].all()
        ):  # Stored padding is a document of its own, unseen by the rest.
            borders = np.flatnonzero(np.diff(columns[MASK] != 0)) + 1
            layout, labels[borders] = layout.restarting_at(borders), IGNORED
        columns |= {TOKENS: tokens, LABELS: labels, POSITIONS: layout.positions(self.length)}
        if self.shift:
            for name in columns.keys() & _MARKING_ANSWERS:
                columns[name] = _shifted(columns[name], layout, IGNORED if name == LABELS else 0)
        return [columns[name].reshape(-1, self.length) for name in self.column_names]

    def _stored_attributes(self) -> Sequence[DataAttribute]:
        return self._plan.attributes

    def _labels(self, layout: PackLayout, tokens: np.ndarray, stored: np.ndarray | None) -> np.ndarray:
        if stored is None:
            labels = tokens.astype(self._label_type)
        else:
            labels = layout.spread(stored, self._label_type, self.eos or 0)
            labels[layout.eos[labels[layout.eos - 1] == IGNORED]] = IGNORED
        labels[layout.places] = labels[layout.padding] = IGNORED
        return labels

    def _require_parallel(self, fragments: Fragments, stored: list[Any]) -> None:
        tokens, *others = self._plan.attributes
        for one, column in zip(others, stored[1:], strict=True):
            if np.count_nonzero(differs := column.shapes[:, 0] != fragments.lengths):
                bad = int(differs.argmax())
                raise DataError(
                    f"Row {fragments.rows[bad]} has {fragments.lengths[bad]:,} of {tokens.name!r} and "
                    f"{column.shapes[bad, 0]:,} of {one.name!r}, so they can't be packed side by side. Leave one "
                    "out, with columns=."
                )


def _type_holding(stored: np.dtype[Any], *values: int) -> np.dtype[Any]:
    """The narrowest integer type, up to int64, that holds the stored type and `values`."""
    dtype = np.result_type(stored, *map(np.min_scalar_type, values))
    return dtype if dtype.itemsize < 8 else np.dtype(np.int64)


def _shifted(values: np.ndarray, layout: PackLayout, filler: int) -> np.ndarray:
    """The values shifted left by one within each document, whose last position gets `filler`."""
    shifted = np.roll(values, -1)
    shifted[layout.starts - 1] = filler
    return shifted


def _method_and_overflow(method: Any, overflow: Any, alongside: list[str]) -> tuple[str, Overflow | None]:
    if method is not None and (not isinstance(method, str) or method not in ("concat", "best_fit")):
        raise ConfigError(f'method is "concat" or "best_fit", not {method!r:.80}.')
    if overflow is not None and (not isinstance(overflow, str) or overflow not in get_args(Overflow)):
        raise ConfigError(f'overflow is "split", "truncate" or "drop", not {overflow!r:.80}.')
    marks = [name for name in alongside if name in _MARKING_ANSWERS]
    overflow = overflow or (None if marks else "split")
    if method == "concat" and overflow != "split":
        reason = f"overflow={overflow!r} keeps the others whole" if overflow else f"these have {marks[0]!r}"
        raise ConfigError(
            f'method="concat" cuts documents wherever a pack ends, and {reason}. Use method="best_fit", or pass '
            'overflow="split" to cut them all the same.'
        )
    return method or ("concat" if overflow == "split" else "best_fit"), overflow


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
    if unusable := [
        one for one in held.values() if one.name in (LABELS, *LABEL_MASKS) and one.shape and one not in others
    ]:
        raise ConfigError(
            f"{unusable[0]!r} says which tokens are trained on, and packs take it only with the shape (None,). "
            "Store it that way, or leave it out with columns=."
        )
    return [tokens, *others]
