"""When a read's reply is so late that it is worth asking again."""

import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import TypeVar

from objds.threads import DaemonPool

T = TypeVar("T")

_KEPT_WAITS = 512
_FEWEST_WAITS = 48
_REFRESH_EVERY = 16
_REPEATS_PER_REQUEST = 0.08
_MOST_SAVED_REPEATS = 32
_WARY_REQUESTS = 4096
_RESERVED_REPEATS = 4
_WARY_SECONDS = 0.01
_CALM_FACTOR, _CALM_SECONDS = 3.0, 0.5
_SILENT_FACTOR, _SILENT_SECONDS = 12.0, 2.0
_THREADS = 512


class Lateness:
    """Follows the times to a server's first byte. Threads share it without a lock: a lost count does no harm.

    A reply is late after three times the 95th percentile, and half a second at least. Once a repeat has overtaken
    its original, the server is known to stall, and for the next few thousand requests a reply is late at that
    percentile. Repeats never exceed 8% of the requests, and the last few are kept for very late ones.
    """

    def __init__(self) -> None:
        self._waits: deque[float] = deque(maxlen=_KEPT_WAITS)
        self._usual = math.inf
        self._replies = self._wary_until = 0
        self._allowance = 0.0
        self._pool = DaemonPool(_THREADS, "requests")

    @property
    def seconds(self) -> float:
        """After which a reply is late. Infinite until enough have come, and while no repeat is allowed."""
        if self._allowance < 1:
            return math.inf
        if self._replies < self._wary_until and self._allowance > _RESERVED_REPEATS:
            return max(self._usual, _WARY_SECONDS)
        return max(_CALM_FACTOR * self._usual, _CALM_SECONDS)

    @property
    def body_seconds(self) -> float:
        """Of silence, after which a body that has begun is given up. Infinite until enough replies have come."""
        return max(_SILENT_FACTOR * self._usual, _SILENT_SECONDS)

    def note_reply(self, waited: float, is_repeat: bool) -> None:
        self._waits.append(waited)
        self._replies += 1
        self._allowance = min(self._allowance + _REPEATS_PER_REQUEST, _MOST_SAVED_REPEATS)
        if is_repeat:
            self._wary_until = self._replies + _WARY_REQUESTS
        if self._replies >= _FEWEST_WAITS and not self._replies % _REFRESH_EVERY:
            waits = sorted(self._waits)
            self._usual = waits[len(waits) * 95 // 100]

    def note_repeat(self) -> None:
        self._allowance -= 1

    def first_reply(self, ask: Callable[[], T], discard: Callable[[T], object]) -> T:
        """For a client that blocks: `ask` returns once a reply has begun. If it is late, a second call races it."""
        late, asked = self.seconds, [time.monotonic()]
        if late == math.inf:
            reply = ask()
            self.note_reply(time.monotonic() - asked[0], False)
            return reply

        def discard_when_done(future: Future[T]) -> None:
            if future.exception() is None:
                discard(future.result())

        calls, winner = [self._pool.submit(ask)], None
        try:
            if not wait(calls, late).done and self.seconds < math.inf:
                self.note_repeat()
                asked.append(time.monotonic())
                calls.append(self._pool.submit(ask))
            while not wait(calls, 0.5, FIRST_COMPLETED).done:
                pass  # `ask` has a deadline of its own.
            place, winner = next((place, call) for place, call in enumerate(calls) if call.done())
            reply = winner.result()
            self.note_reply(time.monotonic() - asked[place], place > 0)
            return reply
        finally:
            for call in calls:
                if call is not winner:
                    call.add_done_callback(discard_when_done)
