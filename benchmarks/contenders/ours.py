"""objds, with its default settings and so with every check on."""

import torch

import objds
import objds.torch


def config_for(setting, bucket, **options):
    return objds.DataConfig(**setting.location(bucket), **options)


def write(setting, bucket, **options):
    save(setting.workload, **setting.location(bucket), **options)


def save(workload, workers=4, **options):
    attributes = [("values", workload.dtype, workload.shape), ("number", "int64", ())]
    with objds.DataSaver(
        objds.DataConfig(attributes=attributes, **options), num_worker_threads=workers
    ) as saver:
        for values, numbers in workload.pieces():
            saver({"values": values, "number": numbers})


def count(setting, bucket):
    return config_for(setting, bucket).get_length


def loader_for(dataset, batch, loader="stock", workers=0, shuffle=True, **options):
    kind = torch.utils.data.DataLoader if loader == "stock" else objds.torch.DataLoader
    return kind(
        dataset, batch, shuffle=shuffle, num_workers=workers, persistent_workers=workers > 0, **options
    )


def cold(setting, bucket, objects=None, index=False, **options):
    where = {"index": True} if index else {"cache_folder_path": setting.new_folder()}
    dataset = objds.torch.Dataset(config_for(setting, bucket), **where)
    return loader_for(dataset, setting.workload.batch, **options)


def cached(setting, bucket):
    dataset = objds.torch.Dataset(config_for(setting, bucket))
    dataset.prefetch()
    return dataset


def warm(setting, bucket, objects=None, **options):
    return loader_for(cached(setting, bucket), setting.workload.batch, **options)


def remote(setting, bucket):
    dataset = objds.torch.Dataset(config_for(setting, bucket), index=True)
    return dataset.__getitem__, lambda rows: torch.utils.data.default_collate(dataset.__getitems__(rows))
