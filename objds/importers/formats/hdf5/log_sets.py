"""Named sets of logs, as robomimic lists them: mask/train and mask/valid, beside the group of the logs."""

import json
import posixpath
from collections.abc import Sequence
from typing import Any

import h5py

from objds.importers.files.places import Place
from objds.importers.formats.hdf5.files import require_readable
from objds.importers.formats.hdf5.parts import HDF5Files
from objds.importers.surveying.survey import Part, PartBuilder, Survey
from objds.names import listing
from objds.views.constants import LOG_SETS_FILE, parse_log_sets

_MASKS = "mask"


class LogSets:
    def __init__(self, opened: HDF5Files, survey: Survey) -> None:
        self._opened, self._survey = opened, survey
        self._sets: dict[str, list[str]] = {}

    def add(self, path: Place, prefix: str, parts: Sequence[Part]) -> list[str]:
        """Takes the sets of one file's logs, and returns the groups that it has taken whole."""
        options = self._survey.options
        above = posixpath.dirname(options.group)
        group = posixpath.join(above, _MASKS)
        if (
            options.group in ("", group)
            or _MASKS not in self._opened.node(path, above)
            or group in options.skip
        ):
            return []
        if not isinstance(top := self._opened.node(path, group), h5py.Group):
            return []
        nodes = {key: self._opened.node(path, f"{group}/{key}") for key in top}
        lists = {key: node for key, node in nodes.items() if _lists_names(node)}
        logs, table = {log.name for part in parts for log in part.logs}, PartBuilder(str(path), options)
        for key, node in lists.items():
            with table.trying(group, always=True):
                require_readable(node)
                names = [prefix + name.decode() for name in (node[()] if node.size else ())]
                self._sets.setdefault(key, []).extend(name for name in names if name in logs)
                for name in (name for name in names if name not in logs):
                    self._survey.tally(
                        "are no logs here, and are left out of their sets", name, f"names in {group}/"
                    )
        table.require_readable()
        return [group] if len(lists) == len(nodes) else []

    def keep(self) -> None:
        if not self._sets:
            return
        survey = self._survey
        try:
            sets = dict(parse_log_sets(survey.stored.json(LOG_SETS_FILE, dict)))
        except ValueError:
            raise survey.stored.foreign_file(LOG_SETS_FILE) from None
        sets |= {key: list(dict.fromkeys([*sets.get(key, ()), *names])) for key, names in self._sets.items()}
        survey.add_file(LOG_SETS_FILE, "this import", lambda: [json.dumps(sets).encode()])
        survey.extended.add(LOG_SETS_FILE)
        survey.note(f"{_MASKS}/ names sets of logs, which a reader has as log_sets: {listing(self._sets)}.")


def _lists_names(node: Any) -> bool:
    """NumPy makes an empty list of names an array of floats."""
    is_list = isinstance(node, h5py.Dataset) and node.ndim == 1
    return is_list and (not node.size or bool(h5py.check_string_dtype(node.dtype)))
