"""xarray over zarr and obstore, in loader workers, with a batch's chunks fetched side by side."""

import torch
import xarray as xr
import zarr
from obstore.store import S3Store

from benchmarks.setting import REGION


class _Batches(torch.utils.data.IterableDataset):
    """Each worker opens the store itself, since obstore's threads don't cross a fork."""

    def __init__(self, setting, bucket, path, batch):
        self._setting, self._bucket, self._path, self._batch = setting, bucket, path, batch

    def __iter__(self):
        setting, worker = self._setting, torch.utils.data.get_worker_info()
        keys = {"access_key_id": setting.access_key, "secret_access_key": setting.secret_key}
        options = {"endpoint": f"http://{setting.endpoint}", "client_options": {"allow_http": True}}
        store = S3Store(self._bucket, prefix=self._path, region=REGION, **options, **keys)
        zarr.config.set({"async.concurrency": 64})
        data = xr.open_zarr(zarr.storage.ObjectStore(store, read_only=True), chunks=None, zarr_format=2)
        order = torch.randperm(data.sizes["time"], generator=torch.Generator().manual_seed(0))
        for rows in order.split(self._batch)[worker.id :: worker.num_workers]:
            batch = data.isel(time=rows.sort().values.numpy())
            yield [torch.from_numpy(batch[name].values) for name in ("t", "z")]


def shuffled(setting, bucket, path, batch, workers):
    return torch.utils.data.DataLoader(_Batches(setting, bucket, path, batch), None, num_workers=workers)
