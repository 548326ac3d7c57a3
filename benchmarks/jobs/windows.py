"""Windows over logs, from objds and from one lzf file. A row's first value is its number."""

import itertools
import time

import h5py
import numpy as np
import torch
from torch.utils.data import DataLoader

import objds.torch
from benchmarks.contenders.ours import cached, config_for
from benchmarks.workloads import WrongRows

NAMES = ("input", "state")
WIDTH, STEPS, BATCH, LOGS, CHUNK_ROWS = 8, 64, 256, 10, 100


def _columns(log_rows):
    columns = np.random.default_rng(0).random((len(NAMES), LOGS * log_rows, WIDTH), "float32")
    columns[0, :, 0] = np.arange(LOGS * log_rows)
    return dict(zip(NAMES, columns, strict=True))


def stored(setting, bucket, log_rows):
    columns = _columns(log_rows)
    config = config_for(setting, bucket, attributes=[(name, "float32", (WIDTH,)) for name in NAMES])
    with objds.DataSaver(config) as saver:
        for log in range(LOGS):
            rows = slice(log * log_rows, (log + 1) * log_rows)
            saver.append_log(f"log-{log}", {name: column[rows] for name, column in columns.items()})
    windows = objds.torch.Windows(cached(setting, bucket), dict.fromkeys(NAMES, (0, STEPS)))
    yield from _rates(setting, windows, columns, log_rows)


class Slices(torch.utils.data.Dataset):
    def __init__(self, file, log_rows):
        self._datasets = [file[name] for name in NAMES]
        self._starts = (
            (np.arange(LOGS)[:, None] * log_rows + np.arange(log_rows - STEPS + 1)).ravel().tolist()
        )
        for dataset, start in itertools.product(self._datasets, range(0, LOGS * log_rows, log_rows)):
            dataset[start : start + log_rows]  # Fills the chunk cache.

    def __len__(self):
        return len(self._starts)

    def __getitem__(self, index):
        start = self._starts[index]
        return [torch.from_numpy(dataset[start : start + STEPS]) for dataset in self._datasets]


def plain_h5py(setting, log_rows):
    columns, path = _columns(log_rows), setting.new_folder() / "logs.h5"
    with h5py.File(path, "w") as file:
        for name, column in columns.items():
            file.create_dataset(name, data=column, chunks=(CHUNK_ROWS, WIDTH), compression="lzf")
    with h5py.File(path, rdcc_nbytes=2**28, rdcc_nslots=1_000_003, rdcc_w0=0) as file:
        yield from _rates(setting, Slices(file, log_rows), columns, log_rows)


def _rates(setting, windows, columns, log_rows):
    if len(windows) != LOGS * (log_rows - STEPS + 1):
        raise WrongRows(f"There are {len(windows):,} windows.")
    batches = itertools.chain.from_iterable(itertools.repeat(DataLoader(windows, BATCH, shuffle=True)))
    for batch in itertools.islice(batches, 20):
        _check(batch, columns, log_rows)
    while True:
        count, start = 0, time.perf_counter()
        while (seconds := time.perf_counter() - start) < setting.seconds / 6:
            batch = next(batches)
            count += len(batch[0])
        _check(batch, columns, log_rows)
        yield {"value": count / seconds, "seconds": seconds}


def _check(batch, columns, log_rows):
    starts = batch[0][:, 0, 0].long().numpy()
    rows = starts[:, None] + np.arange(STEPS)
    same = all(
        np.array_equal(got.numpy(), columns[name][rows]) for got, name in zip(batch, NAMES, strict=True)
    )
    if not same or (starts % log_rows > log_rows - STEPS).any():
        raise WrongRows(f"Wrong windows among those at rows {starts[:8]}...")
