"""Which split a file belongs to, by the words in its path."""

import re
from collections.abc import Collection, Sequence

from objds.errors import ConfigError
from objds.importers.files.places import SourceFile
from objds.importers.surveying.survey import Survey
from objds.names import listing

ALL = "all"
_SPLITS = {
    "train": ("train", "training"),
    "validation": ("validation", "val", "valid", "dev", "eval"),
    "test": ("test", "testing"),
}
SPLIT_OF = {word: split for split, words in _SPLITS.items() for word in words}
_WORDS = re.compile(r"[^\W\d_]+")


def choose_split(files: Sequence[SourceFile], kind: str, survey: Survey) -> list[SourceFile]:
    """The files to import. Several splits are merged only where the user asked for that."""
    undeclared = [file for file in files if not file.split]
    chosen = set(_by_names(undeclared, kind, survey) if undeclared else ())
    return [file for file in files if file.split or file in chosen]


def _by_names(files: Sequence[SourceFile], kind: str, survey: Survey) -> list[SourceFile]:
    wanted = survey.options.split
    if wanted == ALL or (wanted is None and survey.options.raw):
        return list(files)
    # A .npy file's own name becomes an attribute's, so only its folders can merge splits.
    by_folder = kind == "npy" and wanted is None and survey.options.join != "rows"
    found = _splits_of([file.name.rpartition("/")[0] + "/" if by_folder else file.name for file in files])
    names = sorted(set(filter(None, found)))
    if wanted is None:
        # A log's name tells its split.
        if len({SPLIT_OF[name] for name in names}) > 1 and not survey.options.logs:
            if not all(file.named for file in files) and "train" in map(SPLIT_OF.get, names):
                raise several_splits(names)
            survey.note(f"The splits {listing(names)} are merged. --split chooses one.")
        elif names and None in found and not survey.options.logs:
            others = [file.name for file, split in zip(files, found, strict=True) if split is None]
            survey.note(f"The split {listing(names)} is merged with {listing(others, 3)}. See --split.")
        return list(files)
    if wanted.lower() in SPLIT_OF and names:
        word = resolve_split(wanted, names)
        chosen = [file for file, split in zip(files, found, strict=True) if split == word]
    else:
        chosen = [file for file in files if split_pattern(wanted).search(file.name)]
    if not chosen:
        raise no_such_split(wanted, names)
    if len(chosen) < len(files):
        survey.note(f"{len(files) - len(chosen):,} files are not of the split {wanted!r}, and were left out.")
    return chosen


def resolve_split(wanted: str, names: Collection[str]) -> str:
    """`val` also finds `validation`, unless both are there."""
    same = [name for name in names if name.lower() == wanted.lower()]
    alike = [name for name in names if SPLIT_OF.get(name.lower(), name) == SPLIT_OF.get(wanted.lower())]
    if len(found := same or alike) != 1:
        raise no_such_split(wanted, names)
    return found[0]


def split_pattern(name: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", re.IGNORECASE)


def several_splits(names: Collection[str]) -> ConfigError:
    return ConfigError(
        f"The sources hold the splits {listing(names)}. Import one at a time with --split NAME, or merge them "
        f"with --split {ALL}."
    )


def no_such_split(wanted: str, names: Collection[str]) -> ConfigError:
    there = (
        f"There are: {listing(names)}."
        if names
        else "No folder or file is named after a split. For an HDF5 group, pass --group."
    )
    return ConfigError(f"--split {wanted!r} matches nothing. {there}")


def split_of(name: str) -> str | None:
    return next(iter(_split_words(name)), None)


def _splits_of(names: Sequence[str]) -> list[str | None]:
    """A word that all files have tells none apart, as in `dev/train.csv` and `dev/test.csv`."""
    words = list(map(_split_words, names))
    shared = set(SPLIT_OF).intersection(*words)
    own = [[word for word in some if word not in shared] for some in words]
    return [next(iter(some), None) for some in (own if all(own) else words)]


def _split_words(name: str) -> list[str]:
    """A folder that is named after a split comes first, then the file's name, then other folders' words."""
    *folders, file = name.lower().split("/")
    if any(folder.startswith("split=") for folder in folders):  # It becomes an attribute, so nothing is lost.
        return []
    folders = [folder for folder in folders if "=" not in folder]
    words = [*folders, *_WORDS.findall(file), *_WORDS.findall("/".join(folders))]
    return [word for word in words if word in SPLIT_OF]
