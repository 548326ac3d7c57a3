"""When to try again, and when to give up."""

import random
import re
import time

from objds.prefetch import wanted
from objds.store.transfers import is_abandoned

_LONGEST_STALL = 15.0
_FIRST_PAUSE = 0.04
_LONGEST_PAUSE = 2.0

THROTTLING_CODES = frozenset(
    {
        "BandwidthLimitExceeded",
        "EC2ThrottledException",
        "LimitExceededException",
        "PriorRequestNotComplete",
        "ProvisionedThroughputExceededException",
        "RequestLimitExceeded",
        "RequestThrottled",
        "RequestThrottledException",
        "SlowDown",
        "ThrottledException",
        "Throttling",
        "ThrottlingException",
        "TooManyRequestsException",
        "TransactionInProgressException",
    }
)
"""How AWS's services, and servers modelled on them, ask for fewer requests. Some send these with 400 or 403."""

_jitter = random.SystemRandom()  # leaves the user's seeded generator alone, and differs between forks


def is_passing(status: int) -> bool:
    """Whether a request that a bucket refused with this HTTP status may succeed later."""
    return status in (408, 429, 499) or (status >= 500 and status not in (501, 505, 507))


def is_throttling(status: int, code: str = "") -> bool:
    return status in (429, 503) or code in THROTTLING_CODES


def asked_wait(retry_after: str) -> float:
    """The seconds in a Retry-After header. A date counts as none."""
    return float(retry_after) if re.fullmatch("[0-9]{1,6}", retry_after) else 0.0


class Patience:
    """The retry clock of one operation. It runs from the first fault since anything last moved."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.stall = min(max(timeout / 8, min(timeout / 4, 1.0)), _LONGEST_STALL)
        """How long an attempt may stay silent."""
        self.retried = False
        """Whether an earlier attempt may have reached the server."""
        self._full_stall = self.stall
        self._since: float | None = None
        self._pause = _FIRST_PAUSE
        self.renewals = 0
        self.adapted: set[str] = set()
        """The server's demands that this operation has met."""

    def moved(self) -> None:
        self._since = None
        self._pause = _FIRST_PAUSE
        self.stall = self._full_stall
        self.renewals = 0

    def waited(self) -> float:
        return 0.0 if self._since is None else time.monotonic() - self._since

    def pause(self, stalled: bool, at_least: float = 0.0) -> bool:
        """Sleep before the next attempt. False if there is no time for one."""
        self.retried = True
        if self._since is None:
            self._since = time.monotonic() - (self.stall if stalled else 0.0)
        if stalled:
            self._full_stall *= 1.5  # the server may just be slow
        pause = min(self._pause, self.timeout / 10) * _jitter.uniform(0.5, 1.0)
        pause = max(pause, min(at_least, self.timeout / 4))
        self._pause = min(self._pause * 2, _LONGEST_PAUSE)
        left = self.timeout * 0.98 - self.waited() - pause
        if is_abandoned() or not wanted() or left < min(self.timeout / 20, 1.0):
            return False
        time.sleep(pause)
        self.stall = min(self._full_stall, left)
        return True
