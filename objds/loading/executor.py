"""Executor: what is done to each batch, and on which thread.

A batch's first part needs no code of the user's but decoders: gathering and decoding, or taking it from a worker.
The rest transforms, collates and delivers it.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import chain, cycle, islice, repeat, starmap
from typing import Any

import numpy as np

from objds.fetching.planner import Planner
from objds.loading.reading import Finish, Reading, Task, joined_context
from objds.loading.source import Source
from objds.loading.stages.buffers import Reused
from objds.loading.stages.context import Context, KeyedIndices, Use
from objds.loading.stages.functions import Stage, getitem_of
from objds.loading.timings import TRANSFORMS, Timings
from objds.prefetch import PARTING_SECONDS, Prefetch
from objds.process import run_between_forks
from objds.ranks import Cluster, decoding_threads
from objds.sampling.cursor import Block

STEPS_KEPT = 2
"""With reused buffers, a batch is intact until the loop asks for the one that comes this many steps later."""
_TRIAL_STEPS, _SLOW_STEP_SECONDS = 4, 0.001


class Executor:
    _delivers = True
    """Whether `_delivered` does anything."""
    superbatch = 1
    masked = False
    reuses_buffers = False
    has_workers = False
    """Whether other processes read, transform and collate the rows."""
    lead = 0
    """How many steps the workers read beyond the planner's position."""
    parting_seconds: float | None = PARTING_SECONDS
    """How long the end of a pass waits for a running task."""

    def __init__(
        self,
        dataset: Any,
        cluster: Cluster,
        collate: Callable[..., Any] | None,
        batch_transform: Callable[..., Any] | None,
        num_threads: int | None,
        seeded: bool,
        runs_ahead: bool,
    ) -> None:
        """`dataset` is a source, or a user's wrapper of one. `runs_ahead` asks for a background thread in any case."""
        self._dataset, self._collate = dataset, collate
        # By the type, so that a wrapper which forwards unknown names still sees its rows.
        self._is_columnar = issubclass(type(dataset), Source) and dataset.is_columnar
        self.seeded = seeded or dataset.seed_transforms
        self._transform = batch_transform and Stage(
            batch_transform, "The batch_transform", Use.BATCH_TRANSFORM
        )
        reads_here = not self.has_workers
        asked = runs_ahead or num_threads is not None or batch_transform is not None
        # The global generators are the model's too, so code that may draw from them stays on the loop's thread:
        # always if they are seeded for it, and else unless something that was asked for runs ahead.
        if self.seeded:
            changes_rows = reads_here and (not self._is_columnar or dataset.transform is not None)
            self._finishes_in_loop = changes_rows or batch_transform is not None
        else:
            self._finishes_in_loop = not (asked or dataset.has_decoders)
        if self._finishes_in_loop and reads_here and not self._is_columnar:
            self.threads = 0
        elif num_threads is not None:
            self.threads = num_threads
        else:
            self.threads = decoding_threads(cluster) if reads_here and dataset.decodes else int(asked)
        only_gathers = reads_here and self._is_columnar and not dataset.has_decoders
        self._may_add_thread = only_gathers and not self.threads and num_threads is None
        threads = self.threads or int(self._may_add_thread)
        self._depth = threads + min(threads, 4)

    @property
    def is_keyed(self) -> bool:
        """Whether any stage needs the items' keys."""
        takes_rng = self._transform is not None and self._transform.takes_rng
        return bool(
            self.seeded or takes_rng or not self._is_columnar or self.has_workers or self._dataset.needs_keys
        )

    @property
    def lag(self) -> int:
        """How many steps behind the planner's position may still be read."""
        return 0 if self.has_workers else (self._depth + 1) * self.superbatch - 1

    def batches(
        self, blocks: Iterator[Block], planner: Planner, stride: int, timings: Timings, cleanup: ExitStack
    ) -> Iterator[Any]:
        self._timings, timings.threads = timings, max(1, self.threads)
        buffers = cycle([Reused() for _ in range(self._depth + STEPS_KEPT)]) if self.reuses_buffers else None
        reading = Reading(blocks, planner, stride, timings, self.seeded, self.masked, buffers)
        if self._may_add_thread:
            tasks = self._tasks(reading, _unfinished)
            return starmap(self._finisher(), chain.from_iterable(self._by_the_loops_pace(tasks, cleanup)))
        hands_over = self.threads and self._finishes_in_loop
        tasks = self._tasks(reading, _unfinished if hands_over else self._finisher())
        if not self.threads:
            return map(operator.call, tasks)
        ahead = self._ahead(tasks, cleanup)
        return starmap(self._finisher(), ahead) if hands_over else ahead

    def _by_the_loops_pace(self, tasks: Iterator[Task], cleanup: ExitStack) -> Iterator[Iterator[Any]]:
        """A thread gathers during the loop's steps, unless the first few are quicker than the hand-over is worth."""
        before = self._timings.in_loop
        yield map(operator.call, islice(tasks, _TRIAL_STEPS))
        is_slow = self._timings.in_loop - before > _TRIAL_STEPS * _SLOW_STEP_SECONDS
        yield self._ahead(tasks, cleanup) if is_slow else map(operator.call, tasks)

    def _ahead(self, tasks: Iterator[Task], cleanup: ExitStack) -> Iterator[Any]:
        # Making a task gathers its rows, or takes them from a worker, and may import as well.
        made = map(run_between_forks, repeat(next), repeat(tasks))
        guarded = map(partial, repeat(run_between_forks), repeat(self._run_on_thread), made)
        ahead = Prefetch(guarded, max(1, self.threads), self._depth, "loader")
        cleanup.callback(ahead.stop, self.parting_seconds)
        ahead.ask(self._depth)
        return ahead

    def _tasks(self, reading: Reading, finish: Finish) -> Iterator[Task]:
        if self._is_columnar:
            return reading.tasks(self._dataset, finish, self.superbatch)
        steps = reading.indices()
        if self.superbatch > 1:
            steps = map(_joined, map(islice, repeat(steps), repeat(self.superbatch)))
        return (partial(finish, indices, indices.context) for indices in steps)

    def _run_on_thread(self, task: Task) -> Any:
        return task()

    def _finisher(self) -> Finish:
        """`_finish`, or the bare conversion if there is nothing else to do: each call shows in small batches."""
        is_bare = (
            self._collate is None and self._transform is None and not (self._delivers or self.has_workers)
        )
        if is_bare and self._is_columnar and self._dataset.transform is None:
            convert: Finish = self._dataset.batch_from
            return convert
        return partial(self._timings.timed, TRANSFORMS, self._finish)

    def _finish(self, read: Any, context: Context) -> Any:
        batch = self._collated(read, context)
        if self._transform is not None:
            batch = self._transform.whole(batch, context)
        return self._delivered(batch, context)

    def _collated(self, read: Any, context: Context) -> Any:
        """A collated batch: from columns, from indices if the dataset makes its own rows, or from a worker."""
        dataset = self._dataset
        if self.has_workers:
            return read
        if not self._is_columnar:
            whole = getattr(dataset, "__getitems__", None)  # As torch's loader looks for it.
            rows = whole(read) if whole else getitem_of(dataset).each(read, context)
            return (self._collate or dataset.collate_rows)(rows)
        if self._collate is None:
            return dataset.batch_from(read, context)
        return self._collate(dataset.rows_from(read, context))

    def _delivered(self, batch: Any, context: Context) -> Any:
        return batch


def _unfinished(read: Any, context: Context) -> tuple[Any, Context]:
    return read, context


def _joined(steps: Iterator[KeyedIndices]) -> KeyedIndices:
    parts = list(steps)
    items = np.fromiter(chain.from_iterable(part.numbers() for part in parts), np.int64)
    return KeyedIndices.of(items, joined_context([part.context for part in parts]))
