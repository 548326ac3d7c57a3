"""webdataset, over tar files that divide evenly among its workers. It batches in the workers."""

import torch
import webdataset

from benchmarks.photos import augmented

SHARDS = 12


def _sample(files):
    return torch.from_numpy(augmented(files["jpg"])), int(files["__key__"])


def photos(setting, workers):
    workload, folder = setting.workload, setting.new_folder()
    size = -(-workload.rows // SHARDS)
    with webdataset.ShardWriter(str(folder / "%03d.tar"), maxcount=size, verbose=0) as writer:
        for data, number in workload.files():
            writer.write({"__key__": str(number), "jpg": data})
    shards = sorted(map(str, folder.iterdir()))
    dataset = webdataset.WebDataset(shards, shardshuffle=SHARDS).shuffle(1000).map(_sample)
    return torch.utils.data.DataLoader(dataset, workload.batch, num_workers=workers, persistent_workers=True)


def count(setting, bucket):
    """It has no client to load: it runs curl for each tar."""


def cold(setting, bucket, objects, workers):
    shards = [one.url for one in objects if one.key.endswith(".tar")]
    dataset = webdataset.WebDataset(shards, shardshuffle=len(shards), empty_check=False).shuffle(1000)
    rows = dataset.decode().to_tuple("npy", "cls")
    return torch.utils.data.DataLoader(rows, setting.workload.batch, num_workers=workers)
