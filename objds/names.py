"""Names as users give them, and as messages show them.

One rule holds wherever attributes are chosen: a pattern is a name, a group above names, or a glob. A pattern that
is a name or a group is never also a glob.
"""

import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import TypeVar

from objds.errors import UnknownNameError

Value = TypeVar("Value")


def composed(name: str) -> str:
    """A name in composed Unicode form: macOS writes é as two characters, and other systems as one."""
    return unicodedata.normalize("NFC", name)


def with_groups(name: str) -> Iterator[str]:
    """A name and its parent groups: `a/b/c`, `a/b` and `a`."""
    while name:
        yield name
        name = name.rpartition("/")[0]


def covers(pattern: str, name: str, exact: bool) -> bool:
    """Whether a pattern stands for a name. It is `exact` if it is some name or group, and else a glob."""
    pattern = composed(pattern).strip("/")
    return any(one == pattern if exact else fnmatchcase(one, pattern) for one in with_groups(composed(name)))


def closest(patterns: Sequence[str], name: str) -> str:
    """Of the patterns that cover a name, the one that decides: the name, its nearest group, or the first glob."""
    spelled = {composed(pattern).strip("/"): pattern for pattern in patterns}
    return next((spelled[one] for one in with_groups(composed(name)) if one in spelled), patterns[0])


def matching(option: str, pattern: str, names: Collection[str]) -> list[str]:
    """The names that one value of an option stands for, in their own order."""
    if isinstance(pattern, str) and pattern in names:
        return [pattern]
    for exact in (True, False) if isinstance(pattern, str) else ():
        if found := [name for name in names if covers(pattern, name, exact)]:
            return found
    raise UnknownNameError(f"{option} names {pattern!r}, and the dataset has only {list(names)}.")


def chosen(option: str, patterns: Iterable[str], names: Collection[str]) -> list[str]:
    """The names that a list such as `columns=` stands for: in the patterns' order, and each once."""
    return list(dict.fromkeys(name for pattern in patterns for name in matching(option, pattern, names)))


def assigned(option: str, values: Mapping[str, Value], names: Collection[str]) -> dict[str, Value]:
    """Each name's value in a dict keyed by patterns, such as `decode=`."""
    covering: dict[str, list[str]] = {}
    for pattern in values:
        for name in matching(option, pattern, names):
            covering.setdefault(name, []).append(pattern)
    return {name: values[closest(patterns, name)] for name, patterns in covering.items()}


def listing(names: Iterable[object], limit: int = 20) -> str:
    given = list(names)
    more = f" and {len(given) - limit:,} more" if len(given) > limit else ""
    return ", ".join(map(repr, given[:limit])) + more
