"""netCDF's dimensions: which one the rows run along, the coordinates of the others, and their order by name."""

import posixpath
from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np

from objds.format.digest import digest_of
from objds.importers.formats.hdf5 import cf
from objds.importers.formats.hdf5.files import (
    MAX_ATTRIBUTE_BYTES,
    plain_value,
    require_readable,
    text_attribute,
)
from objds.importers.survey import Survey, Table, Unreadable

Names = list[str | None]
"""Of a dataset's dimensions. Outside netCDF, few have one."""


class Dimensions:
    """Of one file or group. `orders` has each attribute's dimensions as the dataset or its first source has them."""

    def __init__(
        self, found: Sequence[cf.Found], orders: dict[str, Names], table: Table, survey: Survey
    ) -> None:
        self._orders, self._table, self._survey = orders, table, survey
        self._wanted = {
            name: node
            for name, node, _ in found
            if isinstance(node, h5py.Dataset) and table.options.wants(name)
        }
        self._scale_names: dict[Any, str] = {}
        self._scales: dict[str, Any] = {}
        self._names = {name: self._names_of(node) for name, node in self._wanted.items()}
        shaped = [name for name, node in self._wanted.items() if node.shape]
        self._main = max(shaped, key=lambda name: self._wanted[name].size, default=None)
        nodes = self._wanted.values() if any(map(any, self._names.values())) else ()
        self._described = {
            word
            for node in nodes
            for key in ("bounds", "grid_mapping", "coordinates")
            for word in (text_attribute(node, key) or "").split()
        }
        """The variables that others name as their coordinates."""
        self._rows = None if self._main is None else self._row_dimension(self._main)

    @property
    def row_coordinate(self) -> Any:
        """The dataset that is the dimension of the rows, if there is one."""
        return self._scales.get(self._rows or "")

    def with_rows(self, found: Sequence[cf.Found]) -> list[cf.Found]:
        """Without the coordinates of a row's own axes, which are kept aside."""
        if self._main is None or not self._scales:
            return list(found)
        main = self._names[self._main]
        inner, aside = set(main) - {None, self._rows}, set()
        for name, node in self._wanted.items():
            names = self._names[name]
            is_coordinate = posixpath.basename(name) in self._described or node.is_scale
            with self._table.trying(name):
                if not names and is_coordinate and inner:
                    aside.add(name)
                    self._keep_coordinate(name, node)
                elif not names or (self._rows and self._rows in names[1:]):
                    continue
                elif names[0] in inner:
                    aside.add(name)
                    if not is_coordinate or node.nbytes > MAX_ATTRIBUTE_BYTES:
                        raise Unreadable(
                            f"runs along an inner dimension of {self._main!r}, not along its rows"
                        )
                    self._keep_coordinate(name, node)
                elif self._rows and names[0] not in (None, self._rows) and len(node) == self._row_count():
                    raise Unreadable(
                        f"runs along {names[0]!r}, and the rows of {self._main!r} along {self._rows!r}"
                    )
        return [one for one in found if one[0] not in aside]

    def axes(self, name: str, leading: int = 0) -> tuple[int, ...]:
        """A dataset's axes in the order of its attribute's. The first `leading` can't be moved."""
        names = self._names.get(name, [])
        if len(names) < 2 or not any(names):
            return ()
        own = names
        if not leading and self._rows in names[1:] and self._rows not in (None, names[0]):
            own = [self._rows, *(one for one in names if one != self._rows)]
        order = self._known_order(name) or own
        self._orders[name] = order
        if len(order) != len(names) or all(
            one is None or one not in order or one == its for one, its in zip(names, order, strict=True)
        ):
            return ()
        is_reordering = len(set(names)) == len(names) and set(names) == set(order)
        if not is_reordering or names[:leading] != order[:leading] or (not leading and order[0] != own[0]):
            raise Unreadable(
                f"has the dimensions {names}, and {order} in the dataset or an earlier source: save it with those"
            )
        self._survey.note(f"{name!r} is transposed to {order} where its dimensions have another order.")
        return tuple(map(names.index, order))

    def meaning(self, name: str) -> dict[str, Any]:
        return {"dimensions": self._orders[name]} if name in self._orders else {}

    def _known_order(self, name: str) -> Names | None:
        return self._orders.get(name) or self._survey.stored.meanings.get(name, {}).get("dimensions")

    def _row_dimension(self, main: str) -> str | None:
        """That of earlier rows. Else the largest variable's first, unless another field begins with its time."""
        names = self._names[main]
        if (known := self._known_order(main)) and known[0] and known[0] in names:
            return known[0]
        fields = (one for name, one in self._names.items() if posixpath.basename(name) not in self._described)
        firsts = {one[0] for one in fields if len(one) > 1}
        times = (one for one in names if one and one in firsts and cf.time_units(self._scales[one]))
        return next(times, names[0])

    def _row_count(self) -> int:
        assert self._main is not None
        return int(self._wanted[self._main].shape[self._names[self._main].index(self._rows)])

    def _names_of(self, node: Any) -> Names:
        scales: list[Any] = [None] * len(node.shape or ())
        if "DIMENSION_LIST" in node.attrs:
            scales = [dimension[0] if len(dimension) else None for dimension in node.dims]
        if scales and node.is_scale:
            scales[0] = node
        return [None if scale is None else self._name_of(scale) for scale in scales]

    def _name_of(self, scale: Any) -> str:
        if (
            scale.id not in self._scale_names
        ):  # HDF5 searches the file for the name of what a reference led to.
            self._scale_names[scale.id] = name = posixpath.basename(scale.name or "")
            self._scales[name] = scale
        return self._scale_names[scale.id]

    def _keep_coordinate(self, name: str, node: Any) -> None:
        """Rows of other files must lie on the same grid."""
        require_readable(node)
        values = np.asarray(node[()])
        if values.dtype.kind in "iuf" and values.ndim:
            values = cf.decoded(node, values)
        listed = plain_value(values)
        self._survey.metadata.setdefault(self._table.origin, {}).setdefault(name, {})["values"] = listed
        if values.ndim:
            same = values.astype("<f4").tobytes() if values.dtype.kind in "iuf" else repr(listed).encode()
            ends = f"{values.flat[0]!s:.20} to {values.flat[-1]!s:.20}" if values.size else "nothing"
            self._table.meanings[name] = {"coordinates": f"{ends} ({digest_of([same])[:12]})"}
        self._survey.note(
            f"{name!r} is a coordinate of every row, not rows of its own. Its values are kept as metadata."
        )
