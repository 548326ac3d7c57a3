"""What one process knows and has under way with one server. All its stores, readers and savers there share it."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from objds.checks import whole_number
from objds.process import PerProcess
from objds.ranks import launcher_variable
from objds.store.network import socket_budget
from objds.store.transfers.lateness import Lateness
from objds.store.transfers.queue import Transfers, current_queue
from objds.store.transfers.width import MeasuredWidth, Throttle, Width

T = TypeVar("T")
R = TypeVar("R")

THREADED_REQUESTS = 32
"""Small requests at once through a client that takes a thread for each."""

# For one process, and for all the ranks of a node.
_FIRST_DOWNLOADS, _FIRST_UPLOADS = (8, 16), (16, 32)
_FIRST_BYTES = 12 * 2**20, 48 * 2**20
_MOST_WIDTH = 128, 512
_MOST_SMALL_REQUESTS = 128, 512
_MOST_MEMORY = 256 * 2**20, 2**30
_SOCKETS_PER_TRANSFER = 2  # A download holds files of the cache open too.


def checked_workers(count: int | None) -> int | None:
    return None if count is None else whole_number("num_worker_threads", count, 1, 256)


class Traffic:
    def __init__(self) -> None:
        ranks = launcher_variable("LOCAL_WORLD_SIZE") or 1

        def share(limits: tuple[int, int]) -> int:
            return max(2, min(limits[0], limits[1] // ranks))

        def measured(name: str, first: tuple[int, int]) -> Transfers:
            most = max(2, min(share(_MOST_WIDTH), socket_budget() // _SOCKETS_PER_TRANSFER))
            width = MeasuredWidth(min(share(first), most), most, self._throttle, share(_FIRST_BYTES))
            return Transfers(name, width, share(_MOST_MEMORY))

        self.lateness, self._throttle = Lateness(), Throttle()
        self._downloads, self._uploads = (
            measured("download", _FIRST_DOWNLOADS),
            measured("upload", _FIRST_UPLOADS),
        )
        # Small requests wait for round trips and not for the link, so they start at their most.
        self.small_requests = Width(share(_MOST_SMALL_REQUESTS), self._throttle)
        threaded = Width(min(THREADED_REQUESTS, self.small_requests.most), self._throttle)
        self._threaded_requests = Transfers("requests", threaded)

    def downloads(self, workers: int | None = None) -> Transfers:
        """The shared queue, which finds its own width; or a new one that is `workers` wide."""
        return Transfers("download", Width(workers, self._throttle)) if workers else self._downloads

    def uploads(self, workers: int | None = None) -> Transfers:
        return Transfers("upload", Width(workers, self._throttle)) if workers else self._uploads

    def on_threads(self, request: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Small requests side by side, through a client that blocks."""
        return list((self._threaded_requests.each if len(items) > 1 else map)(request, items))

    def note_throttling(self, in_flight: int = 1) -> None:
        """The server has asked for fewer requests. The caller had `in_flight` of them under way itself."""
        queue = current_queue()
        self._throttle.note_refusal(in_flight * (queue.width.now if queue else 1))


_by_endpoint: PerProcess[dict[str, Traffic]] = PerProcess()


def traffic_to(endpoint: str) -> Traffic:
    known = _by_endpoint.get(dict)
    return known.get(endpoint) or known.setdefault(endpoint, Traffic())
