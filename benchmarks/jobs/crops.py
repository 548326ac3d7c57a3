"""Boxes of volumes whose shapes differ, as CT scans do, with everything in the page cache."""

import time

import h5py
import numpy as np

import objds
import objds.torch
from benchmarks.contenders.ours import config_for
from benchmarks.workloads import WrongRows

SIDE, PER_ROW, BATCH = 96, 16, 2


def _volumes(count):
    random = np.random.default_rng(0)
    for _ in range(count):
        shape = random.integers((100, 256, 256), (200, 400, 400))
        # Each value tells its place, so that a box can be checked against its first.
        yield sum(
            np.ogrid[tuple(map(slice, shape))][axis] * step for axis, step in enumerate((61, 7, 1))
        ).astype("int16")


def store(setting, bucket, count):
    config = config_for(setting, bucket, attributes=[("ct", "int16", (None, None, None))])
    with objds.DataSaver(config) as saver, h5py.File(setting.folder / "volumes.h5", "w") as file:
        for number, volume in enumerate(_volumes(count)):
            saver({"ct": [volume]})
            file[f"contiguous/{number}"] = volume
            file.create_dataset(f"chunked/{number}", data=volume, chunks=(32, 32, 32))
    yield {}


def _timed(epoch):
    """Milliseconds of CPU for a box."""
    steps = np.tensordot([61, 7, 1], np.indices((SIDE,) * 3), 1)
    for boxes in map(np.asarray, epoch()):
        if (boxes != boxes[:, :1, :1, :1] + steps).any():
            raise WrongRows("A box does not hold neighbouring values.")
    while True:
        start, count = time.process_time(), sum(map(len, epoch()))
        seconds = time.process_time() - start
        yield {"value": 1000 * seconds / count, "seconds": seconds}


def ours(setting, bucket):
    dataset = objds.torch.Dataset(config_for(setting, bucket))
    dataset.prefetch()
    loader = objds.torch.DataLoader(objds.torch.Crops(dataset, (SIDE,) * 3, PER_ROW), BATCH, shuffle=True)
    yield from _timed(lambda: (boxes for (boxes,) in loader))


def from_h5py(setting, layout):
    """With its datasets kept open, and no loader or batches."""
    random = np.random.default_rng(0)
    with h5py.File(setting.folder / "volumes.h5") as file:
        volumes = [(one, np.subtract(one.shape, SIDE - 1)) for one in file[layout].values()]

        def epoch():
            for number in random.permutation(len(volumes) * PER_ROW) // PER_ROW:
                volume, room = volumes[number]
                yield volume[tuple(slice(start, start + SIDE) for start in random.integers(room).tolist())][
                    None
                ]

        yield from _timed(epoch)
