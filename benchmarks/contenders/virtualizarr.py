"""VirtualiZarr's manifest, made beforehand, and read by zarr in loader workers, a batch's chunks side by side."""

import pickle

import numpy as np
import torch
import zarr
from obspec_utils.registry import ObjectStoreRegistry
from obstore.store import S3Store
from virtualizarr.manifests import ManifestGroup, ManifestStore
from virtualizarr.parsers import HDFParser

from benchmarks.setting import REGION


def _registry(setting, bucket):
    keys = {"access_key_id": setting.access_key, "secret_access_key": setting.secret_key}
    options = {"endpoint": f"http://{setting.endpoint}", "client_options": {"allow_http": True}}
    return ObjectStoreRegistry({f"s3://{bucket}": S3Store(bucket, region=REGION, **options, **keys)})


def index(setting, bucket, objects):
    registry, parser = _registry(setting, bucket), HDFParser(drop_variables=["number"])
    arrays = [parser(f"s3://{bucket}/{one.key}", registry)._group["values"] for one in objects]
    (setting.folder / "manifest").write_bytes(pickle.dumps(np.concatenate(arrays)))


class _Rows(torch.utils.data.Dataset):
    def __init__(self, setting, bucket):
        self._setting, self._bucket, self._array = setting, bucket, None
        self._manifest = pickle.loads((setting.folder / "manifest").read_bytes())

    def __len__(self):
        return self._setting.workload.rows

    def __getitems__(self, rows):
        if self._array is None:  # obstore's threads don't cross a fork.
            zarr.config.set({"async.concurrency": len(rows)})
            registry = _registry(self._setting, self._bucket)
            store = ManifestStore(ManifestGroup({"values": self._manifest}), registry=registry)
            self._array = zarr.open_array(store, path="values", mode="r", zarr_format=3)
        rows = np.sort(rows)
        return torch.from_numpy(self._array.oindex[rows]), torch.from_numpy(rows)


def in_place(setting, bucket, workers):
    return torch.utils.data.DataLoader(
        _Rows(setting, bucket), setting.workload.batch, shuffle=True, num_workers=workers, collate_fn=tuple
    )
