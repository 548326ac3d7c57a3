"""An empty object by which a reader asks that one checkpoint isn't freed yet.

A reader stores its hold and then looks for newer commits; whoever frees commits and then looks for holds. So
one of the two always sees the other.
"""

import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from objds.errors import ObjdsError, StoreError, UnavailableError
from objds.format import keys
from objds.store import ObjectInfo, Store
from objds.threads import each

_ATTEMPT = "f" * 32
_PER_VERSION = 10**8
_WORKERS = 8
_RENEW_SECONDS = 60.0
_EXPIRY_SECONDS = 20 * 60.0  # Above the clock skew that S3 accepts.


def held_version(key: str) -> int | None:
    """The version that a hold's key names, or None for any other object."""
    is_hold = keys.attempt_of(key) == _ATTEMPT and keys.FILE_KEY.fullmatch(key)
    return int(key.rpartition("-")[2]) // _PER_VERSION if is_hold else None


def has_expired(hold: ObjectInfo) -> bool:
    return time.time() - hold.modified > _EXPIRY_SECONDS


@contextmanager
def hold(store: Store, *versions: int) -> Iterator[None]:
    """Keep a hold stored for the length of the block. It does nothing for a reader that may not write."""
    own = secrets.randbelow(_PER_VERSION)
    held = [keys.file_key(_ATTEMPT, version * _PER_VERSION + own) for version in versions]
    ended, renewing = threading.Event(), threading.Lock()

    def put() -> None:
        list(each(lambda key: store.put(key, [b""]), held, _WORKERS))

    def renew() -> None:
        while not ended.wait(_RENEW_SECONDS):
            with renewing, suppress(ObjdsError):
                if not ended.is_set():
                    put()

    try:
        put()
    except UnavailableError:
        raise
    except StoreError:
        ended.set()
    if ended.is_set():
        yield
        return
    threading.Thread(target=renew, name="objds-hold", daemon=True).start()
    is_reachable = True
    try:
        yield
    except (UnavailableError, KeyboardInterrupt):
        is_reachable = False  # The hold expires by itself, so nobody waits out another timeout.
        raise
    finally:
        ended.set()
        if is_reachable:
            with renewing, suppress(ObjdsError):
                store.delete(held)
