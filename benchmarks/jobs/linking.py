"""Jobs that link HDF5 files, and read them so."""

import io
import os
import time

import h5py
import numpy as np

from benchmarks.contenders.ours import config_for
from benchmarks.processes import memory_status
from benchmarks.workloads import WrongRows
from objds import Reader, link

SHARD_ROWS = 1024
_ROW_NUMBERS = 8


def upload(setting, bucket):
    store = config_for(setting, bucket).root_store()
    for number, data in enumerate(setting.workload.files()):
        store.put(f"sources/{number}.h5", [data])
    yield {}


def link_files(setting, bucket, quick=False):
    """Seconds until the index is published. `index` is its size."""
    config, layout = config_for(setting, bucket), setting.workload
    while True:
        start = time.perf_counter()
        report = link(f"s3://{bucket}/sources", config, quick=quick, refresh=True, **layout.link_options)
        seconds = time.perf_counter() - start
        if report.rows != layout.rows:
            raise WrongRows(f"{report.rows:,} rows were linked, of {layout.rows:,}.")
        commit = config.history().commits[-1]
        size = len(commit.raw) + sum(one.size for one in commit.change.objects)
        yield {"value": seconds, "seconds": seconds, "index": size}


def link_chunks(setting, bucket, shards, chunk_rows):
    """A shard has as many rows as 16 MiB has chunks of 16 KiB, but they are small, so that a million are."""
    values = np.arange(shards * SHARD_ROWS).repeat(_ROW_NUMBERS).reshape(-1, _ROW_NUMBERS)
    with h5py.File(memory := io.BytesIO(), "w") as file:
        dataset = file.create_dataset("values", values.shape, values.dtype, chunks=(chunk_rows, _ROW_NUMBERS))
        for start in range(0, len(values), SHARD_ROWS):
            dataset[start : start + SHARD_ROWS] = values[start : start + SHARD_ROWS]
    config = config_for(setting, bucket, max_object_size=values.nbytes // shards)
    config.root_store().put("chunks.h5", [memory.getbuffer()])
    link(f"s3://{bucket}/chunks.h5", config)
    yield {}


def open_chunks(setting, bucket):
    """Seconds to open the dataset and read a row. One sample, since it reports a new process's memory."""
    before, start = memory_status(os.getpid(), "VmRSS"), time.perf_counter()
    with Reader(config_for(setting, bucket), index=True) as reader:
        row = reader[len(reader) // 2]["values"]
        seconds, growth = time.perf_counter() - start, memory_status(os.getpid(), "VmRSS") - before
        if row.tolist() != [len(reader) // 2] * _ROW_NUMBERS:
            raise WrongRows(f"Row {len(reader) // 2} is {row}.")
    yield {"value": seconds, "seconds": seconds, "growth": growth}
