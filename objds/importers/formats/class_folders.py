"""Files with a folder for each class, and perhaps for each split above those."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from objds.errors import DataError
from objds.importers.files.places import Place, SourceFile, absolute, entries_if_visible
from objds.importers.finding import splits
from objds.importers.finding.search import is_hidden, natural
from objds.importers.options import flags
from objds.importers.surveying.survey import Part, Survey
from objds.names import composed, listing
from objds.schema import DataAttribute
from objds.views.classes import LABEL

_BESIDE_SPLITS = ("extra", "holdout", "unlabeled", "unlabelled")


class ClassFolders:
    def __init__(
        self, files: Sequence[SourceFile], survey: Survey, noun: str, looks_around: bool = True
    ) -> None:
        """With `looks_around`, the folders that hold none of the files are classes too."""
        self._survey = survey
        # A glob's files have the folder above its first wildcard.
        tops = {file.name.rpartition("/")[0]: file for file in files if "/" in file.name}
        sources = (one for one in survey.sources if one.is_dir())
        folders = list(dict.fromkeys([*sources, *(one.top for one in tops.values())]))
        if all(
            file.split for file in files
        ):  # A card has chosen them, and a class is the folder around a file.
            depth, folders = None, list(dict.fromkeys(file.path.parent.parent for file in files))
            names = [composed(file.path.parent.name) for file in files]
            names = [] if set(names) <= {file.split for file in files} or len(set(names)) < 2 else names
        else:
            depth = _split_depth(files, survey)
            files, names = _chosen_with_classes(files, depth, survey, noun)
        self.files = list(files)
        """The files of the wanted split."""
        self.classes = sorted(set(names), key=natural)
        numbers = {name: number for number, name in enumerate(self.classes)}
        self.labels = np.array([numbers[name] for name in names], "int64")
        self._folders, self._depth = folders if looks_around else [], depth

    def schema(self, contents: Sequence[DataAttribute]) -> tuple[DataAttribute, ...]:
        """The wanted ones of these, the label and the path."""
        options = self._survey.options
        schema = [*contents, *[DataAttribute(LABEL, "int64")] * bool(self.classes)]
        if options.select:  # most people want (image, label), so the path comes only when asked for
            schema.append(DataAttribute("path", "str"))
        return tuple(attribute for attribute in schema if options.wants(attribute.name))

    def name_classes(self, parts: Sequence[Part]) -> bool:
        """Returns whether the parts have labels."""
        if not any(attribute.name == LABEL for part in parts[:1] for attribute in part.schema):
            return False
        for part in parts:
            part.classes[LABEL] = self.classes
        self._survey.class_order[LABEL] = _all_classes(
            self._folders, self._depth, set(self.classes), self._survey
        )
        return True


def _split_depth(files: Sequence[SourceFile], survey: Survey) -> int | None:
    """Which level of folders names the splits, if any. A class may well be called `train`."""
    wanted = survey.options.split
    if survey.options.raw and wanted is None:
        return None
    paths = [file.name.split("/")[:-1] for file in files]
    is_flat = all(len(path) <= 1 for path in paths)
    for depth in (0, 1):
        names = {path[depth].lower() for path in paths if len(path) > depth}
        known = {splits.SPLIT_OF[name] for name in names if name in splits.SPLIT_OF}
        if len(known) > 1 and not depth and wanted is None and _are_classes(names, paths):
            survey.note(
                f"{listing(sorted(names & splits.SPLIT_OF.keys()))} are taken for classes. See --split."
            )
            return None
        if len(known) > 1 or (known and len(names) == 1) or (wanted or "").lower() in names:
            is_lone_class = not wanted and len(names) == 1 and is_flat
            return None if is_lone_class else depth
    if wanted not in (None, splits.ALL):
        raise splits.no_such_split(wanted or "", ())
    return None


def _are_classes(names: set[str], paths: Sequence[list[str]]) -> bool:
    """Whether the top folders are classes, though some are named like splits."""
    others = [name for name in names if not splits.split_of(name) and name not in _BESIDE_SPLITS]
    hold_images = any(len(path) == 1 and path[0].lower() in splits.SPLIT_OF for path in paths)
    return bool(others) and hold_images


def _chosen_with_classes(
    files: Sequence[SourceFile], depth: int | None, survey: Survey, noun: str
) -> tuple[list[SourceFile], list[str]]:
    """The files of the wanted split, and the class of each; no classes if none has one."""
    paths = {file: composed(file.name).split("/")[:-1] for file in files}
    if depth is not None:
        split_of = {file: path.pop(depth) if len(path) > depth else None for file, path in paths.items()}
        found, wanted = sorted(set(filter(None, split_of.values()))), survey.options.split
        if wanted is None and len(found) > 1:
            raise splits.several_splits(found)
        if wanted not in (None, splits.ALL):
            chosen = splits.resolve_split(composed(wanted or ""), found)
            paths = {file: path for file, path in paths.items() if split_of[file] == chosen}
            if len(paths) < len(files):
                survey.note(
                    f"{len(files) - len(paths):,} {noun}s are not of the split {chosen!r}, and were left out."
                )
    loose = [file.name for file, path in paths.items() if not path]
    if len(loose) == len(paths):
        survey.note(
            f"The {noun}s are in no class folders, so they get no label. For labels, name the folder above."
        )
        return list(paths), []
    if loose:
        raise DataError(
            f"{len(loose):,} {noun}s lie beside the class folders, and so have no class. "
            f"Move them into one, or leave them out with {flags('--skip', loose, 5)}"
        )
    if all(len(path) > 1 for path in paths.values()):
        survey.note(
            f"Every {noun} is in a deeper folder. If those are the classes, name the folder above them."
        )
    return list(paths), [path[0] for path in paths.values()]


def _all_classes(folders: Sequence[Place], depth: int | None, used: set[str], survey: Survey) -> list[str]:
    """One numbering, whichever split is imported: the training split's classes, then the others' own.

    Empty folders count too.
    """

    def subfolders(folder: Place, prefix: str = "") -> list[Place]:
        entries = [entry for entry in entries_if_visible(folder) if not is_hidden(entry.name)]
        return [one for one in entries if prefix + one.name not in survey.options.skip and _is_folder(one)]

    def names(folder: Place, prefix: str = "") -> set[str]:
        return {composed(entry.name) for entry in subfolders(folder, prefix)}

    by_split: list[tuple[str, set[str]]] = []
    for folder in map(absolute, folders):
        if depth == 0:
            by_split += [(one.name, names(one, f"{one.name}/")) for one in subfolders(folder)]
        elif folder.name.lower() in splits.SPLIT_OF and not survey.options.raw:
            beside = [one for one in subfolders(folder.parent) if one.name.lower() in splits.SPLIT_OF]
            by_split += [(one.name, names(one)) for one in beside or [folder]]
        else:
            by_split.append(("", names(folder)))
    training = set().union(
        *(found for name, found in by_split if splits.SPLIT_OF.get(name.lower()) == "train")
    )
    if len(used) > 1 and not training & used:  # another dataset's folder
        training = set()
    # A split that shares no class, such as test/unlabelled, has no say.
    others = used.union(*(found for name, found in by_split if found & (training | used) or not name))
    return [*sorted(training, key=natural), *sorted(others - training, key=natural)]


def _is_folder(entry: Place) -> bool:
    """A bucket's listing has told already."""
    return entry.is_dir() if isinstance(entry, Path) else not entry.is_file()
