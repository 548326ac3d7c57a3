"""Named dimensions: which one the rows run along, what runs along none of the rows, and their order by name."""

import posixpath
from collections.abc import Mapping

from objds.importers.surveying.survey import PartBuilder, Survey, Unreadable
from objds.importers.variables import cf
from objds.importers.variables.base import DimensionNames, Variable
from objds.importers.variables.selection import coordinates_of


class Dimensions:
    """The dimensions of one file or group.

    `orders` has each attribute's, as the dataset or its first source has them.
    """

    def __init__(
        self,
        variables: Mapping[str, Variable],
        orders: dict[str, DimensionNames],
        table: PartBuilder,
        survey: Survey,
    ) -> None:
        self._all, self._orders, self._table, self._survey = variables, orders, table, survey
        self._wanted = {name: one for name, one in variables.items() if table.options.wants(name)}
        self.named = {name for one in self._wanted.values() for name in one.dimensions if name}
        """The dimensions of the wanted variables."""
        self._coordinates = coordinates_of(variables) if self.named else {}
        self._described = {
            word
            for one in (self._wanted.values() if self.named else ())
            for key in ("bounds", "grid_mapping", "coordinates")
            for word in (one.text(key) or "").split()
        }
        """The variables that others name as their coordinates."""
        shaped = [name for name, one in self._wanted.items() if one.shape]
        self._main = max(shaped, key=self._weight, default=None)
        self.rows = None if self._main is None else self._row_dimension(self._main)

    @property
    def row_coordinate(self) -> Variable | None:
        return self._coordinates.get(self.rows or "")

    @property
    def has_wanted(self) -> bool:
        """Of a table, only some fields may be."""
        return bool(self._wanted) or any(one.dtype.base.names for one in self._all.values())

    @property
    def has_time(self) -> bool:
        return any(map(self._is_time, self.named))

    @property
    def inner(self) -> set[str]:
        """The dimensions of a row."""
        with_rows = (one.dimensions for one in self._wanted.values() if self.rows in one.dimensions)
        main = self._wanted[self._main].dimensions if self._main else []
        return {name for names in (main, *with_rows) for name in names if name and name != self.rows}

    @property
    def order(self) -> DimensionNames:
        """The order of dimensions in the largest attribute."""
        return (
            [] if self._main is None else self._known_order(self._main) or self._wanted[self._main].dimensions
        )

    def is_coordinate(self, name: str) -> bool:
        return name not in self._all or self._all[name].is_coordinate or self._is_described(name)

    def slice_coordinates(self) -> dict[tuple[str, str], Variable]:
        """Scalar coordinates that make the largest variable one slice of a larger one, by its name and theirs.

        That is a level, or a time where the rows would run through space. Ensemble members and stations are runs.
        """
        return {
            (self._main, name): one
            for name, one in self._all.items()
            if self._main
            and not one.shape
            and self._is_described(name)
            and name not in self._table.options.skip
            if cf.is_vertical(one) or (cf.time_units(one) and self._is_spatial(self.rows))
        }

    def without_rows(self) -> dict[str, Variable]:
        """Coordinates and constants. Those of a row's dimensions count even if --select doesn't name them."""
        if self._main is None or not self.named:
            return {}
        inner, is_timed, aside = self.inner, self._is_time(self.rows), {}
        for name, variable in self._wanted.items():
            names = variable.dimensions
            if self.rows and self.rows in names:
                continue
            if not names:
                is_aside = is_timed or (bool(inner) and self.is_coordinate(name))
            else:
                is_aside = names[0] in inner or (
                    is_timed and (self.is_coordinate(name) or bool(inner & {*names}))
                )
            if is_aside:
                aside[name] = variable
            elif self.rows and names and names[0] and variable.shape[0] == self._row_count():
                with self._table.trying(name):
                    raise Unreadable(
                        f"runs along {names[0]!r}, and the rows of {self._main!r} along {self.rows!r}"
                    )
        return aside | self._unselected(inner)

    def all_as_constants(self) -> dict[str, Variable]:
        return self._wanted | self._unselected(self.named)

    def axes(self, name: str, leading: int = 0) -> tuple[int, ...]:
        """A variable's axes in the order of its attribute's. The first `leading` can't be moved."""
        names = self._wanted[name].dimensions if name in self._wanted else []
        if len(names) < 2 or not any(names):
            return ()
        own = names
        if not leading and self.rows in names[1:] and self.rows not in (None, names[0]):
            own = [self.rows, *(one for one in names if one != self.rows)]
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

    def meaning(self, name: str) -> dict[str, DimensionNames]:
        return {"dimensions": self._orders[name]} if name in self._orders else {}

    def _unselected(self, dimensions: set[str]) -> dict[str, Variable]:
        names = {id(one): name for name, one in self._all.items()}
        found = {
            names.get(id(one), name): one for name, one in self._coordinates.items() if name in dimensions
        }
        for name, one in self._all.items():
            if self._is_described(name) and one.shape and dimensions.issuperset(one.dimensions):
                found[name] = one
        return {name: one for name, one in found.items() if name not in self._table.options.skip}

    def _is_described(self, name: str) -> bool:
        return posixpath.basename(name) in self._described

    def _is_time(self, dimension: str | None) -> bool:
        return dimension in self._coordinates and bool(cf.time_units(self._coordinates[dimension or ""]))

    def _is_spatial(self, dimension: str | None) -> bool:
        return dimension in self._coordinates and cf.is_spatial(self._coordinates[dimension or ""])

    def _weight(self, name: str) -> tuple[bool, int]:
        """A static field may be larger than a few steps of another."""
        variable = self._wanted[name]
        is_field = len(variable.shape) > 1 and not self._is_described(name)
        return is_field and any(map(self._is_time, variable.dimensions)), variable.size

    def _known_order(self, name: str) -> DimensionNames | None:
        return self._orders.get(name) or self._survey.stored.meanings.get(name, {}).get("dimensions")

    def _row_dimension(self, main: str) -> str | None:
        """That of earlier rows. Else the largest variable's first.

        Its time comes before that if the first is spatial, or if another field begins with the time.
        """
        names = self._wanted[main].dimensions
        if (known := self._known_order(main)) and known[0] and known[0] in names:
            return known[0]
        if self._is_spatial(names[0]):
            return next(filter(self._is_time, names), names[0])
        fields = (one.dimensions for name, one in self._wanted.items() if not self._is_described(name))
        firsts = {one[0] for one in fields if len(one) > 1}
        return next((one for one in names if one in firsts and self._is_time(one)), names[0])

    def _row_count(self) -> int:
        assert self._main is not None
        main = self._wanted[self._main]
        return main.shape[main.dimensions.index(self.rows)]
