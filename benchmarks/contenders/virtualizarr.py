"""VirtualiZarr's manifest, made beforehand, and read by zarr in loader workers, a batch's chunks side by side.

A contiguous dataset is one chunk to its parser. Here each row becomes a chunk, or every read would fetch it all.
"""

import pickle

import numpy as np
import torch
import zarr
from obspec_utils.registry import ObjectStoreRegistry
from obstore.store import S3Store
from virtualizarr.manifests import ChunkManifest, ManifestArray, ManifestGroup, ManifestStore
from virtualizarr.manifests.utils import copy_and_replace_metadata
from virtualizarr.parsers import HDFParser

from benchmarks.setting import REGION


def _registry(setting, bucket):
    keys = {"access_key_id": setting.access_key, "secret_access_key": setting.secret_key}
    options = {"endpoint": f"http://{setting.endpoint}", "client_options": {"allow_http": True}}
    return ObjectStoreRegistry({f"s3://{bucket}": S3Store(bucket, region=REGION, **options, **keys)})


def index(setting, bucket, objects):
    layout, registry, chunks = setting.workload, _registry(setting, bucket), []
    parser = HDFParser(drop_variables=["number", "time", "actions", "rewards"])
    groups = [parser(f"s3://{bucket}/{one.key}", registry)._group for one in objects]
    for row in range(layout.rows):
        file, name, place = layout.place(row)
        array = groups[file]
        for key in name.split("/"):
            array = array[key]
        if array.metadata.chunks != array.shape:
            entry = array.manifest.get_entry((*place, *[0] * len(layout.shape)))
            chunks.append((entry["path"], entry["offset"], entry["length"]))
        else:
            entry, before = array.manifest.get_entry((0,) * array.ndim), array.shape[: len(place)]
            offset = entry["offset"] + np.ravel_multi_index(place, before) * layout.row_bytes
            chunks.append((entry["path"], offset, layout.row_bytes))
    paths, offsets, lengths = (
        np.array(column, dtype).reshape(-1, *[1] * len(layout.shape))
        for column, dtype in zip(zip(*chunks, strict=True), ("T", "uint64", "uint64"), strict=True)
    )
    metadata = copy_and_replace_metadata(
        array.metadata, [layout.rows, *layout.shape], [1, *layout.shape], new_dimension_names=None
    )
    manifest = ChunkManifest.from_arrays(paths=paths, offsets=offsets, lengths=lengths)
    (setting.folder / "manifest").write_bytes(pickle.dumps(ManifestArray(metadata, manifest)))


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
