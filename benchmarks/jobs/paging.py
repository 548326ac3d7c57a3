"""Epochs over more shards than stay in memory, or than are mixed at once."""

import ctypes
import itertools
import mmap
import os
import resource
import shutil
import time
from pathlib import Path

import numpy as np

from benchmarks.contenders import module_of
from benchmarks.contenders.memory import Take
from benchmarks.jobs import epochs

BATCHES_BETWEEN_EVICTIONS = 8


def _evict(folder):
    """Take this process's mapped files in `folder` out of memory."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        if str(folder) in line:
            start, stop = (int(address, 16) for address in line.split()[0].split("-"))
            ctypes.CDLL(None).madvise(
                ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED
            )
            with open(line.split(maxsplit=5)[5], "rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def evicted(setting, bucket=None, **options):
    """Rows a second while their pages keep being evicted, and the disk's reads against the rows' bytes."""
    workload, folder = setting.workload, setting.new_folder()
    if bucket is None:
        values = np.load(shutil.copy(workload.source, folder), mmap_mode="r")
        loader = Take(np.asarray(values), np.arange(workload.rows), workload.batch)
    else:
        os.environ["OBJDS_CACHE"] = str(folder)
        loader = module_of("objds").warm(setting, bucket, **options)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for turn in itertools.count():
        rows = seconds = blocks = 0
        for _ in range(4):
            _evict(folder)
            start, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_inblock
            taken = list(itertools.islice(batches, BATCHES_BETWEEN_EVICTIONS))
            seconds += time.perf_counter() - start
            blocks += resource.getrusage(resource.RUSAGE_SELF).ru_inblock - before
            for batch in taken:
                workload.check(*batch)
                rows += len(batch[1])
        if turn:  # The first maps the shards.
            yield {
                "value": rows / seconds,
                "seconds": seconds,
                "read": 512 * blocks / rows / workload.row_bytes,
            }


def shards(setting, count, rows):
    """Rows a second in the epochs after the first, from a folder."""
    import objds.torch

    ours, workload = module_of("objds"), setting.workload.with_rows(rows)
    where = {"endpoint": setting.new_folder(), "dataset_name": "rows"}
    ours.save(workload, max_object_size=rows // count * (workload.row_bytes + 8), **where)
    loader = ours.loader_for(objds.torch.Dataset(objds.DataConfig(**where)), workload.batch, "objds")
    reading = epochs.Epochs(loader, workload)
    reading.read()
    while True:
        rows, seconds = reading.read()
        yield {"value": rows / seconds, "seconds": seconds}
