"""h5py over fsspec, in loader workers that each keep the files and their datasets open.

It gets signed URLs, which spares it the cost of s3fs's signing, and it reads only the values.
"""

import fsspec
import h5py
import torch


class _Rows(torch.utils.data.Dataset):
    def __init__(self, workload, objects, cache):
        self._workload, self._objects, self._cache = workload, objects, cache
        self._datasets = {}

    def __len__(self):
        return self._workload.rows

    def __getitem__(self, row):
        file, index = divmod(row, self._workload.file_rows)
        if file not in self._datasets:
            _, size, url = self._objects[file]
            opened = fsspec.filesystem("http", encoded=True).open(url, size=size, **self._cache)
            self._datasets[file] = h5py.File(opened, "r")["values"]
        return self._datasets[file][index], row


def in_place(setting, objects, workers, **cache):
    dataset = _Rows(setting.workload, objects, cache)
    return torch.utils.data.DataLoader(dataset, setting.workload.batch, shuffle=True, num_workers=workers)
