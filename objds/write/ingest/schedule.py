"""Deals tasks to an engine's workers, and tries again what fails."""

import heapq
import time
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, Protocol

from objds.errors import DataError, IngestError, ObjdsWarning
from objds.format.entries import Shard
from objds.write.ingest.records import IngestRecord
from objds.write.ingest.shards import Destination, groups_to_join
from objds.write.ingest.tasks import Convert, Converted, Died, Failure, Join, Task

# A task ends with uploads and a record, so it should be long; a kill loses it, so it should be short.
_SHORTEST_TASK, _LONGEST_TASK, _SHARE_OF_ELAPSED = 0.5, 60.0, 0.05
_NOT_WORTH_SPLITTING = 0.05
_GRACE_SECONDS = 3.0


class Engine(Protocol):
    workers: int

    @property
    def running(self) -> int: ...

    def submit(self, task: Task) -> None:
        """Start a task. Call it only while fewer than `workers` tasks are running."""

    def finished(self) -> list[tuple[Any, Any]]:
        """Tasks with their results, after a wait of under a second. There may be none."""

    def close(self) -> None:
        """End whatever still runs."""


class Conversion:
    """Schedules the inputs as ranges, sized by how long earlier inputs took."""

    def __init__(self, inputs: Sequence[Any], finished: list[IngestRecord], retries: int, bar: Any) -> None:
        self._inputs, self._records, self._retries, self._bar = inputs, list(finished), retries, bar
        bounds = [0, *chain.from_iterable((record.start, record.stop) for record in finished), len(inputs)]
        self._waiting = [gap for gap in zip(bounds[::2], bounds[1::2], strict=True) if gap[0] < gap[1]]
        self._failures: Counter[int] = Counter()
        self._per_second = 0.0
        self._most = 1
        self._began = time.monotonic()
        bar.update(sum(record.stop - record.start for record in finished))

    def run(self, engine: Engine, resumable: bool) -> list[IngestRecord]:
        try:
            while self._waiting or engine.running:
                while self._waiting and engine.running < engine.workers:
                    engine.submit(self._next_task(engine.workers))
                for task, result in engine.finished():
                    self._take(task, result)
        except (IngestError, DataError):
            deadline = time.monotonic() + _GRACE_SECONDS  # For the other tasks to record their work.
            with suppress(Exception):
                while resumable and engine.running and time.monotonic() < deadline:
                    engine.finished()
            raise
        return sorted(self._records)

    def _next_task(self, workers: int) -> Convert:
        elapsed = time.monotonic() - self._began
        seconds = min(max(_SHORTEST_TASK, elapsed * _SHARE_OF_ELAPSED), _LONGEST_TASK)
        # Tasks shrink towards the end, so that the workers finish together.
        share = sum(stop - start for start, stop in self._waiting) / (2 * workers)
        size = min(
            max(share, self._per_second * _NOT_WORTH_SPLITTING), self._per_second * seconds, self._most
        )
        start, end = heapq.heappop(self._waiting)
        stop = min(end, start + max(1, round(size)))
        self._requeue(stop, end)
        return Convert(start, self._inputs[start:stop], 2 * seconds)

    def _take(self, task: Convert, result: Converted | Failure | Died) -> None:
        start, end = task.start, task.start + len(task.inputs)
        if isinstance(result, Failure):
            raise result.error()
        if isinstance(result, Died):
            if end - start == 1:
                self._failed(start, f"its worker {result.how}", None)
            middle = (start + end) // 2  # Halving finds the input that kills its worker.
            self._requeue(start, middle)
            self._requeue(middle, end)
            return
        record, seconds, failure = result
        if done := record.stop - start:
            self._records.append(record)
            self._bar.update(done)
            self._per_second = done / max(seconds, 1e-6)
            self._most = max(self._most, 8 * done)
        if failure:
            self._failed(record.stop, failure.summary, failure)
        self._requeue(record.stop, end)

    def _failed(self, place: int, cause: str, failure: Failure | None) -> None:
        """Count a failure of the input at `place`, and raise unless it may be retried."""
        name = f"Input {place} ({self._inputs[place]!r:.200})"
        if failure and failure.refused:
            raise DataError(f"{name}: {cause} Nothing was published.")
        self._failures[place] += 1
        tries = self._failures[place]
        if tries > self._retries:
            raise IngestError(
                f"{name} failed{f' {tries} times' if tries > 1 else ''}: {cause}\nNothing was published. Once "
                "that is fixed, run it again; a job with a write_id keeps the work that it has finished."
            ) from (failure.error() if failure else None)
        warnings.warn(f"{name} failed, and is tried again: {cause}", ObjdsWarning, stacklevel=7)

    def _requeue(self, start: int, stop: int) -> None:
        if start < stop:
            heapq.heappush(self._waiting, (start, stop))


def run_tasks(
    engine: Engine, tasks: Iterable[Task], retries: int, doing: str, advice: str = ""
) -> Iterator[tuple[Any, Any]]:
    """Yields each task with its result as it ends. A task whose worker dies is run again, and a failure is raised."""
    deaths = Counter[int]()

    def collect() -> Iterator[tuple[Any, Any]]:
        for task, result in engine.finished():
            if isinstance(result, Failure):
                raise result.error()
            if not isinstance(result, Died):
                del deaths[id(task)]  # A later task may get the same id.
                yield task, result
                continue
            deaths[id(task)] += 1
            if deaths[id(task)] > retries:
                raise IngestError(
                    f"A worker {result.how} while it {doing}, so nothing was published. Run it again, with "
                    f"fewer workers if memory is short{advice}."
                )
            engine.submit(task)

    for task in tasks:
        while engine.running >= engine.workers:
            yield from collect()
        engine.submit(task)
    while engine.running:
        yield from collect()


def join_small_shards(engine: Engine, shards: list[Shard], to: Destination, retries: int) -> list[Shard]:
    groups = groups_to_join(shards, to)
    joins = [Join(place, group) for place, group in enumerate(groups) if len(group) > 1]
    for task, joined in run_tasks(engine, joins, retries, "joined small shards"):
        groups[task.place] = joined
    return list(chain.from_iterable(groups))
