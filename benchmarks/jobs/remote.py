"""Jobs that fetch random rows from the server, with nothing kept on the disk."""

import itertools
import statistics
import time

import numpy as np

from benchmarks import bare
from benchmarks.contenders import module_of
from benchmarks.workloads import WrongRows

BATCH = 64
ROWS_A_SAMPLE = 9
# Rows this far apart share no block, so none is in a memory cache because another was read.
APART_BYTES = 2**18
# One row in this many of those is read beforehand, which touches every shard.
TOUCH_EVERY = 32


def _spread_rows(workload):
    """Rows to touch the shards with, and others to time."""
    rows = range(0, workload.rows, APART_BYTES // workload.row_bytes + 1)
    touched = sorted({*rows[::TOUCH_EVERY], workload.rows - 1})
    return touched, sorted(set(rows[:-1]) - set(touched))


def _sample(fetch, requests, workload=None):
    """The median time of a request, in milliseconds."""
    times = []
    for request in requests:
        start = time.perf_counter()
        reply = fetch(request)
        times.append(time.perf_counter() - start)
        if workload:
            workload.check(*reply)
            if not np.array_equal(np.ravel(reply[1]), np.ravel(request)):
                raise WrongRows(f"Rows {reply[1]} came in place of {request}.")
    return {"value": 1000 * statistics.median(times), "seconds": sum(times)}


def _opened(setting, bucket):
    """Opened anew, so with an empty memory cache, and with every shard touched."""
    one, several = module_of(setting.contender).remote(setting, bucket)
    touched = _spread_rows(setting.workload)[0]
    if several:
        several(touched)
    else:
        one(touched[0])
    return one, several


def row(setting, bucket):
    random, rows = np.random.default_rng(0), _spread_rows(setting.workload)[1]
    while True:
        one = _opened(setting, bucket)[0]
        order = random.permutation(rows).tolist()
        for start in range(0, len(order), ROWS_A_SAMPLE):
            yield _sample(one, order[start : start + ROWS_A_SAMPLE], setting.workload)


def batch(setting, bucket):
    random = np.random.default_rng(0)
    while True:
        several = _opened(setting, bucket)[1]
        batches = [random.choice(setting.workload.rows, BATCH, replace=False).tolist() for _ in range(3)]
        several(batches[0])  # Opens the connections.
        yield _sample(several, batches[1:], setting.workload)


def bare_row(setting, objects):
    random, size = np.random.default_rng(0), setting.workload.row_bytes
    shards = itertools.cycle(item for item in objects if item.key.endswith(".h5"))
    bare.get_range(next(shards), 0, size)
    while True:
        some = itertools.islice(shards, ROWS_A_SAMPLE)
        ranges = [(shard, int(random.integers(shard.size - size)), size) for shard in some]
        yield _sample(lambda where: bare.get_range(*where), ranges)
