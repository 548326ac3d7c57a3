"""Importing and ingesting. Users do both without torch, so this module doesn't import it."""

import os
import time

import h5py
import numpy as np

import objds
from benchmarks.processes import memory_status
from benchmarks.workloads import WrongRows

ROW_VALUES = 1024
ROW_BYTES = 4 * ROW_VALUES


def make_file(setting, path, rows):
    random = np.random.default_rng(0).bit_generator
    with h5py.File(path, "w") as file:
        values = file.create_dataset("values", (rows, ROW_VALUES), "int32")
        for start in range(0, rows, 2048):
            count = min(2048, rows - start)
            values[start : start + count] = random.random_raw((count, ROW_BYTES // 8)).view("int32")
    with open(path, "rb") as written:
        os.fsync(written.fileno())
    yield {}


def import_file(setting, path, buckets):
    for bucket in buckets:
        config, start = objds.DataConfig(**setting.location(bucket)), time.perf_counter()
        objds.import_data([path], config)
        seconds, peak = time.perf_counter() - start, memory_status(os.getpid(), "VmHWM")
        with h5py.File(path) as file, objds.Reader(config, index=True) as reader:
            rows = np.unique(np.linspace(0, len(file["values"]) - 1, 50).astype(int))
            if len(reader) != rows[-1] + 1 or (reader.take(rows)["values"] != file["values"][rows]).any():
                raise WrongRows(f"The import of {path} differs from it.")
        yield {"value": seconds, "seconds": seconds, "peak": peak}


def busy(work):
    """Pure Python, so that only another process can run it alongside."""
    number, steps = work
    state = number
    for _ in range(steps):
        state = (state * 31 + 7) % 1_000_003
    return {"number": np.full(100, number), "state": np.full(100, state)}


def ingest(setting, buckets, workers, inputs, steps):
    attributes = [("number", "int64", ()), ("state", "int64", ())]
    for bucket in buckets:
        config = objds.DataConfig(**setting.location(bucket), attributes=attributes)
        start = time.perf_counter()
        objds.ingest(busy, [(number, steps) for number in range(inputs)], config, workers=workers)
        seconds = time.perf_counter() - start
        with objds.Reader(config, index=True) as reader:
            if not np.array_equal(reader[:]["number"], np.arange(inputs).repeat(100)):
                raise WrongRows("The ingested rows are not those of the inputs, in order.")
        yield {"value": seconds, "seconds": seconds}
