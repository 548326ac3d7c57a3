"""Deleting begins with a commit, for which a full disk has no room."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from objds.store import ObjectInfo, Store
from objds.store.folder import DiskFullError

T = TypeVar("T")


def making_room(
    store: Store, commit: Callable[[], T], doomed: Callable[[], Sequence[ObjectInfo]]
) -> tuple[T, list[ObjectInfo]]:
    """While the commit doesn't fit, delete ahead of it the first few of the objects that it dooms. Gives those too."""
    deleted: list[ObjectInfo] = []
    while True:
        try:
            return commit(), deleted
        except DiskFullError:
            if not (some := doomed()[: len(deleted) + 1]):
                raise
            store.delete([one.key for one in some])
            deleted += some
