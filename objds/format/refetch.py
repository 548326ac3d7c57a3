"""Tells damage in the store from damage on the way: what fails its check is fetched again before it is blamed."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

from objds.errors import FormatError, IntegrityError, NotFoundError
from objds.store import ObjectInfo, Store

FETCHES = 3

# A changed bit can also make a commit seem to be of a later format.
_FAILED_CHECKS = (IntegrityError, FormatError)

_Request = TypeVar("_Request")
_Reply = TypeVar("_Reply")
_Checked = TypeVar("_Checked")


def with_refetch(fetch_and_check: Callable[[], _Checked], fetches: int = FETCHES) -> _Checked:
    """The first result that passes its check, or else the last error. Each call must start afresh."""
    for _ in range(fetches - 1):
        with suppress(*_FAILED_CHECKS):
            return fetch_and_check()
    return fetch_and_check()


def checked_replies(
    requests: Sequence[_Request],
    fetch: Callable[[Sequence[_Request]], Sequence[_Reply]],
    check: Callable[[_Request, _Reply], _Checked],
) -> Iterator[_Checked]:
    """`check(request, reply)` for each request in turn. All are fetched together, and a bad one again alone."""

    def again(request: _Request) -> _Checked:
        return with_refetch(lambda: check(request, fetch([request])[0]), FETCHES - 1)

    for request, reply in zip(requests, with_refetch(lambda: fetch(requests)), strict=True):
        try:
            checked = check(request, reply)
        except _FAILED_CHECKS:
            checked = again(request)
        yield checked


def holds(store: Store, key: str, expected: bytes) -> bool:
    """Whether an object is exactly these bytes. One reply proves that it is, but not that it isn't."""
    for _ in range(FETCHES):
        with suppress(NotFoundError, IntegrityError):
            if store.get(key, len(expected)) == expected:
                return True
    return False


def exists(store: Store, key: str, size: int | None = None) -> bool:
    replies = (store.stat(key) for _ in range(FETCHES))
    return any(found and size in (None, found.size) for found in replies)


def confirmed_listing(store: Store, folder: str, start_after: str = "") -> list[ObjectInfo]:
    """The objects that two listings agree on, since a listing has no checksum. A third settles differences."""
    first = list(store.objects(folder, start_after))
    # A folder's listing crosses no wire, and no two would agree on a file that is being written.
    if store.in_place or first == (second := list(store.objects(folder, start_after))):
        return first
    listings = first, second, store.objects(folder, start_after)
    votes = Counter(one for listing in listings for one in set(listing))
    return sorted(one for one, count in votes.items() if count > 1)
