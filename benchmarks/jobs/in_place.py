"""Jobs of those that read HDF5 files where they lie, other than objds."""

import time
import warnings

from benchmarks.contenders import module_of
from benchmarks.jobs.epochs import Epochs


def index(setting, **options):
    module_of(setting.contender).index(setting, **options)
    yield {}


def cold(setting, whole=False, **options):
    """Seconds for an epoch. Unless `whole`, the rest is taken to come at the rate of the time box's second half."""
    warnings.filterwarnings("ignore", "This DataLoader will create")
    while True:
        start = time.perf_counter()
        epochs = Epochs(module_of(setting.contender).in_place(setting, **options), setting.workload)
        rows = epochs.read()[0] if whole else epochs.read(setting.seconds / 2)[0]
        more, took = (0, 0) if epochs.finished_epoch else epochs.read(setting.seconds / 2)
        seconds, left = time.perf_counter() - start, setting.workload.rows - rows - more
        del epochs
        yield {"value": seconds + (left and left * took / more), "seconds": seconds}
