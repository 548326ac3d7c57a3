"""What runs in a worker, whatever the engine."""

import pickle
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from objds.errors import DataError
from objds.format.entries import Shard
from objds.write.batch import CheckedBatch
from objds.write.ingest.records import IngestRecord, save_record
from objds.write.ingest.results import RefusedRows, dicts_of, to_batch
from objds.write.ingest.shards import Destination, ShardWriter, first_rows, join

_END = object()


@dataclass(frozen=True)
class IngestJob:
    fn: Callable[[Any], Any]
    to: Destination
    batched: bool | None
    unsafe: bool
    fingerprint: str | None
    """Identifies the job in its records. None if it can't be resumed, and so keeps none."""
    counts_rows: bool = False


class Failure(NamedTuple):
    """An error in a form that crosses to another process, whatever its class."""

    summary: str
    trace: str
    pickled: bytes | None
    refused: bool = False
    """Whether the function worked, but its rows don't fit the attributes."""

    @classmethod
    def of(cls, error: BaseException, refused: bool = False) -> "Failure":
        try:
            pickled = pickle.dumps(error)
        except Exception:
            pickled = None
        summary = str(error) if refused else f"{type(error).__name__}: {error}"
        return cls(summary[:2000], "".join(traceback.format_exception(error)), pickled, refused)

    def error(self) -> BaseException:
        try:
            error: BaseException = pickle.loads(self.pickled or b"")
        except Exception:
            error = RuntimeError(self.summary)
        error.add_note(f"In the worker:\n{self.trace}")
        return error


class Died(NamedTuple):
    """What an engine reports in the place of a task's result."""

    how: str


class Converted(NamedTuple):
    record: IngestRecord
    seconds: float
    failure: Failure | None
    """The failure of the first input after those in the record, if any."""


class Convert(NamedTuple):
    """Turns consecutive inputs into shards. It stops early when its time is up, or when an input fails."""

    start: int
    inputs: Sequence[Any]
    seconds: float

    def run(self, job: IngestJob) -> Converted:
        writer, began = ShardWriter(job.to), time.monotonic()
        stop, rows, failure = self.start, list[int](), None
        for one in self.inputs:
            added = 0
            for batch in _batches(job, one):
                if isinstance(batch, Failure):
                    failure = batch
                else:
                    writer.add(batch)
                    added += batch.rows
            if failure:
                break
            stop += 1
            rows.append(added)
            if time.monotonic() - began > self.seconds:
                break
        seconds = time.monotonic() - began
        record = IngestRecord(
            self.start, stop, first_rows(writer.finish(), sum(rows), job.to), rows * job.counts_rows
        )
        if job.fingerprint and stop > self.start:
            save_record(job.to.store, job.to.attempt, job.fingerprint, record)
        return Converted(record, seconds, failure)


class Join(NamedTuple):
    place: int
    shards: list[Shard]

    def run(self, job: IngestJob) -> list[Shard]:
        return join(self.shards, job.to)


class Task(Protocol):
    def run(self, job: IngestJob) -> Any: ...


def run_task(job: IngestJob, task: Task) -> Any:
    """The task's result, or a `Failure` that is no input's fault, such as the store's."""
    try:
        return task.run(job)
    except Exception as error:
        return Failure.of(error)


def _batches(job: IngestJob, one: Any) -> Iterator[CheckedBatch | Failure]:
    """One input's batches, which end with a failure if it has one."""
    in_fn = True
    try:
        result = job.fn(one)
        in_fn = False
        dicts = dicts_of(result)
        while True:
            in_fn = True
            if (given := next(dicts, _END)) is _END:
                return
            in_fn = False
            yield to_batch(given, job.to.schema, job.batched, job.unsafe)
    except (Exception, SystemExit) as error:
        yield Failure.of(error, refused=isinstance(error, RefusedRows if in_fn else DataError))
