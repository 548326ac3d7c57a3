"""h5py over fsspec, in loader workers that each keep the files and their datasets open.

It gets signed URLs, which spares it the cost of s3fs's signing, and it reads only the values.
"""

import fsspec
import h5py
import torch


class _Rows(torch.utils.data.Dataset):
    def __init__(self, layout, objects, cache):
        self._layout, self._objects, self._cache = layout, objects, cache
        self._files, self._datasets = {}, {}

    def __len__(self):
        return self._layout.rows

    def __getitem__(self, row):
        file, name, index = self._layout.place(row)
        if file not in self._files:
            _, size, url = self._objects[file]
            opened = fsspec.filesystem("http", encoded=True).open(url, size=size, **self._cache)
            self._files[file] = h5py.File(opened, "r")
        if (file, name) not in self._datasets:
            self._datasets[file, name] = self._files[file][name]
        return self._datasets[file, name][index], row


def in_place(setting, objects, workers, **cache):
    dataset = _Rows(setting.workload, objects, cache)
    return torch.utils.data.DataLoader(dataset, setting.workload.batch, shuffle=True, num_workers=workers)
