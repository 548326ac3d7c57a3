"""webdataset, over local tar files that divide evenly among its workers. It batches in the workers."""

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
