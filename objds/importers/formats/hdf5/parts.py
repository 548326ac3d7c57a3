"""HDF5 files, or groups of them, as parts."""

import os
import posixpath
from collections.abc import Sequence
from functools import partial
from typing import Any

import h5py

from objds.errors import ConfigError
from objds.importers.finding import SourceFile
from objds.importers.formats.hdf5 import cf, frames, matlab
from objds.importers.formats.hdf5.arrays import add_dataset
from objds.importers.formats.hdf5.bit_fields import with_bit_fields
from objds.importers.formats.hdf5.exported import HDF5Export
from objds.importers.formats.hdf5.files import follow, keep_attributes, open_hdf5, virtual_sources, walk
from objds.importers.formats.hdf5.trajectories import fields_of
from objds.importers.options import flags
from objds.importers.places import Place
from objds.importers.restore import add_export
from objds.importers.survey import OneOpenFile, Survey, Table, reading
from objds.names import listing


class HDF5Files:
    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._open = OneOpenFile(open_hdf5, survey)
        self._borrowers: dict[str, Place] = {}
        """By the real path of a file, a source that gets rows from it through a link."""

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
        is_frame = partial(frames.wants_columns, survey=self._survey)
        if isinstance(top, h5py.Group) and not is_frame(top):
            below = walk(top, table, self._survey, is_frame)
            found = [(name, node, posixpath.join(group, name)) for name, node in below]
        else:  # a table's fields then go by their own names
            is_table = is_frame(top) or top.id.get_type().get_class() == h5py.h5t.COMPOUND
            found = [("" if is_table else posixpath.basename(group), top, group)]
        for name, node, _ in found:
            keep_attributes(self._survey, table.origin, name, node)
        variables, logs = [], 0
        if stem is not None:
            found, logs = fields_of(found, stem, partial(self._reopen, path), table, self._survey)
        elif not table.options.raw:
            found = cf.variables(found, table, self._survey)
        for name, node, location in found:
            reopen = partial(self._reopen, path, location)
            if is_frame(node):
                with table.trying(name or group, always=True):
                    frames.add_frame(table, name, node, reopen, self._survey)
            elif matlab.is_matlab(node) and not logs:
                variables.append((name, node, reopen))
            else:
                with table.trying(name):
                    add_dataset(table, name, node, reopen, self._survey, logs)
                    if table.arrays and table.arrays[-1].name == name and table.arrays[-1].schema:
                        self._remember_lenders(path, node)
        matlab.add_variables(table, variables, self._survey)
        if find := self._survey.find_addresses:
            nodes = {name: node for name, node, _ in found}
            for array in table.arrays:
                if array.schema and isinstance(node := nodes.get(array.name), h5py.Dataset):
                    with table.trying(array.name, always=True):
                        array.addresses = find(array, node, self._open(path))
        return table

    def note_outside_group(self, path: Place, taken: Sequence[str] = ()) -> None:
        keys = self._survey.options.group.split("/")
        for depth, key in enumerate(keys if keys[0] else ()):
            above = "/".join(keys[:depth])
            others = [posixpath.join(above, str(other)) for other in self.node(path, above) if other != key]
            others = [name for name in others if name not in taken]
            if others := [name for name in others if not posixpath.basename(name).startswith(("_i_", "#"))]:
                self._survey.note(f"What lies outside --group was left out: {listing(others, 10)}.")

    def require_each_once(self, files: Sequence[SourceFile]) -> None:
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
    opened.require_each_once(files)
