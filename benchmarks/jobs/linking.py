"""Jobs that link HDF5 files."""

import time

from benchmarks.contenders.ours import config_for
from benchmarks.workloads import WrongRows
from objds import link


def upload(setting, bucket):
    store = config_for(setting, bucket).root_store()
    for number, data in enumerate(setting.workload.files()):
        store.put(f"sources/{number}.h5", [data])
    yield {}


def link_files(setting, bucket):
    """Seconds until the index is published."""
    config, rows = config_for(setting, bucket), setting.workload.rows
    while True:
        start = time.perf_counter()
        report = link(f"s3://{bucket}/sources", config, refresh=True)
        seconds = time.perf_counter() - start
        if report.rows != rows:
            raise WrongRows(f"{report.rows:,} rows were linked, of {rows:,}.")
        yield {"value": seconds, "seconds": seconds}
