"""What needs no library: rows in the process's memory, and a file for each image."""

import numpy as np
import torch

from benchmarks.photos import augmented


class Take:
    """No loader and no tensors: a permutation, and NumPy's `take` for each batch."""

    def __init__(self, values, numbers, batch):
        self._values, self._numbers, self._batch = values, numbers, batch
        self._random = np.random.default_rng(0)

    def __iter__(self):
        order = self._random.permutation(len(self._numbers))
        for start in range(0, len(order), self._batch):
            rows = order[start : start + self._batch]
            yield self._values.take(rows, axis=0), self._numbers.take(rows)


def warm(setting):
    return Take(setting.workload.values.copy(), np.arange(setting.workload.rows), setting.workload.batch)


class _Files(torch.utils.data.Dataset):
    def __init__(self, workload):
        self._workload = workload

    def __len__(self):
        return self._workload.rows

    def __getitem__(self, number):
        return torch.from_numpy(augmented(self._workload.path(number))), number


def photos(setting, workers):
    """What most people do: torch's loader over files, with Pillow."""
    options = {"shuffle": True, "num_workers": workers, "persistent_workers": True}
    return torch.utils.data.DataLoader(_Files(setting.workload), setting.workload.batch, **options)
