"""What the user asked an import to take, and how."""

import glob
import re
import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from objds.errors import ConfigError
from objds.names import closest, composed, covers, listing, with_groups

LOG_UNITS = ("file", "group", "axis")
ROW_AXES = ("first", "last")
JOINS = ("rows", "columns")
WILDCARD = re.compile(r"[*?[]")


class Patterns:
    """The values of one option, under the rule of `objds.names`, for names that come to light one by one."""

    def __init__(self, flag: str, given: str | Iterable[str] | None) -> None:
        self.flag = flag
        given = () if given is None else given
        texts = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        if not all(isinstance(text, str) for text in texts):
            raise ConfigError(f"{flag.lstrip('-')} is a name or a list of names, not {given!r}.")
        self._patterns = [composed(text).strip("/") for text in texts]
        self._globs = {pattern for pattern in self._patterns if WILDCARD.search(pattern)}
        """The patterns that are taken as globs, since no name has equalled them."""
        self._globbed: dict[str, str] = {}
        """By glob, a name that it has matched."""
        self._used: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._patterns)

    def __iter__(self) -> Iterator[str]:
        return iter(self._patterns)

    def offer(self, names: Iterable[str]) -> None:
        """Tell of names before asking about their neighbours, so that a pattern which spells one is no glob."""
        for name in names if self._globs else ():
            for pattern in self._globs.intersection(with_groups(composed(name))):
                if pattern in self._globbed:
                    raise ConfigError(
                        f"{self.flag} {pattern!r} is a name, but was taken for a glob that matches "
                        f"{self._globbed[pattern]!r}. For the name, write it as {shlex.quote(glob.escape(pattern))}"
                    )
                self._globs.remove(pattern)

    def position(self, name: str) -> int | None:
        """Which pattern is the first to match."""
        matching = self._covering(name)
        self._used.update(matching)
        return self._patterns.index(matching[0]) if matching else None

    def __contains__(self, name: str) -> bool:
        return self.position(name) is not None

    def matches(self, name: str) -> bool:
        """Like `in`, but for a name that can't be imported, so the matching pattern doesn't count as used."""
        return bool(self._covering(name))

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

    def _covering(self, name: str) -> list[str]:
        self.offer([name])
        found = [pattern for pattern in self._patterns if covers(pattern, name, pattern not in self._globs)]
        self._globbed |= dict.fromkeys(self._globs.intersection(found), name)
        return found


class TypeOverrides(Patterns):
    """The values of --type."""

    def __init__(self, given: Mapping[str, str]) -> None:
        super().__init__("--type", given)
        self._types = dict(zip(self, given.values(), strict=True))

    def get(self, name: str) -> str | None:
        matching = self._covering(name)
        return self._types[closest(matching, name)] if matching else None


@dataclass
class ImportOptions:
    select: Patterns
    skip: Patterns
    vary: Patterns
    mask: Patterns
    types: TypeOverrides
    group: str
    logs: bool | str
    row_axis: str | None
    join: str | None
    declared: Mapping[str, str] = field(default_factory=dict)
    """The types of the attributes that the config declares."""
    raw: bool = False
    format: str | None = None
    """As it was given, which may be an alias."""
    split: str | None = None
    subset: str | None = None
    shuffle: int | None = None
    again: bool = False
    sel: Mapping[str, Any] = field(default_factory=dict)
    log_by: str | None = None
    log_by_file: bool = False
    check: bool = False
    gop: int | None = None
    on_error: str = "refuse"
    separator: str | None = None
    quote: str | None = None
    header: int | None = None
    decimal: str | None = None
    encoding: str | None = None
    seen: dict[str, None] = field(default_factory=dict)
    """Every name that was offered, in order."""

    def offer(self, names: Collection[str]) -> None:
        """See `Patterns.offer`."""
        for patterns in (self.select, self.skip, self.vary, self.mask, self.types):
            patterns.offer(names)

    def wants(self, name: str) -> bool:
        self.seen[name] = None
        selected, skipped = not self.select or name in self.select, name in self.skip
        return selected and not skipped


def check_choice(option: str, given: object, choices: Sequence[object]) -> None:
    if given not in choices:
        raise ConfigError(f"{option} is one of {', '.join(map(repr, choices))}, not {given!r}.")


def flags(flag: str, values: Iterable[str], limit: int = 20) -> str:
    """Options as they can be pasted into a shell."""
    given = list(values)
    quoted = (shlex.quote(value) if value.isprintable() else repr(value) for value in given[:limit])
    return " ".join(f"{flag} {value}" for value in quoted) + (" ..." if len(given) > limit else "")
