"""Logging a loss and an index for every sample of an epoch."""

import time

import numpy as np
import torch

import objds
from benchmarks.workloads import WrongRows

BATCH = 256


def _epoch(samples):
    random = np.random.default_rng(0)
    return {"loss": random.random(samples, "float32"), "dataset_sample_index": random.permutation(samples)}


def saves(setting, samples):
    """The mean milliseconds of a save, the final flush included."""
    columns = _epoch(samples)
    split = [torch.from_numpy(column).split(BATCH) for column in columns.values()]
    batches = [dict(zip(columns, parts, strict=True)) for parts in zip(*split, strict=True)]
    loader = torch.utils.data.DataLoader(range(samples), BATCH)
    while True:
        folder = setting.new_folder() / "log"
        with objds.SampleLog(folder, loader) as log:
            marks = [time.perf_counter()]
            for step, batch in enumerate(batches):
                log.save_train_tensors(batch, step_idx=step)
                marks.append(time.perf_counter())
        seconds = time.perf_counter() - marks[0]
        with objds.SampleLog(folder) as log:
            saved = log.read_train_tensors(epoch_idx=0, as_numpy=True)
        if not all(np.array_equal(saved[name], column) for name, column in columns.items()):
            raise WrongRows("The log differs from what was saved.")
        # Not the first quarter, whose set-up would hide any growth.
        _, second, _, last = np.array_split(np.diff(marks), 4)
        growth = float(last.mean() / second.mean())
        yield {"value": 1000 * seconds / len(batches), "seconds": seconds, "growth": growth}


def rewrite(setting, samples):
    columns, path = _epoch(samples), setting.new_folder() / "epoch.npz"
    while True:
        start = time.perf_counter()
        np.savez_compressed(path, **columns)
        seconds = time.perf_counter() - start
        yield {"value": 1000 * seconds, "seconds": seconds}
