"""A part on its way into a copy: one transfer, and further ones while something holds it up."""

import threading
import time
from collections.abc import Callable, Sequence
from functools import partial

from objds.cache.lease import Outcome
from objds.fetching.batches import Batches, Job
from objds.fetching.copies import Copies, Steps
from objds.fetching.parts import Part, no_rows_of, whole_part
from objds.locks import reading_lock
from objds.store.transfers import Transfers

NOW = -1.0
"""The priority of a part that a read is waiting for. A planned part's priority is the step that needs it."""
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS, _HURRIED_PAUSE_SECONDS = 0.05, 2.0, 0.005
_BEGUN_AT_ONCE, _FINISHED_AT_ONCE = 8, 4


class Downloads:
    """One reader's downloads. Callers that ask for the same part share its transfer.

    Beginning and finishing a partial copy have queues of their own, since they move few bytes. Values wait
    for more urgent beginnings, or the later parts of begun shards would take the link and the CPU. A full copy serves
    reads before it is finished, so finishing is kept narrow, and waits until no part does.
    """

    def __init__(self, copies: Copies, transfers: Transfers) -> None:
        self.copies, queue_for = copies, copies.shards.store.traffic.downloads
        self._beginnings = Batches(queue_for(_BEGUN_AT_ONCE), copies.blocks, self._submit_ready)
        self._values = Batches(transfers, copies.blocks, self._submit_finishes, ahead=self._beginnings)
        self._finishes = Batches(queue_for(_FINISHED_AT_ONCE), copies.blocks)
        self._under_way: dict[Part, Job] = {}
        self._ready: list[Job] = []
        """The jobs whose partial copy has just been created."""
        self._full: list[Job] = []
        """The jobs that will finish full copies."""
        self._lock, self._closed = reading_lock(crowded=True), False

    def submit(self, parts: Sequence[tuple[Part, float]], urgent: bool) -> list[Job]:
        """Queue a job for each of these parts, at the priority that it comes with."""
        copies, found, values, beginnings, parked = self.copies, [], list[Job](), list[Job](), []
        with self._lock:
            for part, priority in parts:
                needs_copy = not (copies.mapped.is_mapped[part.shard] or copies.goes_alone(part))
                jobs = list[Job]() if needs_copy else values
                found.append(self._job_for(part, priority, urgent, jobs))
                if needs_copy and jobs and part.arrays:
                    parked.append(
                        (self._job_for(no_rows_of(part.shard), priority, urgent, beginnings), jobs[0])
                    )
                elif needs_copy:
                    beginnings += jobs
        for beginning, job in parked:
            beginning.when_ended(partial(self._unpark, job))
        self._beginnings.submit(beginnings)
        self._values.submit(values)
        if any(beginning.result is not None for beginning, _ in parked):
            self._submit_ready()
        return found

    def abandon(self) -> None:
        """Start no more jobs. Safe in a finaliser, since it takes no lock."""
        self._closed = True

    def _job_for(self, part: Part, priority: float, urgent: bool, new_jobs: list[Job]) -> Job:
        job = self._under_way.get(part)
        if job is None or job.result is not None:
            job = self._under_way[part] = self._new_job(part, priority, self._bring(part, urgent))
            job.when_ended(self._forget)
            new_jobs.append(job)
        return job

    def _new_job(self, part: Part, priority: float, steps: Steps[Outcome]) -> Job:
        return Job(
            part, priority, self.copies.memory_for(part), self.copies.goes_alone(part), steps, self._lock
        )

    def _forget(self, job: Job) -> None:
        with self._lock:
            if self._under_way.get(job.part) is job:
                del self._under_way[job.part]

    def _unpark(self, job: Job, beginning: Job) -> None:
        assert beginning.result is not None
        if beginning.result is Outcome.READY:
            self._ready.append(job)
        elif job.take():
            job.end(beginning.result)

    def _submit_ready(self) -> None:
        with self._lock:
            jobs = [self._ready.pop() for _ in range(len(self._ready))]
        self._values.submit(jobs[::-1])
        self._submit_finishes()

    def _submit_finishes(self) -> None:
        if self._full and not self._values.has_waiting:
            with self._lock:
                jobs = [self._full.pop() for _ in range(len(self._full))]
            self._finishes.submit(jobs)

    def _bring(self, part: Part, urgent: bool) -> Steps[Outcome]:
        copies = self.copies
        if self._closed:
            return Outcome.NO_ROOM
        outcome = Outcome.READY if copies.has(part) else (yield from copies.bring(part, urgent))
        if (
            copies.has_margins
            and outcome is Outcome.READY
            and (margin := (yield from copies.margin_of(part)))
            and not copies.has(margin)
        ):
            outcome = yield from copies.bring(margin, urgent)
        if not part.is_whole and self._can_finish(part.shard):
            whole = whole_part(copies.shards, part.shard)
            self._full.append(self._new_job(whole, 0, self._finish(whole, urgent)))
        return outcome

    def _can_finish(self, number: int) -> bool:
        cells = self.copies.mapped.cells.get(number)
        return cells is not None and cells.is_full and self.copies.makes_whole

    def _finish(self, whole: Part, urgent: bool) -> Steps[Outcome]:
        """Finish a full copy. If it was evicted while this job waited, it is not fetched again."""
        return (yield from self._bring(whole, urgent)) if self._can_finish(whole.shard) else Outcome.READY

    def begin(
        self, parts: Sequence[tuple[Part, float]], urgent: bool, wake: Callable[[int], object] = id
    ) -> list["Download"]:
        """Start downloading parts. When an attempt ends, `wake` is called with that part's index, on any thread."""
        downloads = [Download(self, *one, urgent, wake, place) for place, one in enumerate(parts)]
        lacking = [place for place, one in enumerate(downloads) if not one.is_over]
        for place, job in zip(lacking, self.submit([parts[place] for place in lacking], urgent), strict=True):
            downloads[place].follow(job)
        return downloads


class Download:
    """One caller's request for a part. It is retried only while that caller polls."""

    def __init__(
        self,
        downloads: Downloads,
        part: Part,
        priority: float,
        urgent: bool,
        wake: Callable[[int], object],
        place: int,
    ) -> None:
        self.part, self._downloads, self._priority, self._urgent = part, downloads, priority, urgent
        self._wake, self._place = wake, place
        self.result: Outcome | BaseException | None = Outcome.READY if downloads.copies.has(part) else None
        """The result of the latest attempt that has ended."""
        self._ended = time.monotonic()
        self._refused_at: dict[Outcome, float] = {}
        """When each kind of refusal first came. They may alternate, where downloads evict each other."""
        self._pause = _FIRST_PAUSE_SECONDS
        self._job: Job | None = None

    @property
    def is_over(self) -> bool:
        return self.result is Outcome.READY or isinstance(self.result, BaseException)

    @property
    def is_under_way(self) -> bool:
        return self._job is not None

    def poll(self, hurried: bool = False) -> bool:
        """Retry if that is due, and return whether the download is over. `hurried` says that a read is waiting."""
        if self._job is not None and (result := self._job.result) is not None:
            self._job, self._ended, self.result = None, time.monotonic(), result
            if result is Outcome.BUSY or result is Outcome.NO_ROOM:
                self._refused_at.setdefault(result, self._ended)
            else:
                self._refused_at.clear()
        if self.is_over:
            return True
        pause = _HURRIED_PAUSE_SECONDS if hurried else self._pause
        if self._job is None and time.monotonic() >= self._ended + pause:
            self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
            if self._downloads.copies.has(self.part):
                self.result = Outcome.READY
                return True
            self.follow(*self._downloads.submit([(self.part, self._priority)], self._urgent))
        return False

    def wait(self, seconds: float) -> None:
        """Wait until `poll(hurried=True)` may have news."""
        if (job := self._job) is not None:
            ended = threading.Event()
            job.when_ended(lambda _: ended.set())
            ended.wait(seconds)
        elif not self.is_over:
            time.sleep(_HURRIED_PAUSE_SECONDS)

    def held_up_for(self, outcome: Outcome) -> float:
        """For how many seconds it has been refused, if the latest attempt ended that way."""
        return max(self._ended - self._refused_at[outcome], 1e-9) if self.result is outcome else 0.0

    def cancel(self) -> None:
        if self._job is not None and self._job.take():
            self._job.end(Outcome.BUSY)

    def follow(self, job: Job) -> None:
        self._job = job
        job.when_ended(self._note_end)

    def _note_end(self, _: Job) -> None:
        self._wake(self._place)
