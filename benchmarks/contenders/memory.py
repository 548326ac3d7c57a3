"""The limits of a warm epoch: rows that are already in the process's memory."""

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


def warm(setting, loader, workers=0):
    workload = setting.workload
    values, numbers = workload.values.copy(), np.arange(workload.rows)
    if loader == "take":
        return Take(values, numbers, workload.batch)
    dataset = torch.utils.data.TensorDataset(torch.from_numpy(values), torch.from_numpy(numbers))
    return torch.utils.data.DataLoader(
        dataset, workload.batch, shuffle=True, num_workers=workers, persistent_workers=workers > 0
    )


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
