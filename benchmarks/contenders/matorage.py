"""matorage, writing in memory and otherwise with its default settings."""

import matorage
import matorage.torch
import torch


def _config(setting, bucket):
    workload = setting.workload
    config = matorage.DataConfig(
        endpoint=setting.direct_endpoint,
        access_key=setting.access_key,
        secret_key=setting.secret_key,
        dataset_name=bucket,
        attributes=[("values", workload.dtype, workload.shape), ("number", "int64", (1,))],
    )
    # It would refuse to read through another endpoint than the writer's, and make a bucket of its own.
    config.endpoint, config.bucket_name = setting.endpoint, bucket
    return config


def write(setting, bucket):
    saver = matorage.DataSaver(_config(setting, bucket), inmemory=True, multipart_upload_size=2**26)
    for values, numbers in setting.workload.pieces():
        saver({"values": values, "number": numbers})
    saver.disconnect()


def count(setting, bucket):
    return len(matorage.torch.Dataset(_config(setting, bucket), index=True))


def warm(setting, bucket, objects):
    dataset = matorage.torch.Dataset(_config(setting, bucket), cache_folder_path=str(setting.new_folder()))
    return torch.utils.data.DataLoader(dataset, setting.workload.batch, shuffle=True)


# Opening a dataset downloads all of it.
cold = warm


def remote(setting, bucket):
    return matorage.torch.Dataset(_config(setting, bucket), index=True).__getitem__, None
