"""What the user asked an import to take, and how."""

import re
import shlex
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from objds.errors import ConfigError
from objds.names import listing

FORMATS = (
    "hdf5",
    "pandas",
    "npy",
    "npz",
    "parquet",
    "arrow",
    "csv",
    "jsonl",
    "webdataset",
    "images",
    "matorage",
)
LOG_UNITS = ("file", "group", "axis")
ROW_AXES = ("first", "last")
JOINS = ("rows", "columns")
WILDCARD = re.compile(r"[*?[]")


class Patterns:
    """The values of one option. Each is a name, a group above that name, or a glob."""

    def __init__(self, flag: str, given: str | Iterable[str] | None) -> None:
        self.flag = flag
        given = () if given is None else given
        texts = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        if not all(isinstance(text, str) for text in texts):
            raise ConfigError(f"{flag.lstrip('-')} is a name or a list of names, not {given!r}.")
        self._patterns = [composed(text).strip("/") for text in texts]
        self._used: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._patterns)

    def position(self, name: str) -> int | None:
        """Which pattern is the first to match."""
        matching = [pattern for pattern in self._patterns if _matches(pattern, composed(name))]
        self._used.update(matching)
        return self._patterns.index(matching[0]) if matching else None

    def __contains__(self, name: str) -> bool:
        return self.position(name) is not None

    def matches(self, name: str) -> bool:
        """As `in`, for a name that is not on offer: no pattern counts as used."""
        return any(_matches(pattern, composed(name)) for pattern in self._patterns)

    def reaches(self, group: str) -> bool:
        """Whether a pattern could match something in this group."""
        inside = f"{composed(group)}/".lstrip("/")
        starts = (WILDCARD.split(f"{pattern}/")[0] for pattern in self._patterns)
        return any(start.startswith(inside) or inside.startswith(start) for start in starts)

    def names(self, name: str) -> bool:
        """Whether a pattern is this very name, and not a glob or a group above it."""
        return composed(name) in self._patterns

    def require_used(self, names: Iterable[str]) -> None:
        if unused := [pattern for pattern in self._patterns if pattern not in self._used]:
            raise ConfigError(f"{self.flag} {listing(unused)} matches nothing. There are: {listing(names)}.")


@dataclass
class Options:
    select: Patterns
    skip: Patterns
    vary: Patterns
    mask: Patterns
    types: Mapping[str, str]
    group: str
    logs: bool | str
    row_axis: str | None
    join: str | None
    declared: Mapping[str, str] = field(default_factory=dict)
    """The types of the attributes that the config declares."""
    raw: bool = False
    pandas: bool = False
    """Name the columns of pandas' tables, rather than keep their blocks."""
    split: str | None = None
    shuffle: int | None = None
    check: bool = False
    on_error: str = "refuse"
    separator: str | None = None
    header: int | None = None
    decimal: str | None = None
    encoding: str | None = None
    seen: dict[str, None] = field(default_factory=dict)
    """Every name that was offered, in order."""

    def wants(self, name: str) -> bool:
        self.seen[name] = None
        selected, skipped = not self.select or name in self.select, name in self.skip
        return selected and not skipped


def composed(name: str) -> str:
    """One spelling for a name: macOS writes é as two characters, and other systems as one."""
    return unicodedata.normalize("NFC", name)


def check_choice(option: str, given: object, choices: Sequence[object]) -> None:
    if given not in choices:
        raise ConfigError(f"{option} is one of {', '.join(map(repr, choices))}, not {given!r}.")


def flags(flag: str, values: Iterable[str], limit: int = 20) -> str:
    """Options as they can be pasted into a shell."""
    given = list(values)
    quoted = (shlex.quote(value) if value.isprintable() else repr(value) for value in given[:limit])
    return " ".join(f"{flag} {value}" for value in quoted) + (" ..." if len(given) > limit else "")


def _matches(pattern: str, name: str) -> bool:
    while name:
        if name == pattern or fnmatchcase(name, pattern):
            return True
        name = name.rpartition("/")[0]
    return False
