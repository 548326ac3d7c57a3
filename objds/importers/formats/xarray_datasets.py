"""The caller's xarray datasets as parts. They are read a few rows at a time, so lazy ones stay lazy."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import h5py
import numpy as np
import xarray as xr

from objds.errors import ConfigError
from objds.importers.surveying.fields import FieldPath
from objds.importers.surveying.survey import PartBuilder, Survey, reading
from objds.importers.variables.archive import Archive
from objds.importers.variables.base import DimensionNames, MakeField, Variable, datetime_fields

_NOT_APPLIED = ("valid_range", "valid_min", "valid_max")
"""xarray ignores them, and leaves them in packed units."""
_MOVED_TO_ENCODING = ("bounds", "grid_mapping")


def survey_xarray(datasets: Sequence[Any], survey: Survey) -> None:
    archive = Archive(survey)

    def add(number: int) -> None:
        given = datasets[number]
        origin = f"the {type(given).__name__}" + (f" number {number + 1}" if len(datasets) > 1 else "")
        if isinstance(given, xr.DataArray) and given.name is not None:
            given = given.to_dataset()
        if not isinstance(given, xr.Dataset):
            raise ConfigError(
                f"Of xarray's objects, a source is a Dataset or a named DataArray, not {origin}."
            )
        table = PartBuilder(origin, survey.options)
        with reading(origin):
            variables = {str(name): _XarrayVariable(name, given) for name in given.variables}
            survey.options.offer(variables)
            for add_array in archive.arrange(variables, table).values():
                add_array()
            archive.add_part(table)

    archive.add_all(range(len(datasets)), add)
    archive.finish()


class _XarrayVariable(Variable):
    def __init__(self, name: Any, dataset: Any) -> None:
        variable = dataset.variables[name]
        if (
            variable.dtype.hasobject
            and variable.size
            and hasattr(variable[(0,) * variable.ndim].item(), "calendar")
        ):
            variable = xr.coders.CFDatetimeCoder().encode(variable.to_base_variable(), name)  # cftime's dates
        self._name, self._dataset, self._variable = name, dataset, variable
        self.path, self.shape = str(name), variable.shape
        sizes = variable.chunks and tuple(map(max, variable.chunks))
        self.chunks = sizes or tuple(
            variable.encoding.get("preferred_chunks", {}).get(one, 1) for one in variable.dims
        )
        stored = object if self.dtype.hasobject else None
        self.opener = lambda: lambda box: np.asarray(variable[box].values, stored)

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        dtype = self._variable.dtype
        return dtype if isinstance(dtype, np.dtype) and dtype.kind not in "OT" else h5py.string_dtype()

    @property
    def dimensions(self) -> DimensionNames:
        return list(map(str, self._variable.dims))

    def attribute(self, key: str) -> Any:
        if key == "coordinates":
            return " ".join(str(name) for name in self._dataset[self._name].coords if name != self._name)
        if key in _NOT_APPLIED:
            return None
        moved = self._variable.encoding.get(key) if key in _MOVED_TO_ENCODING else None
        return self._variable.attrs.get(key, moved)

    def beside(self) -> list[Variable]:
        return [_XarrayVariable(name, self._dataset) for name in self._dataset.coords]

    def special_fields(self, name: str, table: PartBuilder) -> dict[FieldPath, MakeField]:
        return datetime_fields(self.dtype)
