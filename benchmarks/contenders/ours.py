"""objds, with its default settings and so with every check on."""

import itertools

import numpy as np
import torch

import objds
import objds.torch
from benchmarks.photos import SIDE


def config_for(setting, bucket, **options):
    return objds.DataConfig(**setting.location(bucket), **options)


def write(setting, bucket, **options):
    workload = setting.workload
    attributes = [("values", workload.dtype, workload.shape), ("number", "int64", ())]
    with objds.DataSaver(config_for(setting, bucket, attributes=attributes, **options)) as saver:
        for values, numbers in workload.pieces():
            saver({"values": values, "number": numbers})


def count(setting, bucket):
    return config_for(setting, bucket).get_length


def loader_for(dataset, batch, loader="stock", workers=0):
    kind = torch.utils.data.DataLoader if loader == "stock" else objds.torch.DataLoader
    return kind(dataset, batch, shuffle=True, num_workers=workers, persistent_workers=workers > 0)


def cold(setting, bucket, objects=None, index=False, columns=None, rows=None, **options):
    where = {"index": True} if index else {"cache_folder_path": setting.new_folder()}
    dataset = objds.torch.Dataset(config_for(setting, bucket), columns=columns, **where)
    return loader_for(dataset if rows is None else dataset.select(rows), setting.workload.batch, **options)


def narrowed(setting, bucket, **options):
    loader = cold(setting, bucket, **options)
    with loader.dataset:
        yield from loader


def state_in_mid_epoch(setting, bucket):
    sampler = objds.torch.BatchSampler(
        objds.torch.Dataset(config_for(setting, bucket), index=True), setting.workload.batch, True
    )
    for _ in itertools.islice(sampler, len(sampler) // 2):
        pass
    return sampler.state_dict()


def cached(setting, bucket):
    dataset = objds.torch.Dataset(config_for(setting, bucket))
    dataset.prefetch()
    return dataset


def warm(setting, bucket, objects=None, **options):
    return loader_for(cached(setting, bucket), setting.workload.batch, **options)


def remote(setting, bucket):
    dataset = objds.torch.Dataset(config_for(setting, bucket), index=True)
    return dataset.__getitem__, lambda rows: torch.utils.data.default_collate(dataset.__getitems__(rows))


def orders(setting, rows, shard_rows, batch, bucket, shuffle, seed):
    config = config_for(setting, bucket, attributes=("number", "int64", ()), max_object_size=8 * shard_rows)
    if not config.get_length:
        with objds.DataSaver(config) as saver:
            saver({"number": np.arange(rows)})
    # Index mode downloads nothing ahead.
    sampler = objds.torch.BatchSampler(objds.torch.Dataset(config, index=True), batch, shuffle, seed=seed)
    while True:
        yield [row for step in sampler for row in step]


def write_photos(setting, bucket):
    attributes = [("values", "image", ()), ("number", "int64", ())]
    with objds.DataSaver(config_for(setting, bucket, attributes=attributes)) as saver:
        for data, number in setting.workload.files():
            saver({"values": [data], "number": [number]})


def photos(setting, bucket, **options):
    decoder = objds.ImageDecoder(SIDE, crop="random", flip=True)
    dataset = cached(setting, bucket).with_options(decode={"values": decoder})
    return loader_for(dataset, setting.workload.batch, **options)


def add_column(setting, bucket, name, values):
    with objds.DataEditor(config_for(setting, bucket)) as edit:
        edit.add_column((name, values.dtype, values.shape[1:]), values)


def update(setting, bucket, rows, numbers):
    with objds.DataEditor(config_for(setting, bucket)) as edit:
        edit.update(rows, {"number": numbers})


def delete(setting, bucket, rows, numbers):
    with objds.DataEditor(config_for(setting, bucket)) as edit:
        edit.delete(rows)


def column_at(setting, bucket, name, rows):
    with objds.Reader(config_for(setting, bucket), index=True, columns=[name]) as reader:
        return reader[slice(None) if rows is None else rows][name]
