"""What a refusal that came through an SDK means, and how to tell the user."""

import enum
from collections.abc import Mapping

from objds.store.outages import printable
from objds.store.retry import asked_wait, is_passing, is_throttling


class Reason(enum.Enum):
    PASSING = enum.auto()
    NO_OBJECT = enum.auto()
    NO_BUCKET = enum.auto()
    TAKEN = enum.auto()
    PAST_THE_END = enum.auto()
    ARCHIVED = enum.auto()
    WRONG_KEYS = enum.auto()
    DENIED = enum.auto()
    OTHER = enum.auto()


_BY_STATUS = {
    401: Reason.WRONG_KEYS,
    403: Reason.DENIED,
    404: Reason.NO_OBJECT,
    407: Reason.DENIED,
    412: Reason.TAKEN,
    416: Reason.PAST_THE_END,
}


class Refusal(Exception):
    """An error reply. The SDK's own message is left out: it quotes the URL, which may hold a token."""

    def __init__(self, status: int, headers: Mapping[str, str], detail: str, reason: Reason | None) -> None:
        super().__init__(f"HTTP {status} {printable(detail)}".strip())
        self.reason = reason or (
            Reason.PASSING if is_passing(status) else _BY_STATUS.get(status, Reason.OTHER)
        )
        self.throttling = is_throttling(status)
        self.retry_after = asked_wait(headers.get("Retry-After", ""))
