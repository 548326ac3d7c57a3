"""Tells damage in the store from damage on the way: what fails its check is fetched again before it is blamed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

from objds.errors import FormatError, IntegrityError

FETCHES = 3

# A changed bit can also make a commit seem to be of a later format.
_FAILED_CHECKS = (IntegrityError, FormatError)

_Request = TypeVar("_Request")
_Checked = TypeVar("_Checked")


def with_refetch(fetch_and_check: Callable[[], _Checked], fetches: int = FETCHES) -> _Checked:
    """The first result that passes its check, or else the last error. Each call must start afresh."""
    for _ in range(fetches - 1):
        with suppress(*_FAILED_CHECKS):
            return fetch_and_check()
    return fetch_and_check()


def checked_replies(
    requests: Sequence[_Request],
    fetch: Callable[[Sequence[_Request]], Sequence[bytes]],
    check: Callable[[_Request, bytes], _Checked],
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
