"""HDF5 files, or groups of them, as parts."""

import os
import posixpath
from collections.abc import Sequence
from functools import partial
from typing import Any

import h5py

from objds.errors import ConfigError
from objds.importers.files.places import Place, SourceFile
from objds.importers.formats.anndata.cells import is_element, refuse_element
from objds.importers.formats.exported import add_export
from objds.importers.formats.hdf5 import frames, matlab
from objds.importers.formats.hdf5.addresses import find_addresses
from objds.importers.formats.hdf5.datasets import HDF5File, HDF5Group, HDF5Variable
from objds.importers.formats.hdf5.exported import HDF5Export
from objds.importers.formats.hdf5.files import follow, keep_attributes, open_hdf5, virtual_sources, walk
from objds.importers.formats.hdf5.padded_images import refuse_untyped_images
from objds.importers.options import flags
from objds.importers.surveying.survey import OneOpenFile, Part, PartBuilder, Survey, reading
from objds.importers.variables.archive import Archive
from objds.importers.variables.base import Node, Variable
from objds.names import listing

_NAME_CLASH = "_nc4_non_coord_"

Found = tuple[str, Any, str]
"""A dataset's name as an attribute, the dataset, and its path in the file."""


class HDF5Files:
    def __init__(self, survey: Survey) -> None:
        self._survey, self.archive = survey, Archive(survey)
        self._open = OneOpenFile(open_hdf5, survey)
        self._borrowers: dict[str, Place] = {}
        """By the real path of a file, a source that gets rows from it through a link."""

    def node(self, path: Place, name: str) -> Any:
        """The group or dataset of that name, whose links may not lead out of the file's folder."""
        node = self._open(path)["/"]  # Older h5py lists a File by name, not in the stored order.
        table = PartBuilder(str(path), self._survey.options)
        for key in filter(None, name.split("/")):
            if not isinstance(node, h5py.Group) or node.get(key, getlink=True) is None:
                there = listing(node) if isinstance(node, h5py.Group) else "no groups"
                raise ConfigError(f"{path} has no group {name!r}. In {node.name!r} there are: {there}.")
            with table.trying(key, always=True):
                node = follow(node, key)
            table.require_readable()
        return node

    def top(self, path: Place) -> Node:
        """The root, or what --group names."""
        group = self._survey.options.group
        return HDF5File(partial(self._open, path)).node(self.node(path, group), group)

    def add_if_exported(self, path: Place) -> bool:
        if self._survey.options.group or not HDF5Export.wrote(self._open(path)):
            return False
        add_export(HDF5Export(partial(self._open, path)), str(path), self._survey)
        return True

    def add_part(self, path: Place, group: str, stem: str | None = None) -> Part | None:
        """With a `stem`, which names their logs, the fields are shaped (trajectory, time, ...)."""
        top, file = self.node(path, group), HDF5File(partial(self._open, path))
        table = PartBuilder(f"{path}:/{group}" if group else str(path), self._survey.options, path)
        found = self._find(top, group, table)
        self._add_arrays(found, file, stem, table)
        nodes = {name: node for name, node, _ in found if isinstance(node, h5py.Dataset)}
        for array in table.arrays:
            if array.schema and array.name in nodes and array.name not in table.problems:
                self._remember_lenders(path, nodes[array.name])
                if self._survey.is_link and matlab.is_matlab(nodes[array.name]):
                    with table.trying(array.name, always=True):
                        array.addresses = find_addresses(array, nodes[array.name], self._open(path))
        return self.archive.add_part(table, stem)

    def finish(self, files: Sequence[SourceFile]) -> None:
        """What takes all parts to decide."""
        self._require_each_once(files)
        refuse_untyped_images(self._survey)
        self._open.limit = self.archive.finish()

    def _find(self, top: Any, group: str, table: PartBuilder) -> list[Found]:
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
        return (
            isinstance(node, h5py.Group)
            and not self._survey.options.raw
            and is_element(HDF5Group(node, "", HDF5File(lambda: node.file)))
        )

    def _add_arrays(
        self, found: Sequence[Found], file: HDF5File, stem: str | None, table: PartBuilder
    ) -> None:
        applies_netcdf = stem is not None or not table.options.raw
        if applies_netcdf:
            found = [(name.replace(_NAME_CLASH, ""), node, location) for name, node, location in found]
        variables: dict[str, Variable] = {}
        for name, node, location in found:
            if isinstance(node, h5py.Dataset) and (stem is not None or not matlab.is_matlab(node)):
                variable = HDF5Variable(node, location, file)
                if applies_netcdf and variable.is_placeholder:
                    self._survey.note("netCDF dimensions that have no values of their own were left out.")
                    table.options.wants(name)  # so that a pattern which names it has matched
                else:
                    variables[name] = variable
        adders, of_matlab = self.archive.arrange(variables, table, stem), []
        for name, node, location in found:
            reopen = partial(file.reopen, location)
            if name in adders:
                adders[name]()
            elif stem is not None:
                continue
            elif self._is_frame(node):
                with table.trying(name or location, always=True):
                    frames.add_frame(table, name, node, reopen, self._survey)
            elif self._is_element(node):
                refuse_element(name, table)
            elif matlab.is_matlab(node):
                of_matlab.append((name, node, reopen))
        matlab.add_variables(table, of_matlab, self._survey)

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


def survey_hdf5(files: Sequence[SourceFile], opened: HDF5Files, survey: Survey) -> None:
    def add(file: SourceFile) -> None:
        with reading(file.path):
            if not opened.add_if_exported(file.path):
                opened.add_part(file.path, survey.options.group)
                opened.note_outside_group(file.path)

    opened.archive.add_all(files, add)
    opened.finish(files)
