"""Jobs that decode JPEGs and crop them at random."""

from benchmarks.contenders import module_of
from benchmarks.jobs.epochs import Epochs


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
