"""Jobs that move a whole dataset to or from the server."""

import shutil
import time
from dataclasses import replace

import numpy as np

from benchmarks import bare
from benchmarks.contenders import module_of
from benchmarks.workloads import WrongRows


def store(setting, bucket, **options):
    """Just makes a dataset for other jobs."""
    module_of(setting.contender).write(setting, bucket, **options)
    yield {}


def write(setting, buckets, rehearsal, **options):
    """Seconds until the workload is stored and readable, for each bucket."""
    contender = module_of(setting.contender)
    # Two batches first, so that a single slow run isn't charged for what a library loads on first use.
    contender.write(replace(setting, workload=setting.workload.with_rows(0)), rehearsal)
    _touch(setting.workload.values)
    for bucket in buckets:
        start = time.perf_counter()
        contender.write(setting, bucket, **options)
        seconds = time.perf_counter() - start
        if (stored := contender.count(setting, bucket)) != setting.workload.rows:
            raise WrongRows(f"{stored:,} rows were stored, of {setting.workload.rows:,}.")
        yield {"value": seconds, "seconds": seconds}


def bare_download(setting, objects):
    """Seconds to copy the objects to files."""
    while True:
        folder, start = setting.new_folder(), time.perf_counter()
        bare.download(objects, folder)
        seconds = time.perf_counter() - start
        shutil.rmtree(folder)
        yield {"value": seconds, "seconds": seconds}


def _touch(values):
    """Map every page now, and not on the clock."""
    values.reshape(-1).view(np.uint8)[::4096].sum()
