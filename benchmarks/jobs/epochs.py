"""Jobs that consume a loader's batches, checking the rows as they go."""

import itertools
import math
import time

import numpy as np

from benchmarks.contenders import PEERS, module_of
from benchmarks.workloads import WrongRows

STEP_SECONDS = 0.020


class Epochs:
    """Reads a loader epoch after epoch, in timed stretches. Each goes on where the last one stopped."""

    def __init__(self, loader, workload, deleted=()):
        self._loader, self._workload, self._deleted = loader, workload, np.asarray(deleted, int)
        self._numbers = np.empty(workload.rows, "int32")
        self._batches, self._done = None, 0
        self._last = self.first_at = None
        self.finished_epoch = False

    def read(self, limit=math.inf, each_batch=None):
        """To the end of the epoch, or for `limit` seconds. Gives the rows read and the time taken."""
        numbers, done, batch = self._numbers, self._done, None
        start = time.perf_counter()
        self._batches = self._batches or iter(self._loader)
        self.finished_epoch = False
        # Some loaders start again if their iterator is asked for an iterator, as `for` does.
        while (following := next(self._batches, None)) is not None:
            batch = self._last = following  # Held until the next one, as a loop's variable holds it.
            self.first_at = self.first_at or time.perf_counter()
            got = batch[1] if isinstance(batch[1], np.ndarray) else batch[1].numpy()
            numbers[done : done + len(got)] = got
            done += len(got)
            if each_batch:
                each_batch(*batch[:2])
            if time.perf_counter() - start > limit:
                break
        else:
            self.finished_epoch = True
        seconds = time.perf_counter() - start

        if batch is not None:
            self._workload.check(*batch[:2])
        self._check_numbers(numbers[:done])
        rows, self._done = done - self._done, done
        if self.finished_epoch:
            self._batches, self._done = None, 0
        return rows, seconds

    def _check_numbers(self, numbers):
        seen = np.zeros(self._workload.rows, bool)
        seen[numbers] = seen[self._deleted] = True
        if seen.sum() != len(numbers) + len(self._deleted) or (self.finished_epoch and not seen.all()):
            raise WrongRows(f"{len(numbers):,} rows came, {seen.sum():,} of them distinct, of {len(seen):,}.")


def warm(setting, opener="warm", deleted=(), **options):
    yield from timed(setting, getattr(module_of(setting.contender), opener)(setting, **options), deleted)


def timed(setting, loader, deleted=()):
    """Rows a second, over whole epochs where they are short enough."""
    epochs = Epochs(loader, setting.workload, deleted)
    epochs.read(setting.seconds / 2 if setting.contender in PEERS else math.inf, setting.workload.check)
    stretch = setting.seconds / 6
    while True:
        rows = seconds = 0
        while seconds < stretch / 4:
            more_rows, more_seconds = epochs.read(stretch)
            rows, seconds = rows + more_rows, seconds + more_seconds
        yield {"value": rows / seconds, "seconds": seconds}


def cold(setting, bucket, then_warm=False, limit=None, **options):
    """Seconds from opening the dataset, with an empty cache, to the end of its first epoch."""
    contender = module_of(setting.contender)
    limit = limit or (setting.seconds if setting.contender in PEERS else math.inf)
    contender.count(setting, bucket)  # Loads its S3 client, and fetches no rows.
    while True:
        start = time.perf_counter()
        epochs = Epochs(contender.cold(setting, bucket, **options), setting.workload)
        opening = time.perf_counter() - start
        seconds = opening + epochs.read(limit - opening)[1]
        sample = {"value": seconds, "seconds": seconds, "cut_short": not epochs.finished_epoch}
        sample["first"] = epochs.first_at - start
        if then_warm:
            sample["warm"] = epochs.read()[1]
        del epochs
        yield sample


def scan(setting, **options):
    """Megabytes a second, in order and in index mode."""
    contender, workload = module_of(setting.contender), setting.workload
    while True:
        epochs = Epochs(contender.cold(setting, index=True, shuffle=False, **options), workload)
        rows, seconds = epochs.read(setting.seconds)
        del epochs
        yield {"value": rows / workload.rows * workload.total_bytes / seconds / 1e6, "seconds": seconds}


def waiting(setting, **options):
    """The share of a training loop's time, after ten steps, that it spends waiting for a batch."""
    while True:
        waits, steps, start = [], [], time.perf_counter()
        loader = module_of(setting.contender).cold(setting, **options)
        asked = time.perf_counter()
        for batch in itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), 230):
            arrived = time.perf_counter()
            # The step is spent off the CPU, as on an accelerator. Checking the rows is part of it.
            setting.workload.check(*batch)
            time.sleep(max(0, arrived + STEP_SECONDS - time.perf_counter()))
            waits.append(arrived - asked)
            asked = time.perf_counter()
            steps.append(asked - arrived)
        del loader
        share = sum(waits[10:]) / (sum(waits[10:]) + sum(steps[10:]))
        yield {"value": 100 * share, "seconds": time.perf_counter() - start}


def first_batch(setting, **options):
    """Seconds from opening the dataset, with an empty cache, to its first batch."""
    contender = module_of(setting.contender)
    while True:
        start = time.perf_counter()
        loader = contender.cold(setting, **options)
        batches = iter(loader)
        batch = next(batches)
        seconds = time.perf_counter() - start
        setting.workload.check(*batch)
        del batches, loader
        yield {"value": seconds, "seconds": seconds}
