"""Jobs that consume a loader's batches, checking the rows as they go."""

import math
import time

import numpy as np

from benchmarks.contenders import PEERS, module_of
from benchmarks.workloads import WrongRows


class Epochs:
    """Reads a loader epoch after epoch, in timed stretches. Each goes on where the last one stopped."""

    def __init__(self, loader, workload):
        self._loader, self._workload = loader, workload
        self._numbers = np.empty(workload.rows, "int32")
        self._batches, self._done = None, 0
        self._last = None
        self.finished_epoch = False

    @property
    def progress(self):
        """What a sample says of an epoch that may have been cut short."""
        return {"cut_short": not self.finished_epoch, "share": self._done / self._workload.rows or 1}

    def read(self, limit=math.inf, each_batch=None):
        """To the end of the epoch, or for `limit` seconds. Gives the rows read and the time taken."""
        numbers, done, batch = self._numbers, self._done, None
        start = time.perf_counter()
        self._batches = self._batches or iter(self._loader)
        self.finished_epoch = False
        # Some loaders start again if their iterator is asked for an iterator, as `for` does.
        while (following := next(self._batches, None)) is not None:
            batch = self._last = following  # Held until the next one, as a loop's variable holds it.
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
        seen[numbers] = True
        if seen.sum() != len(numbers) or (self.finished_epoch and not seen.all()):
            raise WrongRows(f"{len(numbers):,} rows came, {seen.sum():,} of them distinct, of {len(seen):,}.")


def warm(setting, **options):
    """Rows a second, over whole epochs where they are short enough."""
    epochs = Epochs(module_of(setting.contender).warm(setting, **options), setting.workload)
    epochs.read(setting.seconds / 2 if setting.contender in PEERS else math.inf, setting.workload.check)
    stretch = setting.seconds / 6
    while True:
        rows = seconds = 0
        while seconds < stretch / 4:
            more_rows, more_seconds = epochs.read(stretch)
            rows, seconds = rows + more_rows, seconds + more_seconds
        yield {"value": rows / seconds, "seconds": seconds}


def cold(setting, bucket, limit=None, **options):
    """Seconds from opening the dataset, with an empty cache, to the end of its first epoch."""
    contender = module_of(setting.contender)
    limit = limit or (setting.seconds if setting.contender in PEERS else math.inf)
    contender.count(setting, bucket)  # Loads its S3 client, and fetches no rows.
    while True:
        start = time.perf_counter()
        epochs = Epochs(contender.cold(setting, bucket, **options), setting.workload)
        opening = time.perf_counter() - start
        seconds = opening + epochs.read(limit - opening)[1]
        sample = {"value": seconds, "seconds": seconds, **epochs.progress}
        del epochs
        yield sample
