"""Runs small jobs several to a transfer. With a thread each, they would keep the training loop from the GIL."""

import heapq
import itertools
import math
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from objds.cache.lease import Outcome
from objds.errors import UnavailableError
from objds.fetching.blocks import Blocks
from objds.fetching.copies import Request, Steps
from objds.fetching.parts import Part
from objds.locks import reading_lock
from objds.store.transfers import Transfers

_TRANSFER_BYTES, _MOST_JOBS_A_TRANSFER = 2**20, 8
# Each job takes a connection or two. Past the process's share of those, a transfer's requests would go one by one.
_MOST_SMALL_TRANSFERS = 14


class Job:
    """One attempt to fetch a part. It is not a Future: thousands wait at once, and would keep the GC busy."""

    __slots__ = (
        "_followers",
        "_is_taken",
        "_lock",
        "is_alone",
        "memory",
        "part",
        "priority",
        "result",
        "steps",
    )

    def __init__(
        self,
        part: Part,
        priority: float,
        memory: int,
        is_alone: bool,
        steps: Steps[Outcome],
        lock: threading.RLock,
    ) -> None:
        self.part, self.priority, self.memory, self.is_alone = part, priority, memory, is_alone
        self.steps, self._lock, self._is_taken = steps, lock, False
        self.result: Outcome | BaseException | None = None
        self._followers: tuple[Callable[[Job], object], ...] = ()

    @property
    def weight(self) -> int:
        return max(self.memory, _TRANSFER_BYTES // _MOST_JOBS_A_TRANSFER)

    def take(self) -> bool:
        """Claim the job, and return whether this caller got it and so must end it."""
        with self._lock:
            was_taken, self._is_taken = self._is_taken, True
        return not was_taken

    def end(self, result: Outcome | BaseException) -> None:
        with self._lock:
            self.result, followers, self._followers = result, self._followers, ()
        for follower in followers:
            follower(self)

    def when_ended(self, follower: Callable[["Job"], object]) -> None:
        with self._lock:
            if self.result is None:
                self._followers += (follower,)
                return
        follower(self)


class Batches:
    def __init__(
        self,
        transfers: Transfers,
        blocks: Blocks,
        after_each: Callable[[], object] = int,
        ahead: "Batches | None" = None,
    ) -> None:
        """Small jobs wait for the more urgent ones of `ahead`, which must call `submit` after each transfer."""
        self._transfers, self._blocks, self._after_each, self._ahead = transfers, blocks, after_each, ahead
        self._small: list[tuple[float, int, Job]] = []
        self._arrivals, self._lock = itertools.count(), reading_lock(crowded=True)
        self._weight = self._waiting_turns = self._running_turns = 0
        """That of the small jobs, and the transfers for them that wait for a place, or have one."""
        self._waiting_jobs = 0

    @property
    def has_waiting(self) -> bool:
        """Whether some job has not started yet."""
        return self._waiting_jobs > 0

    def submit(self, jobs: Sequence[Job]) -> None:
        """Queue jobs. A transfer that starts takes the small jobs with the lowest priority numbers."""
        turns: list[tuple[Callable[[], None], int, float]] = []
        with self._lock:
            self._waiting_jobs += len(jobs)
            for job in sorted(jobs, key=lambda job: job.priority):
                if job.is_alone or 2 * job.memory > _TRANSFER_BYTES:
                    turns.append((partial(self._run, [job]), job.memory, job.priority))
                else:
                    heapq.heappush(self._small, (job.priority, next(self._arrivals), job))
                    self._weight += job.weight
            while (
                self._has_due()
                and self._waiting_turns * _TRANSFER_BYTES < self._weight
                and self._waiting_turns + self._running_turns < _MOST_SMALL_TRANSFERS
            ):
                self._waiting_turns += 1
                turns.append((self._run_small, _TRANSFER_BYTES, self._small[0][0]))
        for turn in turns:
            self._transfers.submit(*turn)

    @property
    def first_waiting(self) -> float:
        """The lowest priority number among the small jobs that haven't started."""
        first = self._small[:1]  # A copy, since another queue asks without the lock.
        return first[0][0] if first else math.inf

    def _has_due(self) -> bool:
        return bool(self._small) and (self._ahead is None or self._small[0][0] <= self._ahead.first_waiting)

    def _run_small(self) -> None:
        jobs, weight = [], 0
        with self._lock:
            while self._has_due() and weight < _TRANSFER_BYTES:
                jobs.append(heapq.heappop(self._small)[2])
                weight += jobs[-1].weight
            self._weight -= weight
            self._waiting_turns, self._running_turns = self._waiting_turns - 1, self._running_turns + 1
        try:
            self._run(jobs)
        finally:
            with self._lock:
                self._running_turns -= 1
            self.submit(())

    def _run(self, jobs: list[Job]) -> None:
        """Run the jobs' requests in rounds.

        Block tables come first, since jobs that wait for one ask for values next.
        """
        with self._lock:
            self._waiting_jobs -= len(jobs)
        requests: dict[Job, Request] = {}
        replies: dict[Job, Any] = {job: None for job in jobs if job.take()}
        with self._blocks.filling():
            while replies:
                for job, reply in replies.items():
                    try:
                        requests[job] = (
                            job.steps.throw(reply) if isinstance(reply, Exception) else job.steps.send(reply)
                        )
                    except StopIteration as end:
                        job.end(end.value)
                    except Exception as error:
                        job.end(error)
                due = [job for job, request in requests.items() if not request.stretches] or list(requests)
                replies = dict(zip(due, self._replies([requests.pop(job) for job in due]), strict=True))
        self._after_each()

    def _replies(self, requests: list[Request]) -> list[Any]:
        """Send the requests, and return each one's reply or error."""
        try:
            if not any(one.stretches for one in requests):
                tables = self._blocks.tables(one.shard for one in requests)
                return [tables[one.shard] for one in requests]
            wanted = [
                (array, [(shard, start, stop)]) for shard, some in requests for array, start, stop in some
            ]
            fetched = iter(self._blocks.stretches(wanted))
            return [list(itertools.islice(fetched, len(one.stretches))) for one in requests]
        except Exception as error:
            if len(requests) == 1 or isinstance(error, UnavailableError):
                return [error] * len(requests)
        return [reply for one in requests for reply in self._replies([one])]
