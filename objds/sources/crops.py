"""Crops: seeded boxes of rows, whose arrays may differ in shape."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from objds.checks import whole_number
from objds.errors import ConfigError, DataError
from objds.fetching.columns import Plan
from objds.format.arrays import Ragged
from objds.loading.stages.context import Context, Use, uniform
from objds.loading.stages.functions import checked_function
from objds.schema import DataAttribute
from objds.sources.base import DatasetSource
from objds.sources.box import CropBox
from objds.sources.rows import INDEX_NAME, Rows, require_stored_rows
from objds.views.base import Items
from objds.views.intervals import Ranges
from objds.views.takedown import Takedown
from objds.views.view import View

_MOST_PER_ROW = 2**20

_Gathered = tuple[np.ndarray, dict[str, Any], Any]
"""The global rows, the boxes by attribute, and what was gathered of the other attributes."""


class _Repeats(View):
    """Maps crops to rows: each of a view's rows appears `per_row` times."""

    def __init__(self, once: View, times: int) -> None:
        super().__init__(
            once.storage, once.rows if times == 1 else once.global_rows(slice(None)).repeat(times)
        )
        self.once, self._times = once, times

    def before(self, row: int) -> View:
        return _Repeats(self.once.before(row), self._times)

    def sketch(self) -> int | None:
        return self.once.sketch()

    def earlier(
        self, takedown: Takedown, sketch: int | None, doubtful: Ranges | None = None
    ) -> Iterator[View]:
        return (_Repeats(one, self._times) for one in self.once.earlier(takedown, sketch, doubtful))

    def successors(self, old: Items, takedown: Takedown, items: np.ndarray) -> np.ndarray:
        assert isinstance(old, _Repeats)
        places = self.once.successors(old.once, takedown, items // self._times)
        return np.where(places < 0, -1, places * self._times + items % self._times)

    def deleted_among(self, takedown: Takedown) -> np.ndarray:
        return np.ravel(self.once.deleted_among(takedown)[:, None] * self._times + np.arange(self._times))

    def rows_for_budget(self) -> View:
        raise ConfigError("Crops all have one size, so they take a batch_size, not max_tokens.")


class Crops(DatasetSource):
    """Random boxes of a dataset's rows, drawn anew in each epoch. Only the box is read.

    All attributes that have the box's dimensions are cut at the same place. The others come whole.

    Args:
        source: a dataset or a view of one, without a `transform`.
        size: for a row's first dimensions, after `...` for its last ones, or a dict by their names.
        per_row: how many boxes of each row an epoch has.
        transform: a function of one item.

    Example:
        >>> patches = Crops(Reader(config, columns=["ct", "organs"]), (96, 96, 96), per_row=4)
    """

    view: View

    def __init__(
        self,
        source: Rows,
        size: Sequence[Any] | Mapping[str, int],
        per_row: int = 1,
        *,
        transform: Callable[..., Any] | None = None,
    ) -> None:
        require_stored_rows(source, "Crops are cut", "pass Crops a transform=")
        self.dataset, self.per_row = source, whole_number("per_row", per_row, 1, _MOST_PER_ROW)
        self.transform = checked_function("transform", transform, "one crop")
        self.as_dict, self.seed_transforms = source.as_dict, source.seed_transforms
        self._box = box = CropBox.of("size", size, source.attributes, source)
        self._cropped = [one for one in source.attributes if one.name in box.axes]
        outputs = {one.name: one for one in source.output_attributes}
        outputs |= {one.name: replace(one, shape=box.shape_of(one)) for one in self._cropped}
        self.set_outputs(list(outputs.values()))

        storage, varying = source.view.storage, [one for one in self._cropped if one.varies]
        self._shapes = Plan(storage.shards, varying, values=False)
        self._others = _others_of(source, [one.name for one in source.attributes if one.name not in box.axes])
        if self._others is not None:
            self.decodes, self.has_decoders = self._others.decodes, self._others.has_decoders
        self.view = _Repeats(source.view, self.per_row)

    def __repr__(self) -> str:
        return f"<{len(self):,} Crops of {self._box.sizes} from {self.dataset!r}>"

    @property
    def needs_keys(self) -> bool:
        return True

    def gather(self, items: np.ndarray, context: Context) -> _Gathered:
        box, storage, rows = self._box, self.view.storage, self.view.global_rows(items)
        draws = uniform(context.keys_for(Use.CROP), len(box.sizes))
        corners = box.corners(draws, self._grids(rows, context))
        boxes = {
            one.name: storage.read(box.plan(storage.shards, [one], corners), rows, None, context.planned)[0]
            for one in self._cropped
        }
        return rows, boxes, None if self._others is None else self._others.gather(rows, context)

    def assemble(self, gathered: _Gathered, context: Context) -> list[Any]:
        rows, boxes, others = gathered
        columns = {INDEX_NAME: rows.copy(), **boxes}
        if self._others is not None:
            columns.update(
                zip(self._others.column_names, self._others.assemble(others, context), strict=True)
            )
        return [columns[name] for name in self.column_names]

    def _stored_attributes(self) -> Sequence[DataAttribute]:
        return self.dataset.attributes

    def _grids(self, rows: np.ndarray, context: Context) -> np.ndarray:
        """Each row's size in the box's dimensions."""
        box, attributes = self._box, self._shapes.attributes
        grids = np.tile([size or -1 for size in box.grid], (len(rows), 1))
        columns = self.view.storage.read(self._shapes, rows, None, context.planned) if attributes else []
        for attribute, column in zip(attributes, columns, strict=True):
            assert isinstance(column, Ragged) and column.shapes is not None
            for place, axis in enumerate(box.axes[attribute.name]):
                if axis is None:
                    continue
                own, before = column.shapes[:, axis], grids[:, place]
                is_small, differs = own < box.sizes[place], (before >= 0) & (before != own)
                if (is_wrong := is_small | differs).any():
                    bad = int(is_wrong.argmax())
                    cause = (
                        f"can't hold a box of {box.sizes}"
                        if is_small[bad]
                        else "is not that of its other arrays"
                    )
                    raise DataError(
                        f"The shape of {attribute.name!r} in row {rows[bad]}, {tuple(column.shapes[bad].tolist())}, "
                        f"{cause}. Leave such rows out with select() or filter(), or store them padded."
                    )
                grids[:, place] = own
        return grids


def _others_of(source: Rows, names: list[str]) -> Rows | None:
    """A source of the attributes that are not cropped, indexed by global row."""
    if not names:
        return None
    others = copy.copy(source)
    others.view, others.with_index = View(source.view.storage), False
    others.choose_columns(names)
    if others.decoding.on_error != "raise":
        raise ConfigError(
            'on_error="substitute" would put another row\'s values beside a crop. Leave it out.'
        )
    return others
