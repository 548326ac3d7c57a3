"""Windows: runs of rows around anchors, which never leave their log."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self

import numpy as np
import torch

from objds.config.options import whole_number
from objds.errors import ConfigError
from objds.loading.stages.context import Context, Use, uniform
from objds.loading.stages.decode import DecodeError
from objds.loading.stages.decoding import Decoders, OnError
from objds.loading.stages.functions import checked_function
from objds.schema import DataAttribute
from objds.sources.rows import INDEX_NAME, UNCHANGED
from objds.sources.windows.anchors import (
    PADDED,
    Anchors,
    every_position,
    every_row,
    listed_anchors,
    parse_spans,
    reach_of,
    stretches_of,
)
from objds.sources.windows.gather import Crop, RowByRow, WindowReader
from objds.torch.batched import Batched
from objds.torch.dataset import Dataset
from objds.torch.tensors import torch_values
from objds.views.base import Items
from objds.views.intervals import Ranges

MASK_NAME = "window_mask"
_MAX_STRIDE = 2**32


class Windows(Batched[Anchors]):
    """One item for each anchor: the rows of each attribute's span around it, in the order of `spans`.

    Args:
        dataset: a `Dataset` or a view of one, without a `transform`.
        spans: for each attribute or glob, `(start, stop)` or `(start, stop, step)` about the anchor, or one offset.
        anchors: the name of a stored set, or global rows. By default, every row where the window fits.
        stride: take every so many anchors.
        edges: what to do about a given anchor whose window doesn't fit. "pad" fills it with zeros, and "repeat" with
            the row at the edge; both add a mask to each item.
        all_rows: without `anchors`, take every row, so that windows are padded. By default only with "repeat".
        crop: a size for each dimension after time. Its place is drawn anew in each epoch, from the loader's seed.
        valid: leave out the windows that touch a row where this attribute is false.
        transform: a function of one item.

    Example:
        >>> windows = Windows(Dataset(config), {"obs/*": (-1, 1), "actions": (0, 16)}, edges="repeat")
    """

    def __init__(
        self,
        dataset: Dataset,
        spans: Mapping[str, int | tuple[int, int] | tuple[int, int, int]],
        anchors: Any = None,
        stride: int = 1,
        edges: Literal["error", "drop", "pad", "repeat"] = "error",
        *,
        all_rows: bool | None = None,
        crop: Sequence[int] | None = None,
        valid: str | None = None,
        transform: Callable[..., Any] | None = None,
    ) -> None:
        _require_plain(dataset)
        if edges not in ("error", "drop", *PADDED):
            raise ConfigError(f'edges is "error", "drop", "pad" or "repeat", not {edges!r:.80}.')
        if all_rows and (anchors is not None or edges not in PADDED):
            raise ConfigError('all_rows=True takes the place of anchors, and needs edges="pad" or "repeat".')
        checked_function("transform", transform, "one window")
        stride = whole_number("stride", stride, 1, _MAX_STRIDE)
        self.dataset, self.transform, self._padded = dataset, transform, edges in PADDED
        self.seed_transforms = dataset.seed_transforms
        held = {one.name: one for one in dataset.attributes}
        self._spans = spans_of = parse_spans(spans, list(held))
        self._attributes = [held[name] for name in spans_of]
        self._squeezed = {dataset.attributes[place].name for place in dataset._squeezed}
        names = [*spans_of, *[MASK_NAME] * self._padded, *[INDEX_NAME] * bool(dataset._with_index)]
        self._row_keys = names if dataset._as_dict else None
        if self._row_keys and len(set(names)) < len(names):
            raise ConfigError(
                f'edges="{edges}" adds {MASK_NAME!r}, which spans names too. Use as_dict=False.'
            )

        view = dataset.view
        stretches, invalid = stretches_of(view), _invalid_rows(dataset, valid)
        if anchors is not None:
            chosen: Items = listed_anchors(view, anchors, stretches, spans_of, stride, edges, invalid)
        elif all_rows or (all_rows is None and edges == "repeat"):
            chosen = every_row(view, stretches, spans_of, stride, edges, invalid)
        else:
            chosen = every_position(view.storage, stretches, spans_of, stride, invalid)
        self._crop = None if crop is None else Crop.of(crop, self._attributes)
        form = repr([*(span.form for span in spans_of.values()), *spans_of, self._padded])
        self.view = Anchors(chosen, form, 0 if self._padded else max(reach_of(spans_of)[1] - 1, 0))
        self._reader = WindowReader(view.storage, self._attributes, spans_of, stretches, edges, self._crop)

    def __len__(self) -> int:
        return len(self.view)

    @property
    def anchors(self) -> np.ndarray:
        """The global row of each window's anchor."""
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
        """The same windows, read another way, as by `Dataset.with_options`. The spans choose their columns.

        Args:
            transform, decode, on_error, seed_transforms: each replaces their own, whole; `None` is the default.

        Example:
            >>> clips = windows.with_options(decode={"frame": ImageDecoder(112, crop="random")})
        """
        other = copy.copy(self)
        other.dataset = self.dataset.with_options(decode=decode, on_error=on_error)
        if transform is not UNCHANGED:
            other.transform = checked_function("transform", transform, "one window")
        if seed_transforms is not UNCHANGED:
            other.seed_transforms = bool(seed_transforms)
        return other

    def __repr__(self) -> str:
        spans = {
            name: span.start if span.single else (*span[:2], *span.form[3:])
            for name, span in self._spans.items()
        }
        return f"<{len(self):,} Windows of {spans} over {self.dataset!r}>"

    @property
    def _keys(self) -> list[str] | None:
        return self._row_keys

    @property
    def _as_dict(self) -> bool:
        return self._row_keys is not None

    @property
    def _forms(self) -> dict[str, str]:
        rows, crop = self.dataset._forms, "" if self._crop is None else f", cropped to {self._crop.sizes}"
        forms = {name: f"{rows[name]} over {span.form}{crop}" for name, span in self._spans.items()}
        forms |= {MASK_NAME: "a mask"} if self._padded else {}
        return forms | ({INDEX_NAME: rows[INDEX_NAME]} if self.dataset._with_index else {})

    @property
    def _decodes(self) -> bool:
        return self.dataset._decoding.is_heavy(self._attributes)

    @property
    def _has_decoders(self) -> bool:
        return self.dataset._has_decoders

    @property
    def _draws(self) -> bool:
        return (
            self._crop is not None or self._transform_draws or self.dataset._decoding.draws(self._attributes)
        )

    def _tensors(self, anchors: np.ndarray, context: Context) -> list[Any]:
        try:
            return self._columns(context, anchors)
        except DecodeError as error:
            return self.dataset._decoding.recovered(
                error, partial(self._columns, context), anchors, self.view
            )

    def _columns(self, context: Context, anchors: np.ndarray) -> list[Any]:
        corners = None
        if crop := self._crop:
            corners = crop.corners(uniform(context.keys_for(Use.CROP), len(crop.sizes)))
        windows = self._reader.read(anchors, corners)
        columns = [self._values(windows[one.name], one, anchors, context) for one in self._attributes]
        if self._padded:
            columns.append(torch.from_numpy(self._reader.mask(anchors)))
        if self.dataset._with_index:
            columns.append(torch.from_numpy(anchors.copy()))
        return columns

    def _values(
        self, windows: np.ndarray | RowByRow, attribute: DataAttribute, anchors: np.ndarray, context: Context
    ) -> Any:
        single, convert = self._spans[attribute.name].single, partial(torch_values, self.dataset._decoding)
        if isinstance(windows, RowByRow):
            length = windows.real.shape[1]
            # All rows of a window share its key, so that the frames of a clip get one crop.
            of_rows = replace(context[np.arange(len(anchors)).repeat(length)], buffers=context.buffers)
            try:
                values = convert(windows.values, attribute, windows.rows, of_rows)
            except DecodeError as error:
                error.causes = {place // length: cause for place, cause in error.causes.items()}
                raise
            if isinstance(values, torch.Tensor):
                frames = values.numpy().reshape(len(anchors), length, *values.shape[1:])
                frames[~windows.real] = 0
                return torch.from_numpy(frames[:, 0] if single else frames)
            lists = [
                [values[at] if real else None for at, real in enumerate(line, number * len(line))]
                for number, line in enumerate(windows.real.tolist())
            ]
            return [line[0] for line in lists] if single else lists
        if attribute.name in self._squeezed:
            windows = windows.squeeze(2)
        return convert(windows.squeeze(1) if single else windows, attribute, anchors, context)


def _invalid_rows(dataset: Dataset, name: str | None) -> Ranges:
    false = [np.empty(0, np.int64)]
    if name is not None:
        plan = dataset._plan_for([name])
        (attribute,) = plan.attributes
        if attribute.varies or attribute.type == "string" or set(attribute.shape) - {1}:
            raise ConfigError(f"valid names an attribute with one bool or number a row, not {attribute!r}.")
        false += [some[column.reshape(-1) == 0] for some, (column,) in dataset.view.scan(plan)]
    return Ranges.of_rows(np.concatenate(false))


def _require_plain(dataset: Any) -> None:
    if not isinstance(dataset, Dataset):
        raise ConfigError(
            f"Windows are cut from an objds.torch.Dataset or a view of one, not a {type(dataset).__name__}."
        )
    if dataset.transform is not None or type(dataset).__getitem__ is not Dataset.__getitem__:
        raise ConfigError(
            "This dataset changes each row, by a transform or its own __getitem__, and windows are cut from "
            "the stored rows. Open it plainly, and pass Windows a transform= of whole windows."
        )
