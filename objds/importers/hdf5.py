"""HDF5 files, or groups of them, as parts."""

import posixpath
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import h5py

from objds.errors import ConfigError
from objds.importers import matlab
from objds.importers.finding import SourceFile
from objds.importers.hdf5_arrays import add_dataset
from objds.importers.hdf5_file import follow, keep_attributes, open_hdf5, walk
from objds.importers.options import listing
from objds.importers.restore import HDF5Export, add_export
from objds.importers.survey import OneOpenFile, Survey, Table, reading


class HDF5Files:
    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._open = OneOpenFile(open_hdf5, survey)

    def node(self, path: Path, name: str) -> Any:
        """The group or dataset of that name, whose links may not lead out of the file's folder."""
        node = self._open(path)
        table = Table(str(path), self._survey.options)
        for key in filter(None, name.split("/")):
            if not isinstance(node, h5py.Group) or node.get(key, getlink=True) is None:
                there = listing(node) if isinstance(node, h5py.Group) else "no groups"
                raise ConfigError(f"{path} has no group {name!r}. In {node.name!r} there are: {there}.")
            with table.trying(key, always=True):
                node = follow(node, key, path.resolve().parent)
            table.require_readable()
        return node

    def add_if_exported(self, path: Path) -> bool:
        if self._survey.options.group or not HDF5Export.wrote(self._open(path)):
            return False
        add_export(HDF5Export(partial(self._open, path)), str(path), self._survey)
        return True

    def table(self, path: Path, group: str) -> Table:
        top = self.node(path, group)
        table = Table(f"{path}:/{group}" if group else str(path), self._survey.options)
        if isinstance(top, h5py.Group):
            found = (
                (name, node, posixpath.join(group, name)) for name, node in walk(top, table, self._survey)
            )
        else:  # a table's fields then go by their own names
            name = "" if top.id.get_type().get_class() == h5py.h5t.COMPOUND else posixpath.basename(group)
            found = (one for one in [(name, top, group)])
        variables = []
        for name, node, location in found:
            reopen = partial(self._reopen, path, location)
            keep_attributes(self._survey, table.origin, name, node)
            if matlab.is_matlab(node):
                variables.append((name, node, reopen))
            else:
                with table.trying(name):
                    add_dataset(table, name, node, reopen)
        matlab.add_variables(table, variables, self._survey)
        return table

    def _reopen(self, path: Path, location: str) -> Any:
        return self._open(path)[location]


def survey_hdf5(files: Sequence[SourceFile], survey: Survey) -> None:
    opened = HDF5Files(survey)
    for file in files:
        with reading(file.path):
            if not opened.add_if_exported(file.path):
                survey.parts.append(opened.table(file.path, survey.options.group).part())
