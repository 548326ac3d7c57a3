"""Jobs over a mix of many small datasets in one bucket."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import objds
from benchmarks.workloads import WrongRows
from objds.torch import DataLoader, Dataset, Mix

ROWS, BATCH, STEP = 1000, 64, 10**8


def _config(setting, bucket, source, **options):
    return objds.DataConfig(**setting.location(bucket) | {"dataset_name": f"source-{source}"}, **options)


def _loader(setting, bucket, count):
    sources = {str(source): Dataset(_config(setting, bucket, source)) for source in range(count)}
    weights = {name: 1 / (1 + int(name)) for name in sources}
    return DataLoader(Mix(sources, weights, length=2 * STEP * BATCH, with_source=True), BATCH, True)


def _take(loader):
    numbers, sources = next(iter(loader))
    if (numbers // ROWS != sources).any():
        raise WrongRows(f"The rows {numbers} are not from the sources {sources}.")


def store(setting, bucket, count):
    def save(source):
        with objds.DataSaver(_config(setting, bucket, source, attributes=("number", "int64", ()))) as saver:
            saver({"number": source * ROWS + np.arange(ROWS)})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(save, range(count)))
    yield {}


def opening(setting, bucket, count):
    """Seconds to open the sources one after another, and to make the mix and its loader."""
    start = time.perf_counter()
    loader = _loader(setting, bucket, count)
    seconds = time.perf_counter() - start
    _take(loader)
    yield {"value": seconds, "seconds": seconds, "first": time.perf_counter() - start}


def resuming(setting, bucket, count):
    """Seconds from loading a state into a new loader to its first batch, with an empty cache."""
    while True:
        began = time.perf_counter()
        loader = _loader(setting, bucket, count)
        loader.skip(STEP)
        state, loader = loader.state_dict(), DataLoader(loader.dataset, BATCH, True)
        start = time.perf_counter()
        loader.load_state_dict(state)
        _take(loader)
        sample = {"value": time.perf_counter() - start, "seconds": time.perf_counter() - began}
        del loader
        yield sample
