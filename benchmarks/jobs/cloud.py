"""Jobs for the cloud-like link."""

import itertools
import math
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks import bare, proxy
from benchmarks.contenders import module_of
from benchmarks.jobs.epochs import Epochs
from benchmarks.workloads import WrongRows

CONNECTIONS = 96
RANGE_BYTES = 2**17
EARLY_SHARE = 0.05
VIEW_SHARE, VIEW_RUN = 0.05, 20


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

    @property
    def busy_seconds(self):
        return self._each * len(self.ends)

    def take(self, values, numbers):
        due = time.perf_counter() + self._each - self._overslept
        self._workload.check(values, numbers)
        time.sleep(max(0, due - time.perf_counter()))
        self.ends.append(time.perf_counter())
        self._overslept = min(self.ends[-1] - due, self._each)


def steps(setting, bucket, seconds, limit=math.inf, **options):
    """Seconds from opening the dataset to the end of the last step, and of the early ones."""
    contender = module_of(setting.contender)
    contender.count(setting, bucket)  # Loads its S3 client, and fetches no rows.
    while True:
        loop, start = _Steps(setting.workload, seconds), time.perf_counter()
        epochs = Epochs(contender.cold(setting, bucket, **options), setting.workload)
        epochs.read(limit - (time.perf_counter() - start), loop.take)
        total, early = loop.ends[-1] - start, loop.ends[: loop.early][-1] - start
        sample = {"value": total, "seconds": total, "early": early, **epochs.progress}
        sample |= {
            "busy": loop.busy_seconds / total,
            "step_ends": [round(end - start, 3) for end in loop.ends],
        }
        del epochs
        yield sample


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
        before, start = proxy.carried_so_far(setting.endpoint).requests, time.perf_counter()
        opened = contender.cold(setting, bucket, index=True, loader=loader)
        for batch in itertools.islice(opened, batches):
            setting.workload.check(*batch)
        seconds = time.perf_counter() - start
        opened.dataset.close()
        yield {
            "value": seconds,
            "seconds": seconds,
            "requests": proxy.carried_so_far(setting.endpoint).requests - before,
        }


def random_batches(setting, bucket, batches):
    """Seconds for as many batches from a peer that can fetch rows without a disk."""
    draw, workload = np.random.default_rng(0), setting.workload
    while True:
        start, take = time.perf_counter(), module_of(setting.contender).remote(setting, bucket)[1]
        for _ in range(batches):
            workload.check(*take(draw.choice(workload.rows, workload.batch, replace=False).tolist()))
        seconds = time.perf_counter() - start
        yield {"value": seconds, "seconds": seconds}


def fetched(setting, bucket, part, **options):
    """The bytes that a cold shuffled epoch of one column, or of a view, fetches, in percent of all rows'."""
    contender, workload = module_of(setting.contender), setting.workload
    rows = np.arange(workload.rows)
    if part == "view":
        runs = rows[: len(rows) // VIEW_RUN * VIEW_RUN].reshape(-1, VIEW_RUN)
        chosen = np.random.default_rng(0).choice(len(runs), math.ceil(VIEW_SHARE * len(runs)), replace=False)
        rows = runs[np.sort(chosen)].ravel()
    narrowed = {"rows": rows} if part == "view" else {"columns": ["number"]}
    while True:
        before, start, numbers = proxy.carried_so_far(setting.endpoint), time.perf_counter(), []
        for batch in contender.narrowed(setting, bucket, **narrowed, **options):
            if part == "view":
                workload.check(*batch)
            numbers += np.ravel(batch[-1] if isinstance(batch, list | tuple) else batch).tolist()
        seconds = time.perf_counter() - start
        if sorted(numbers) != rows.tolist():
            raise WrongRows(f"The {part} gave other rows than its {len(rows):,}.")
        requests, size = np.subtract(proxy.carried_so_far(setting.endpoint), before).tolist()
        yield {"value": 100 * size / workload.total_bytes, "seconds": seconds, "requests": requests}


def beside_python(setting, bucket, busy):
    """Seconds for `prefetch()` on a thread, while the main thread waits, or is `busy` running Python."""
    contender = module_of(setting.contender)
    with ThreadPoolExecutor(1) as pool:
        while True:
            dataset = contender.cold(setting, bucket).dataset  # On the main thread, as a trainer opens it.
            start = time.perf_counter()
            done = pool.submit(dataset.prefetch)
            while busy and not done.done():
                for _ in range(10_000):
                    pass
            done.result()
            seconds = time.perf_counter() - start
            yield {"value": seconds, "seconds": seconds}
