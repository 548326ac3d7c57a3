"""mosaicml-streaming, with its default shards and shuffle, and no bound on how far it downloads ahead."""

import sys
import types
import warnings

import torch

from benchmarks import bare
from benchmarks.photos import augmented

# These parts are not used here, and would need torchvision and transformers.
for _unused in ("multimodal", "text", "vision", "base.dataloader"):
    sys.modules[f"streaming.{_unused}"] = types.ModuleType(_unused)
sys.modules["streaming.base.dataloader"].StreamingDataLoader = None

import streaming  # noqa: E402

warnings.filterwarnings("ignore", "The given NumPy array is not writable")


def write(setting, bucket, shard_bytes=2**26, workers=None):
    workload = setting.workload
    columns = {"values": f"ndarray:{workload.dtype}:{','.join(map(str, workload.shape))}", "number": "int"}
    with streaming.MDSWriter(
        out=f"s3://{bucket}/rows", columns=columns, size_limit=shard_bytes, max_workers=workers
    ) as writer:
        for values, numbers in workload.pieces():
            for row, number in zip(values, numbers.tolist(), strict=True):
                writer.write({"values": row, "number": number})


class Loader(torch.utils.data.DataLoader):
    def __iter__(self):
        return ((batch["values"], batch["number"]) for batch in super().__iter__())


def _from_bucket(setting, bucket):
    workload, where = setting.workload, {"remote": f"s3://{bucket}/rows", "local": str(setting.new_folder())}
    return streaming.StreamingDataset(
        shuffle=True, batch_size=workload.batch, predownload=workload.rows, **where
    )


def count(setting, bucket):
    return _from_bucket(setting, bucket).num_samples


def cold(setting, bucket, objects, workers=0):
    dataset = _from_bucket(setting, bucket)
    for stream in dataset.streams:  # Or the forked workers would share the connection that fetched the index.
        stream._downloader.clean_up()
    return Loader(dataset, setting.workload.batch, num_workers=workers)


def warm(setting, bucket, objects):
    # Its class for local data: the same rows, without the threads that watch downloads.
    folder = setting.new_folder()
    bare.download(objects, folder)
    return Loader(streaming.LocalDataset(str(folder / "rows")), setting.workload.batch, shuffle=True)


def orders(setting, rows, shard_rows, batch):
    folder = str(setting.new_folder())
    # A shard holds its header, and 4 bytes beside each row.
    with streaming.MDSWriter(
        out=folder, columns={"number": "int"}, size_limit=200 + 12 * shard_rows
    ) as writer:
        for number in range(rows):
            writer.write({"number": number})
    dataset = streaming.StreamingDataset(local=folder, shuffle=True, batch_size=batch)
    dataset._unique_worker_world = dataset._unique_rank_world.detect_workers()
    dataset._parallel_worker_world = dataset._parallel_rank_world.detect_workers()
    while True:
        # What iterating would read, without the minutes that reading takes.
        numbers = dataset._get_work(*dataset._resume_incr_epoch())
        yield numbers[numbers >= 0]


class _Photos(streaming.LocalDataset):
    def get_item(self, index):
        row = super().get_item(index)
        return {"values": torch.from_numpy(augmented(row["jpeg"])), "number": row["number"]}


def photos(setting, workers):
    folder = str(setting.new_folder())
    with streaming.MDSWriter(out=folder, columns={"jpeg": "bytes", "number": "int"}) as writer:
        for data, number in setting.workload.files():
            writer.write({"jpeg": data, "number": number})
    options = {"shuffle": True, "num_workers": workers, "persistent_workers": True}
    return Loader(_Photos(folder), setting.workload.batch, **options)
