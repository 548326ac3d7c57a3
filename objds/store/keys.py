"""What every store asks of a key, and the errors that they share."""

import re

from objds.errors import ConfigError, IntegrityError, NotFoundError, StoreError

_UNSAFE = re.compile(r"(?:^|/)\.{0,2}(?:/|\Z)|[\x00-\x1f\x7f\\\ud800-\udfff]")


def check_key(key: str) -> str:
    """Refuse a key that could name something outside its store, or two things in two stores."""
    if _UNSAFE.search(key):
        raise ConfigError(
            f"{key!r} can't name a stored object: use parts joined by '/', none of them empty, '.' or '..', "
            "without backslashes or control characters."
        )
    return key


class MissingObject(NotFoundError):
    """The bucket or folder is there, as far as is known, and this object is not."""

    url = ""


def missing(url: str) -> MissingObject:
    error = MissingObject(f"{url} does not exist.")
    error.url = url
    return error


def archived(url: str, code: str) -> StoreError:
    return StoreError(
        f"{url} is archived ({code}), and can't be read until it is restored. Restore the dataset's objects "
        "to a tier that is online, wait for that to end, and keep them out of lifecycle rules that archive."
    )


def too_large(url: str, size: int, limit: int) -> IntegrityError:
    return IntegrityError(f"{url} has {size} bytes, over the limit of {limit}. Restore it from a copy.")


def wrong_size(url: str, size: int, expected: int) -> IntegrityError:
    return IntegrityError(f"{url} has {size} bytes, but should have {expected}. Restore it from a copy.")


def too_short(url: str, end: int) -> IntegrityError:
    return IntegrityError(f"{url} ends before byte {end}: it was cut short. Restore it from a copy.")


def check_range(url: str, offset: int, length: int) -> None:
    if offset < 0 or length < 0 or offset + length >= 2**63:
        raise IntegrityError(f"{length} bytes at offset {offset} is no possible part of {url}.")
