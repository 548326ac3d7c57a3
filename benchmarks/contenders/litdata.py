"""litdata, with its recommended 64 MB chunks and the row type that it reads fastest."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import boto3
import litdata
import torch
from botocore.config import Config
from litdata.streaming import downloader
from litdata.streaming.writer import BinaryWriter

from benchmarks import bare
from benchmarks.photos import augmented

# It has no option for a plain-http endpoint.
downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True


def _has_large_rows(setting):
    """Large rows read fastest as tensors decoded one at a time, small ones as flat arrays."""
    return setting.workload.row_bytes >= 4096


def write(setting, bucket, shard_bytes="64MB", workers=4):
    # The writer that `optimize` runs, without the seconds that it takes to start its processes.
    folder, client = (
        setting.new_folder(),
        boto3.client("s3", config=Config(max_pool_connections=max(10, workers))),
    )
    writer = BinaryWriter(str(folder), chunk_bytes=shard_bytes)
    convert = torch.from_numpy if _has_large_rows(setting) else lambda row: row.reshape(-1)

    def upload(path):
        client.upload_file(str(path), bucket, f"rows/{Path(path).name}")
        Path(path).unlink()

    with ThreadPoolExecutor(workers) as pool:
        uploads = []
        for values, numbers in setting.workload.pieces():
            for row, number in zip(values, numbers.tolist(), strict=True):
                if chunk := writer.add_item(number, (convert(row), number)):
                    uploads.append(pool.submit(upload, chunk))
        last_chunks = writer.done()
        writer.merge()
        uploads += [pool.submit(upload, path) for path in (*last_chunks, folder / "index.json")]
        for started in uploads:
            started.result()


def _dataset(setting, source):
    return litdata.StreamingDataset(
        source,
        cache_dir=str(setting.new_folder()) if source.startswith("s3:") else None,
        shuffle=True,
        max_cache_size="100GB",
        max_pre_download=16,
        batch_decode=0 if _has_large_rows(setting) else "auto",
    )


def count(setting, bucket):
    return len(_dataset(setting, f"s3://{bucket}/rows"))


def cold(setting, bucket, objects, workers=0):
    dataset = _dataset(setting, f"s3://{bucket}/rows")
    return litdata.StreamingDataLoader(dataset, batch_size=setting.workload.batch, num_workers=workers)


def warm(setting, bucket, objects):
    # On a local folder it maps the chunks in place.
    bare.download(objects, folder := setting.new_folder())
    return litdata.StreamingDataLoader(
        _dataset(setting, str(folder / "rows")), batch_size=setting.workload.batch
    )


def remote(setting, bucket):
    return _dataset(setting, f"s3://{bucket}/rows").__getitem__, None


def orders(setting, rows, shard_rows, batch):
    folder = str(setting.new_folder())
    writer = BinaryWriter(folder, chunk_size=shard_rows)
    for number in range(rows):
        writer.add_item(number, number)
    writer.done()
    writer.merge()
    loader = litdata.StreamingDataLoader(litdata.StreamingDataset(folder, shuffle=True), batch_size=batch)
    while True:
        yield torch.cat(list(loader))


class _Photos(litdata.StreamingDataset):
    def __getitem__(self, index):
        data, number = super().__getitem__(index)
        return torch.from_numpy(augmented(data)), number


def photos(setting, workers):
    folder = setting.new_folder()
    writer = BinaryWriter(str(folder), chunk_bytes="64MB")
    for data, number in setting.workload.files():
        writer.add_item(number, (data, number))
    writer.done()
    writer.merge()
    options = {"batch_size": setting.workload.batch, "num_workers": workers, "persistent_workers": True}
    return litdata.StreamingDataLoader(_Photos(str(folder), shuffle=True), **options)
