"""Jobs for the cloud-like link."""

import itertools
import math
import random
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks import bare, proxy
from benchmarks.contenders import module_of
from benchmarks.jobs.epochs import Epochs

CONNECTIONS = 96
RANGE_BYTES = 2**17
EARLY_SHARE = 0.05


def bare_ranges(setting, objects):
    """Megabytes a second, in random ranges."""
    shards = [item for item in objects if item.size > RANGE_BYTES]

    def fetch_until(seed, deadline):
        draw, count = random.Random(seed), 0
        while time.perf_counter() < deadline:
            shard = draw.choice(shards)
            bare.get_range(shard, draw.randrange(shard.size - RANGE_BYTES), RANGE_BYTES)
            count += 1
        return count

    with ThreadPoolExecutor(CONNECTIONS) as pool:
        while True:
            start = time.perf_counter()
            count = sum(pool.map(fetch_until, range(CONNECTIONS), itertools.repeat(start + setting.seconds)))
            seconds = time.perf_counter() - start
            yield {"value": count * RANGE_BYTES / seconds / 1e6, "seconds": seconds}


class _Steps:
    """Training steps that take `seconds` an epoch, off the CPU as on an accelerator."""

    def __init__(self, workload, seconds):
        self._workload, count = workload, math.ceil(workload.rows / workload.batch)
        self.early = math.ceil(EARLY_SHARE * count)
        self._each, self._overslept = seconds / count, 0.0
        self.ends = []

    def take(self, values, numbers):
        due = time.perf_counter() + self._each - self._overslept
        self._workload.check(values, numbers)
        time.sleep(max(0, due - time.perf_counter()))
        self.ends.append(time.perf_counter())
        self._overslept = min(self.ends[-1] - due, self._each)


def steps(setting, bucket, seconds):
    """Seconds from opening the dataset to the end of the last step, and of the early ones."""
    contender = module_of(setting.contender)
    while True:
        loop, start = _Steps(setting.workload, seconds), time.perf_counter()
        Epochs(contender.cold(setting, bucket, loader="objds"), setting.workload).read(each_batch=loop.take)
        total = loop.ends[-1] - start
        yield {"value": total, "seconds": total, "early": loop.ends[loop.early - 1] - start}


def resumed_steps(setting, bucket, seconds):
    """Seconds from opening the dataset to the end of the early steps, from the middle of an epoch."""
    contender = module_of(setting.contender)
    state = contender.state_in_mid_epoch(setting, bucket)
    while True:
        loop, start = _Steps(setting.workload, seconds), time.perf_counter()
        loader = contender.cold(setting, bucket, loader="objds")
        loader.load_state_dict(state)
        for batch in itertools.islice(loader, loop.early):
            loop.take(*batch)
        loader.dataset.close()
        yield {"value": loop.ends[-1] - start, "seconds": loop.ends[-1] - start}


def index_batches(setting, bucket, loader, batches):
    """Seconds for the first shuffled batches in index mode, and the requests that reached the relay."""
    contender = module_of(setting.contender)
    while True:
        before, start = proxy.requests_so_far(setting.endpoint), time.perf_counter()
        opened = contender.cold(setting, bucket, index=True, loader=loader)
        for batch in itertools.islice(opened, batches):
            setting.workload.check(*batch)
        seconds = time.perf_counter() - start
        opened.dataset.close()
        yield {
            "value": seconds,
            "seconds": seconds,
            "requests": proxy.requests_so_far(setting.endpoint) - before,
        }
