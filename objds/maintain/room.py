"""Deleting begins with a commit, for which a full disk has no room."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from objds.store import ObjectInfo, Store
from objds.store.folder import DiskFullError

T = TypeVar("T")


def making_room(
    store: Store, commit: Callable[[], T], doomed: Callable[[], Sequence[ObjectInfo]]
) -> tuple[T, list[ObjectInfo]]:
    """Commit on a full disk, by first deleting a few of the objects that the commit frees. Returns those too."""
    deleted: list[ObjectInfo] = []
    while True:
        try:
            return commit(), deleted
        except DiskFullError:
            if not (some := doomed()[: len(deleted) + 1]):
                raise
            store.delete([one.key for one in some])
            deleted += some
