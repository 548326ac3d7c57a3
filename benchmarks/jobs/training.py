"""Jobs that do to their rows what training does: decoding, augmenting and normalising."""

import itertools
import os
import time
from pathlib import Path

from benchmarks.contenders import module_of
from benchmarks.jobs.epochs import Epochs
from benchmarks.processes import memory_status

EPOCHS = 10


def store_photos(setting, bucket):
    module_of(setting.contender).write_photos(setting, bucket)
    yield {}


def photos(setting, **options):
    """Images a second, over whole epochs, so that nothing is decoded off the clock."""
    epochs = Epochs(module_of(setting.contender).photos(setting, **options), setting.workload)
    epochs.read(each_batch=setting.workload.check)
    while True:
        rows, seconds = epochs.read()
        yield {"value": rows / seconds, "seconds": seconds}


def _normalised(batch):
    return batch[0].float() / 255, batch[1]


def normalised(setting, bucket, in_loop, **options):
    """Rows a second, with the values divided by 255."""
    options |= {} if in_loop else {"batch_transform": _normalised}
    loader = module_of(setting.contender).warm(setting, bucket, loader="objds", **options)
    while True:
        rows, start = 0, time.perf_counter()
        while (seconds := time.perf_counter() - start) < setting.seconds / 6:
            for batch in loader:
                values, numbers = _normalised(batch) if in_loop else batch
                rows += len(numbers)
        setting.workload.check((values * 255).round().byte(), numbers)
        yield {"value": rows / seconds, "seconds": seconds}


def overlapped(setting, bucket):
    """The share of its time that a loop waits, if each step takes as long as loading a batch does."""
    loader = module_of(setting.contender).photos(setting, bucket, loader="objds")
    epochs = Epochs(loader, setting.workload)
    epochs.read()
    while True:
        step, slept = epochs.read()[1] / len(loader), 0
        start = time.perf_counter()
        for _ in itertools.chain(loader, loader):
            arrived = time.perf_counter()
            time.sleep(step)
            slept += time.perf_counter() - arrived
        seconds = time.perf_counter() - start
        yield {"value": 100 * (1 - slept / seconds), "seconds": seconds}


def memory(setting, bucket, workers):
    """Megabytes that the process and its workers hold at most in the last epochs, over those after the first."""
    loader = module_of(setting.contender).photos(setting, bucket, loader="objds", workers=workers)
    while True:
        start, peaks = time.perf_counter(), []
        for _ in range(EPOCHS):
            peaks.append(max(_held() for step, _ in enumerate(loader) if step % 4 == 0))
        growth = max(peaks[-3:]) - max(peaks[1:4])
        yield {"value": growth / 1e6, "seconds": time.perf_counter() - start}


def _held():
    children = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
    return sum(memory_status(int(pid), "RssAnon", "RssShmem") for pid in [os.getpid(), *children])
