"""The width of a queue of transfers: how many run at once."""

import math
import time

_HEADROOM = 1.5
_DIP = 0.85
_SHORTEST_ROUND_SECONDS = 0.05
_REMEASURE_SECONDS = 20.0
_RECOVERY_SECONDS = 2.0
_LEAST_SHARE = 2**-8


class Throttle:
    """The share of their width that a server's transfers may use, given its recent 503s and 429s.

    Each such reply takes about one request out of flight, and the share doubles every two seconds. So a server that
    refuses half of all requests halves the width each round trip, and a stray refusal costs next to nothing.
    """

    def __init__(self) -> None:
        self._share, self._since = 1.0, 0.0

    @property
    def share(self) -> float:
        if self._share == 1:
            return 1.0
        doublings = (time.monotonic() - self._since) / _RECOVERY_SECONDS
        return min(1.0, self._share * math.exp2(min(doublings, 64)))

    def note_refusal(self, in_flight: int) -> None:
        self._share = max(self.share * in_flight / (in_flight + 1), _LEAST_SHARE)
        self._since = time.monotonic()


class Width:
    """A fixed width, less what the server throttles."""

    def __init__(self, wanted: int, throttle: Throttle | None = None) -> None:
        self.most = wanted
        self._wanted: float = wanted
        self._throttle = throttle or Throttle()

    @property
    def now(self) -> int:
        return max(1, round(self._wanted * self._throttle.share))

    def note_transfer(self, size: int, began: float, ended: float) -> None:
        """A transfer has moved `size` bytes."""


class MeasuredWidth(Width):
    """One and a half times the transfers that the measured throughput needs, as in TCP's BBR.

    That need is the total rate over the best rate that one transfer has had. While the link has room, the total
    grows with the width, and so the width grows each round. Once it is full, more transfers only slow each other.
    """

    def __init__(self, least: int, most: int, throttle: Throttle) -> None:
        super().__init__(least, throttle)
        self._least, self.most = least, most
        self._best_rate, self._measured_at = 0.0, -math.inf
        self._last_end = -math.inf
        self._start_round(-math.inf)

    def note_transfer(self, size: int, began: float, ended: float) -> None:
        if began > self._last_end + _SHORTEST_ROUND_SECONDS:  # A pause says nothing about the link.
            self._start_round(began)
            self._counts_from -= (
                _SHORTEST_ROUND_SECONDS  # The first to end may not have been the first to begin.
            )
        self._last_end = ended
        self._moved += size
        # One that began earlier may have run at another width.
        if began > self._counts_from:
            self._count += 1
            self._own_bytes += size
            self._own_seconds += ended - began
        if self._count >= self.now and ended - self._began >= _SHORTEST_ROUND_SECONDS and self._own_seconds:
            self._end_round(ended)

    def _start_round(self, now: float) -> None:
        self._began = self._counts_from = now
        self._moved = self._count = self._own_bytes = 0
        self._own_seconds = 0.0

    def _end_round(self, now: float) -> None:
        if not self._best_rate:
            self._measured_at = now
        rate = self._own_bytes / self._own_seconds
        self._best_rate = max(self._best_rate, rate)
        # The first is too high where places stood idle, and the second where transfers end in waves.
        needed = min(rate * self.now, self._moved / (now - self._began)) / self._best_rate
        headroom = _HEADROOM
        if now > self._measured_at + _REMEASURE_SECONDS:
            # Objects and links change. A round just below the need shows again what one transfer can do.
            self._best_rate, headroom = 0.0, _DIP
        self._wanted = min(max(headroom * needed, self._least), self.most)
        self._start_round(now)
