"""The width of a queue of transfers: how many run at once."""

import math
import time
from collections import defaultdict
from dataclasses import dataclass

_HEADROOM = 2.0
_FEWEST_SAMPLES = 4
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

    def for_size(self, size: int) -> int:
        """The width for transfers of `size` bytes; 0 if that isn't known."""
        return self.now

    def note_transfer(self, size: int, began: float, ended: float, in_flight: int) -> None:
        """A transfer, one of `in_flight`, has moved `size` bytes."""


@dataclass
class _Tally:
    """A round's transfers of about one size. Only those that began in it are timed: others ran at another width."""

    moved: int = 0
    timed: int = 0
    timed_bytes: int = 0
    seconds: float = 0.0


class MeasuredWidth(Width):
    """Twice the transfers that the measured throughput needs, as in TCP's BBR.

    That need is the throughput over the best rate that a transfer of the same size has had. While the link has
    room, throughput grows with the width, and so the width doubles each round. Once it is full, more transfers only
    slow each other. Small transfers mostly wait for the first byte, so `least_bytes` of them may always run.
    """

    def __init__(self, least: int, most: int, throttle: Throttle, least_bytes: int = 0) -> None:
        super().__init__(least, throttle)
        self._least, self.most, self._least_bytes = least, most, least_bytes
        self._best_rates: dict[int, float] = {}
        self._measured_at = self._last_end = -math.inf
        self._in_flight = 1
        self._start_round(-math.inf)

    def for_size(self, size: int) -> int:
        small = min(self._least_bytes // size, self.most) if size else 0
        return max(self.now, round(small * self._throttle.share))

    def note_transfer(self, size: int, began: float, ended: float, in_flight: int) -> None:
        if began > self._last_end + _SHORTEST_ROUND_SECONDS:  # A pause says nothing about the link.
            self._start_round(began)
            self._timed_from -= _SHORTEST_ROUND_SECONDS  # The first to end may not have begun first.
        self._last_end, self._in_flight = ended, max(self._in_flight, in_flight)
        tally = self._tallies[size.bit_length()]
        tally.moved += size
        if ended > began > self._timed_from:
            tally.timed += 1
            tally.timed_bytes += size
            tally.seconds += ended - began
        is_full = sum(one.timed for one in self._tallies.values()) >= self._in_flight
        if is_full and ended - self._began >= _SHORTEST_ROUND_SECONDS:
            self._end_round(ended)

    def _start_round(self, now: float) -> None:
        self._began = self._timed_from = now
        self._tallies = defaultdict[int, _Tally](_Tally)
        self._in_flight = 1

    def _end_round(self, now: float) -> None:
        if not self._best_rates:
            self._measured_at = now
        at_best = timed_at_best = seconds = 0.0
        for size_class, tally in self._tallies.items():
            best = self._best_rates.get(size_class, 0.0)
            if tally.timed >= (_FEWEST_SAMPLES if best else 1):
                best = self._best_rates[size_class] = max(best, tally.timed_bytes / tally.seconds)
            if best:
                at_best += tally.moved / best
                timed_at_best += tally.timed_bytes / best
                seconds += tally.seconds
        # The first is too high where places stood idle, and the second where transfers end in waves.
        needed = min(self._in_flight * timed_at_best / seconds, at_best / (now - self._began))
        headroom = _HEADROOM
        if now > self._measured_at + _REMEASURE_SECONDS:
            # Links change. A round just below the need shows again what one transfer can do.
            self._best_rates, headroom = {}, _DIP
        self._wanted = min(max(headroom * needed, self._least), self.most)
        self._start_round(now)
