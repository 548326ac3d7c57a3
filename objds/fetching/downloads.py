"""A part on its way into a copy: one transfer, and further ones while something holds it up."""

import math
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial

from objds.cache.lease import Outcome
from objds.fetching.batches import Batches, Job
from objds.fetching.copies import Copies, Steps
from objds.fetching.parts import Part, no_rows_of, whole_part
from objds.locks import reading_lock
from objds.store.transfers import Transfers

NOW = -1.0
"""The priority of what a read is waiting for. A planner's is the step that needs the part."""
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS, _HURRIED_PAUSE_SECONDS = 0.05, 2.0, 0.005
_CHORES_AT_ONCE = 8


class Downloads:
    """Those of one reader. Whoever asks for the same part shares its transfer.

    Beginning and finishing a partial copy are *chores*. They have a queue of their own, since they move few bytes.
    """

    def __init__(self, copies: Copies, transfers: Transfers) -> None:
        self.copies, self._values = copies, Batches(transfers, copies.blocks)
        self._chores = Batches(
            copies.shards.store.traffic.downloads(_CHORES_AT_ONCE), copies.blocks, self._submit_ready
        )
        self._under_way: weakref.WeakValueDictionary[Part, Future[Outcome]] = weakref.WeakValueDictionary()
        self._ready: list[Job] = []
        """Those whose copy has just been begun."""
        self._lock, self._closed = reading_lock(crowded=True), False

    def submit(self, parts: Sequence[tuple[Part, float]], urgent: bool) -> "list[Future[Outcome]]":
        """Each comes with its priority."""
        copies, futures, values, chores, parked = self.copies, [], list[Job](), list[Job](), []
        with self._lock:
            for part, priority in parts:
                needs_copy = not (copies.mapped.is_mapped[part.shard] or copies.goes_alone(part))
                jobs = list[Job]() if needs_copy else values
                futures.append(self._future_of(part, priority, urgent, jobs))
                if needs_copy and jobs and part.arrays:
                    parked.append(
                        (self._future_of(no_rows_of(part.shard), priority, urgent, chores), jobs[0])
                    )
                elif needs_copy:
                    chores += jobs
        for begun, job in parked:
            begun.add_done_callback(partial(self._unpark, job))
        self._chores.submit(chores)
        self._values.submit(values)
        if any(begun.done() for begun, _ in parked):
            self._submit_ready()
        return futures

    def abandon(self) -> None:
        """Start no more of them. Safe in a finaliser, since it takes no lock."""
        self._closed = True

    def _future_of(self, part: Part, priority: float, urgent: bool, new_jobs: list[Job]) -> "Future[Outcome]":
        future = self._under_way.get(part)
        if future is None or future.done():
            future, copies = Future(), self.copies
            self._under_way[part] = future
            steps = self._bring(part, urgent)
            new_jobs.append(Job(priority, copies.memory_for(part), copies.goes_alone(part), steps, future))
        return future

    def _unpark(self, job: Job, begun: "Future[Outcome]") -> None:
        if begun.cancelled() or (not begun.exception() and begun.result() is Outcome.READY):
            self._ready.append(job)
        elif job.future.set_running_or_notify_cancel():
            if error := begun.exception():
                job.future.set_exception(error)
            else:
                job.future.set_result(begun.result())

    def _submit_ready(self) -> None:
        with self._lock:
            jobs = [self._ready.pop() for _ in range(len(self._ready))]
        self._values.submit(jobs[::-1])

    def _bring(self, part: Part, urgent: bool) -> Steps[Outcome]:
        copies = self.copies
        if self._closed:
            return Outcome.NO_ROOM
        outcome = Outcome.READY if copies.has(part) else (yield from copies.bring(part, urgent))
        if (
            outcome is Outcome.READY
            and (margin := (yield from copies.margin_of(part)))
            and not copies.has(margin)
        ):
            outcome = yield from copies.bring(margin, urgent)
        cells = copies.mapped.cells.get(part.shard)
        if not part.is_whole and cells is not None and cells.is_full and copies.makes_whole:
            chores = list[Job]()
            with self._lock:
                self._future_of(whole_part(copies.shards, part.shard), math.inf, urgent, chores)
            self._chores.submit(chores)
        return outcome

    def begin(
        self, parts: Sequence[tuple[Part, float]], urgent: bool, wake: Callable[[int], object] = id
    ) -> list["Download"]:
        """`wake` is called with a part's place among these, on any thread, when an attempt at it has ended."""
        downloads = [Download(self, *one, urgent, partial(wake, place)) for place, one in enumerate(parts)]
        lacking = [place for place, one in enumerate(downloads) if not one.is_over]
        for place, future in zip(
            lacking, self.submit([parts[place] for place in lacking], urgent), strict=True
        ):
            downloads[place].follow(future)
        return downloads


class Download:
    """One caller's wish for a part. It is tried again only while that caller polls."""

    def __init__(
        self,
        downloads: Downloads,
        part: Part,
        priority: float,
        urgent: bool,
        wake: Callable[..., object] = id,
    ) -> None:
        self.part, self._downloads, self._priority, self._urgent, self._wake = (
            part,
            downloads,
            priority,
            urgent,
            wake,
        )
        self.result: Outcome | BaseException | None = Outcome.READY if downloads.copies.has(part) else None
        """That of the latest attempt that has ended."""
        self.since = self._ended = time.monotonic()
        """When the attempts began to end that way."""
        self._pause = _FIRST_PAUSE_SECONDS
        self._future: Future[Outcome] | None = None

    @property
    def is_over(self) -> bool:
        return self.result is Outcome.READY or isinstance(self.result, BaseException)

    @property
    def is_under_way(self) -> bool:
        return self._future is not None

    def poll(self, hurried: bool = False) -> bool:
        """Whether it is over. `hurried` says that someone is waiting for it."""
        future = self._future
        if future is not None and future.done():
            result = Outcome.BUSY if future.cancelled() else future.exception() or future.result()
            self._future, self._ended = None, time.monotonic()
            if result is not self.result:
                self.result, self.since = result, self._ended
        if self.is_over:
            return True
        pause = _HURRIED_PAUSE_SECONDS if hurried else self._pause
        if self._future is None and time.monotonic() >= self._ended + pause:
            self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
            if self._downloads.copies.has(self.part):
                self.result = Outcome.READY
                return True
            self.follow(*self._downloads.submit([(self.part, self._priority)], self._urgent))
        return False

    def wait(self, seconds: float) -> None:
        """Until a hurried `poll` may have news."""
        if (future := self._future) is not None:
            wait([future], seconds)
        elif not self.is_over:
            time.sleep(_HURRIED_PAUSE_SECONDS)

    def held_up_for(self, outcome: Outcome) -> float:
        """For how many seconds its attempts have ended that way."""
        return max(self._ended - self.since, 1e-9) if self.result is outcome else 0.0

    def cancel(self) -> None:
        if self._future is not None:
            self._future.cancel()

    def follow(self, future: "Future[Outcome]") -> None:
        self._future, wake = future, self._wake
        future.add_done_callback(lambda _: wake())
