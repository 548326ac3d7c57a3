"""Windows: runs of rows around anchors, which never leave their log."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self

import numpy as np

from objds.checks import whole_number
from objds.errors import ConfigError
from objds.loading.columns import Arrays, Clips, decoded, listed
from objds.loading.stages.context import Context, Use, uniform
from objds.loading.stages.decode import DecodeError
from objds.loading.stages.decoders import StoredColumn
from objds.loading.stages.decoding import Decoders, OnError
from objds.loading.stages.functions import checked_function
from objds.schema import DataAttribute
from objds.sources.base import DatasetSource
from objds.sources.box import CropBox
from objds.sources.rows import INDEX_NAME, UNCHANGED, Rows, require_stored_rows
from objds.sources.windows.anchors import (
    PADDED,
    Anchors,
    Reach,
    Spacing,
    every_position,
    every_row,
    listed_anchors,
    stretches_of,
)
from objds.sources.windows.gather import RowByRow, WindowReader
from objds.sources.windows.per_log import DrawnAnchors
from objds.sources.windows.spans import Span, parse_spans, reach_of
from objds.views.base import Items
from objds.views.intervals import Ranges
from objds.views.view import View

MASK_NAME = "window_mask"
_MAX_STRIDE = 2**32
_MAX_PER_LOG = 2**24

_Gathered = tuple[np.ndarray, dict[str, np.ndarray | RowByRow]]


class Windows(DatasetSource):
    """One item for each anchor: the rows of each span around it, in the order of `spans`.

    Args:
        dataset: a dataset or a view of one, without a `transform`.
        spans: for each attribute or glob: `(start, stop)` or `(start, stop, step)` about the anchor, one offset, or
            `{"offsets": [...]}`. With `"attribute"` in that dict, the key is a new name for the column.
        anchors: the name of a stored set, or global rows. By default, every row where the window fits.
        stride: take every `stride`-th anchor.
        edges: what to do about a given anchor whose window doesn't fit. "pad" fills it with zeros, and "repeat" with
            the row at the edge; both add masks to each item.
        all_rows: without `anchors`, take every row, so that windows are padded. By default only with "repeat".
        masks: "window" adds one mask over all offsets, and "each" one for each span, named `NAME_mask`.
        per_log: take this many windows of each log, drawn anew in each epoch.
        crop: a box of the dimensions after time, as the `size` of `Crops`. Its place is drawn anew in each epoch.
        valid: leave out the windows that touch a row where this attribute is false.
        cross_breaks: let windows join rows that don't follow each other, as across a gap in time or between files.
        transform: a function of one item.

    Example:
        >>> windows = Windows(Reader(config), {"obs/*": (-1, 1), "actions": (0, 16)}, edges="repeat")
    """

    view: Anchors

    def __init__(
        self,
        dataset: Rows,
        spans: Mapping[str, Any],
        anchors: Any = None,
        stride: int = 1,
        edges: Literal["error", "drop", "pad", "repeat"] = "error",
        *,
        all_rows: bool | None = None,
        masks: Literal["window", "each"] = "window",
        per_log: int | None = None,
        crop: Sequence[Any] | Mapping[str, int] | None = None,
        valid: str | None = None,
        cross_breaks: bool = False,
        transform: Callable[..., Any] | None = None,
    ) -> None:
        require_stored_rows(dataset, "Windows are cut", "pass Windows a transform= of whole windows")
        if edges not in ("error", "drop", *PADDED):
            raise ConfigError(f'edges is "error", "drop", "pad" or "repeat", not {edges!r:.80}.')
        if all_rows and (anchors is not None or edges not in PADDED):
            raise ConfigError('all_rows=True takes the place of anchors, and needs edges="pad" or "repeat".')
        if masks not in ("window", "each") or (masks == "each" and edges not in PADDED):
            raise ConfigError(
                f'masks is "window", or with edges="pad" or "repeat" "each", not {masks!r:.80}.'
            )
        stride = whole_number("stride", stride, 1, _MAX_STRIDE)
        self.transform = checked_function("transform", transform, "one window")
        self.as_dict, self.seed_transforms = dataset.as_dict, dataset.seed_transforms
        held = {one.name: one for one in dataset.attributes}
        self._spans = spans = parse_spans(spans, list(held))
        self._attributes = {name: held[span.attribute] for name, span in spans.items()}
        self._crop = None if crop is None else _box_of(crop, dataset, list(self._attributes.values()))
        self._masks: dict[str, tuple[Sequence[int], bool]] = {}
        """The offsets of each mask, and whether it is of a single one."""
        if masks == "each":
            self._masks = {f"{name}_mask": (span.offsets, span.single) for name, span in spans.items()}
        elif edges in PADDED:
            self._masks = {MASK_NAME: (range(*reach_of(spans)), False)}
        self.read_from(dataset)

        view = dataset.view
        stretches, invalid = stretches_of(view, bool(cross_breaks)), _invalid_rows(dataset, valid)
        spacing = None
        if anchors is not None:
            chosen: Items = listed_anchors(view, anchors, stretches, spans, stride, edges, invalid)
        else:
            takes_all = bool(all_rows or (all_rows is None and edges == "repeat"))
            spacing = Spacing(stretches, invalid, partial(_spaced, spans, stride, edges, takes_all))
            chosen = spacing.choose(view, stretches, invalid)
        form = repr(
            [
                *(span.form for span in spans.values()),
                *spans,
                edges in PADDED,
                *["crossing"] * bool(cross_breaks),
            ]
        )
        reach, self._is_drawn = Reach(*reach_of(spans), edges in PADDED), per_log is not None
        if per_log is None:
            self.view = Anchors(chosen, form, reach, spacing)
        else:
            self.view = DrawnAnchors(chosen, whole_number("per_log", per_log, 1, _MAX_PER_LOG), form, reach)
        self._reader = WindowReader(view.storage, self._attributes, spans, stretches, edges, self._crop)

    @property
    def anchors(self) -> np.ndarray:
        """The global row of each window's anchor. With `per_log`, the middle one of those that it draws from."""
        return self.view.global_rows(slice(None))

    def select(self, indices: Any) -> Self:
        """These windows, in this order."""
        other = copy.copy(self)
        other.view = self.view.select(indices)
        return other

    def with_options(
        self,
        *,
        transform: Callable[..., Any] | None = UNCHANGED,
        decode: Decoders | None = UNCHANGED,
        on_error: OnError = UNCHANGED,
        seed_transforms: bool = UNCHANGED,
    ) -> Self:
        """The same windows, read another way, as by the dataset's `with_options`. The spans choose their columns.

        Args:
            transform, decode, on_error, seed_transforms: each replaces their own, whole; `None` is the default.

        Example:
            >>> clips = windows.with_options(decode={"frame": ImageDecoder(112, crop="random")})
        """
        other = copy.copy(self)
        other.read_from(self.dataset.with_options(decode=decode, on_error=on_error))
        if transform is not UNCHANGED:
            other.transform = checked_function("transform", transform, "one window")
        if seed_transforms is not UNCHANGED:
            other.seed_transforms = bool(seed_transforms)
        return other

    def __repr__(self) -> str:
        spans = {name: span.as_given(name) for name, span in self._spans.items()}
        return f"<{len(self):,} Windows of {spans} over {self.dataset!r}>"

    def read_from(self, dataset: Rows) -> None:
        """Set the dataset, and derive the outputs from its decoders."""
        self.dataset, rows, outputs = dataset, {one.name: one for one in dataset.output_attributes}, []
        dataset.decoding.outputs(list(self._attributes.values()))  # Refuses boxes without their image.
        self._decoded_columns = dataset.decoding.order_of(list(self._attributes.values()))
        for name, span in self._spans.items():
            row, time = rows[span.attribute], () if span.single else (len(span.offsets),)
            if row.datatype.is_sparse:
                raise ConfigError(f"Windows of a sparse attribute need decode={{{row.name!r}: 'dense'}}.")
            shape = self._crop.shape_of(row) if self._crop and row.shape else row.shape
            is_listed = row.varies and not row.shape
            outputs.append(replace(row, name=name, shape=() if is_listed else (*time, *shape)))
        for name, (offsets, single) in self._masks.items():
            outputs.append(DataAttribute(name, "bool", () if single else (len(offsets),)))
        self.set_outputs(outputs + [DataAttribute(INDEX_NAME, "int64")] * dataset.with_index)
        if self.as_dict and (
            taken := [one for one in (*self._masks, INDEX_NAME) if self.column_names.count(one) > 1]
        ):
            raise ConfigError(f"Windows adds {taken[0]!r}, which spans names too. Use as_dict=False.")
        self.decodes = dataset.decoding.is_heavy(list(self._attributes.values()))
        self.has_decoders = dataset.has_decoders

    @property
    def needs_keys(self) -> bool:
        decoders_draw = self.dataset.decoding.draws(list(self._attributes.values()))
        return self._crop is not None or self._is_drawn or self._transform_draws or decoders_draw

    def global_rows(self, items: np.ndarray, context: Context) -> np.ndarray:
        return self.view.at(items, context)

    def gather(self, items: np.ndarray, context: Context) -> _Gathered:
        return self._around(self.view.at(items, context), context)

    def assemble(self, gathered: _Gathered, context: Context) -> list[Any]:
        try:
            return self._columns(*gathered, context)
        except DecodeError as error:

            def read(anchors: np.ndarray) -> list[Any]:
                return self._columns(*self._around(anchors, context), context)

            return self.dataset.decoding.recovered(error, read, gathered[0], self.view)

    def _stored_attributes(self) -> Sequence[DataAttribute]:
        return list(self._attributes.values())

    def _attribute_of(self, column: str) -> str:
        return self._spans[column].attribute if column in self._spans else column

    def _around(self, anchors: np.ndarray, context: Context) -> _Gathered:
        corners = None
        if crop := self._crop:
            corners = crop.corners(uniform(context.keys_for(Use.CROP), len(crop.sizes)))
        return anchors, self._reader.read(anchors, corners, context.planned)

    def _columns(self, anchors: np.ndarray, windows: Mapping[str, Any], context: Context) -> list[Any]:
        names, shared = list(self._spans), dict[str, Any]()
        columns = [windows[name] for name in names]
        for place in self._decoded_columns:
            name, column = names[place], columns[place]
            if not isinstance(column, RowByRow):
                column = self._reader.row_by_row(column, anchors, self._spans[name].offsets)
            columns[place] = self._decoded(column, name, context, shared)
        for place, output in enumerate(self.output_attributes[: len(names)]):
            if place not in self._decoded_columns:
                columns[place] = columns[place].reshape(len(anchors), *output.shape)
        for offsets, single in self._masks.values():
            mask = self._reader.mask(anchors, offsets)
            columns.append(mask[:, 0] if single else mask)
        return [*columns, anchors.copy()] if self.dataset.with_index else columns

    def _decoded(self, windows: RowByRow, name: str, context: Context, shared: dict[str, Any]) -> Any:
        (count, length), attribute, single = (
            windows.real.shape,
            self._attributes[name],
            self._spans[name].single,
        )
        # All rows of a window share its key, so that the frames of a clip get one crop.
        of_rows = context[np.arange(count).repeat(length)]
        of_rows.buffers = context.buffers if name == attribute.name else None
        try:
            stored = StoredColumn(windows.values, windows.rows, of_rows, shared, self._spans[name].offsets)
            values = decoded(self.dataset.decoding, attribute, stored)
        except DecodeError as error:
            error.causes = {place // length: cause for place, cause in error.causes.items()}
            raise
        if isinstance(values, np.ndarray):
            frames = values.reshape(count, length, *values.shape[1:])
            frames[~windows.real] = 0
            return frames[:, 0] if single else frames
        kind, values = Clips if attribute.shape or type(values) is Arrays else list, listed(values, attribute)
        lines = (
            [values[at] if real else None for at, real in enumerate(line, number * length)]
            for number, line in enumerate(windows.real.tolist())
        )
        return kind(line[0] for line in lines) if single else kind(lines)


def _box_of(crop: Any, dataset: Rows, attributes: list[DataAttribute]) -> CropBox:
    box = CropBox.of("crop", crop, attributes, dataset)
    if varying := [one for one in attributes if one.varies and one.name in box.axes]:
        raise ConfigError(
            f"crop needs one grid in all rows of a window, and {varying[0]!r} differs by row. Use Crops for single "
            "rows, or crop in a transform."
        )
    return box


def _spaced(
    spans: Mapping[str, Span],
    stride: int,
    edges: str,
    all_rows: bool,
    view: View,
    stretches: Ranges,
    invalid: Ranges,
) -> Items:
    if all_rows:
        return every_row(view, stretches, spans, stride, edges, invalid)
    return every_position(view.storage, stretches, spans, stride, invalid)


def _invalid_rows(dataset: Rows, name: str | None) -> Ranges:
    false = [np.empty(0, np.int64)]
    if name is not None:
        plan = dataset.plan_for([name])
        attribute, *others = plan.attributes
        if others or attribute.varies or attribute.type == "string" or set(attribute.shape) - {1}:
            found = plan.attributes if others else attribute
            raise ConfigError(f"valid names an attribute with one bool or number a row, not {found!r}.")
        false += [some[column.reshape(-1) == 0] for some, (column,) in dataset.view.scan(plan)]
    return Ranges.of_rows(np.concatenate(false))
