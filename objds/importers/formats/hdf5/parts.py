"""HDF5 files, or groups of them, as parts."""

import os
import posixpath
from collections.abc import Sequence
from functools import partial
from typing import Any

import h5py

from objds.errors import ConfigError
from objds.importers.formats.hdf5 import anndata, cf, frames, matlab
from objds.importers.formats.hdf5.addresses import find_addresses
from objds.importers.formats.hdf5.arrays import add_dataset
from objds.importers.formats.hdf5.bit_fields import with_bit_fields
from objds.importers.formats.hdf5.dimensions import Dimensions, Names
from objds.importers.formats.hdf5.exported import HDF5Export
from objds.importers.formats.hdf5.files import follow, keep_attributes, open_hdf5, virtual_sources, walk
from objds.importers.formats.hdf5.padded_images import refuse_untyped_images
from objds.importers.formats.hdf5.time_axis import TimeAxis, follow_times, time_dataset
from objds.importers.formats.hdf5.times import settle_times
from objds.importers.formats.hdf5.trajectories import fields_of
from objds.importers.options import flags
from objds.importers.places import Place, SourceFile
from objds.importers.restore import add_export
from objds.importers.survey import OneOpenFile, Survey, Table, reading
from objds.names import listing


class HDF5Files:
    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._open = OneOpenFile(open_hdf5, survey)
        self._borrowers: dict[str, Place] = {}
        """By the real path of a file, a source that gets rows from it through a link."""
        self._orders: dict[str, Names] = {}
        self._time_axes: dict[str, TimeAxis] = {}

    def node(self, path: Place, name: str) -> Any:
        """The group or dataset of that name, whose links may not lead out of the file's folder."""
        node = self._open(path)["/"]  # Older h5py lists a File by name, not in the stored order.
        table = Table(str(path), self._survey.options)
        for key in filter(None, name.split("/")):
            if not isinstance(node, h5py.Group) or node.get(key, getlink=True) is None:
                there = listing(node) if isinstance(node, h5py.Group) else "no groups"
                raise ConfigError(f"{path} has no group {name!r}. In {node.name!r} there are: {there}.")
            with table.trying(key, always=True):
                node = follow(node, key)
            table.require_readable()
        return node

    def add_if_exported(self, path: Place) -> bool:
        if self._survey.options.group or not HDF5Export.wrote(self._open(path)):
            return False
        add_export(HDF5Export(partial(self._open, path)), str(path), self._survey)
        return True

    def table(self, path: Place, group: str, stem: str | None = None) -> Table:
        """With a `stem`, which names their logs, the fields are shaped (trajectory, time, ...)."""
        top = self.node(path, group)
        table = Table(f"{path}:/{group}" if group else str(path), self._survey.options, path)
        found = self._find(top, group, table)
        listed, logs, is_raw = found, 0, table.options.raw
        if stem is not None:
            found, logs = fields_of(found, stem, partial(self._reopen, path), table, self._survey)
        elif not is_raw:
            found = anndata.of_cells(top, cf.with_values(found, table, self._survey), table, self._survey)
        dimensions = Dimensions(() if is_raw else found, self._orders, table, self._survey)
        found = found if logs else dimensions.with_rows(found)
        self._add_arrays(found, dimensions, logs, table)
        if not is_raw and not logs:
            anndata.note_genes(top, table, self._survey)
            self._find_time_axis(listed, dimensions, table)
        if self._survey.is_link:
            nodes = {name: node for name, node, _ in found}
            for array in table.arrays:
                if array.schema and isinstance(node := nodes.get(array.name), h5py.Dataset):
                    with table.trying(array.name, always=True):
                        array.addresses = find_addresses(array, node, self._open(path))
        return table

    def finish(self, files: Sequence[SourceFile]) -> None:
        """What takes all parts to decide."""
        self._require_each_once(files)
        refuse_untyped_images(self._survey)
        if not self._survey.options.raw:
            follow_times(self._time_axes, self._survey)
            settle_times(self._survey)

    def _find(self, top: Any, group: str, table: Table) -> list[cf.Found]:
        if isinstance(top, h5py.Group) and not self._is_frame(top):
            below = walk(
                top, table, self._survey, lambda node: self._is_frame(node) or self._is_element(node)
            )
            found = [(name, node, posixpath.join(group, name)) for name, node in below]
        else:  # a table's fields then go by their own names
            is_table = self._is_frame(top) or top.id.get_type().get_class() == h5py.h5t.COMPOUND
            found = [("" if is_table else posixpath.basename(group), top, group)]
        for name, node, _ in found:
            keep_attributes(self._survey, table.origin, name, node)
        return found

    def _is_frame(self, node: Any) -> bool:
        return frames.wants_columns(node, self._survey)

    def _is_element(self, node: Any) -> bool:
        return not self._survey.options.raw and anndata.is_element(node)

    def _add_arrays(self, found: Sequence[cf.Found], dimensions: Dimensions, logs: int, table: Table) -> None:
        assert table.place is not None
        variables = []
        for name, node, location in found:
            reopen = partial(self._reopen, table.place, location)
            if self._is_frame(node):
                with table.trying(name or location, always=True):
                    frames.add_frame(table, name, node, reopen, self._survey)
            elif self._is_element(node):
                with table.trying(name):
                    anndata.add_element(table, name, node, reopen, self._survey)
            elif matlab.is_matlab(node) and not logs:
                variables.append((name, node, reopen))
            else:
                with table.trying(name):
                    axes = dimensions.axes(name, leading=2 if logs else 0)
                    add_dataset(table, name, node, reopen, self._survey, logs, axes)
                    if table.arrays and (array := table.arrays[-1]).name == name and array.schema:
                        self._remember_lenders(table.place, node)
                        if order := dimensions.meaning(name):
                            array.meanings[name] = array.meanings.get(name, {}) | order
        matlab.add_variables(table, variables, self._survey)

    def _find_time_axis(self, listed: Sequence[cf.Found], dimensions: Dimensions, table: Table) -> None:
        """It counts whether or not it is taken as an attribute."""
        assert table.place is not None
        rows = next((array.rows for array in table.arrays if array.schema), None)
        if (dataset := time_dataset(dimensions.row_coordinate, listed, rows)) is not None:
            location = (
                next((location for _, node, location in listed if node == dataset), None) or dataset.name
            )
            with table.trying(location):
                self._time_axes[table.origin] = TimeAxis.of(
                    dataset, partial(self._reopen, table.place, location)
                )

    def note_outside_group(self, path: Place, taken: Sequence[str] = ()) -> None:
        keys = self._survey.options.group.split("/")
        for depth, key in enumerate(keys if keys[0] else ()):
            above = "/".join(keys[:depth])
            others = [posixpath.join(above, str(other)) for other in self.node(path, above) if other != key]
            others = [name for name in others if name not in taken]
            if others := [name for name in others if not posixpath.basename(name).startswith(("_i_", "#"))]:
                self._survey.note(f"What lies outside --group was left out: {listing(others, 10)}.")

    def _require_each_once(self, files: Sequence[SourceFile]) -> None:
        """A file whose rows come through another must not be a source too."""
        lenders = [file for file in files if os.path.realpath(str(file.path)) in self._borrowers]
        if lenders:
            borrower = self._borrowers[os.path.realpath(str(lenders[0].path))]
            raise ConfigError(
                f"{borrower} gets rows from {listing((str(file.path) for file in lenders), 3)}, which would come "
                f"twice. Import it by itself, or pass {flags('--skip', [file.name for file in lenders], 200)}"
            )

    def _remember_lenders(self, path: Place, dataset: Any) -> None:
        sources = (source for _, source in virtual_sources(dataset)) if dataset.is_virtual else [dataset]
        for source in sources:
            if source.id.fileno != self._open(path).id.fileno:
                self._borrowers[os.path.realpath(source.file.filename)] = path

    def _reopen(self, path: Place, location: str) -> Any:
        return with_bit_fields(self._open(path)[location])


def survey_hdf5(files: Sequence[SourceFile], survey: Survey) -> None:
    opened = HDF5Files(survey)
    for file in files:
        with reading(file.path):
            if not opened.add_if_exported(file.path):
                survey.parts.append(opened.table(file.path, survey.options.group).part())
                opened.note_outside_group(file.path)
    opened.finish(files)
