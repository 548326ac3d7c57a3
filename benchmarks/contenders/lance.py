"""Lance, with rows as fixed-size binary: its `take` is several times slower on long fixed-size lists."""

import importlib
import os
import warnings

import numpy as np
import pyarrow as pa
import torch

from benchmarks import bare

warnings.filterwarnings("ignore", "The given NumPy array is not writable")
lance = None


def after_fork():
    """Its runtime must not cross a fork."""
    global lance
    lance = importlib.import_module("lance")


def _storage(setting):
    return {"endpoint": f"http://{setting.endpoint}", "allow_http": "true"}


def write(setting, bucket, shard_bytes=None, workers=None):
    if workers:
        os.environ["LANCE_IO_THREADS"] = os.environ["LANCE_UPLOAD_CONCURRENCY"] = str(workers)
    files = {"max_rows_per_file": shard_bytes // setting.workload.row_bytes} if shard_bytes else {}
    row_type = pa.binary(setting.workload.row_bytes)
    plain = {"lance-encoding:compression": "none"}
    schema = pa.schema([pa.field("values", row_type, False, plain), pa.field("number", pa.int64(), False)])
    batches = (
        pa.record_batch(
            [pa.Array.from_buffers(row_type, len(values), [None, pa.py_buffer(values)]), pa.array(numbers)],
            schema=schema,
        )
        for values, numbers in setting.workload.pieces()
    )
    lance.write_dataset(
        batches, f"s3://{bucket}/rows", schema=schema, storage_options=_storage(setting), **files
    )


def _open(setting, bucket):
    return lance.dataset(f"s3://{bucket}/rows", storage_options=_storage(setting))


def count(setting, bucket):
    return _open(setting, bucket).count_rows()


class Rows(torch.utils.data.Dataset):
    """One `take` for a batch, turned into tensors without a copy."""

    def __init__(self, dataset, workload):
        self._dataset, self._workload, self._length = dataset, workload, dataset.count_rows()

    def __len__(self):
        return self._length

    def __getitems__(self, rows):
        values, numbers = (
            column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
            for column in self._dataset.take(rows).columns
        )
        flat = np.frombuffer(values.buffers()[1], self._workload.dtype)
        shaped = flat.reshape(-1, *self._workload.shape)[values.offset :][: len(rows)]
        return torch.from_numpy(shaped), torch.from_numpy(numbers.to_numpy())


def warm(setting, bucket, objects, workers=bare.THREADS):
    folder = setting.new_folder()
    bare.download(objects, folder, workers)
    rows = Rows(lance.dataset(folder / "rows"), setting.workload)
    return torch.utils.data.DataLoader(rows, setting.workload.batch, shuffle=True, collate_fn=tuple)


# It has no cache, and a copy is much quicker than a request for every row.
cold = warm


def remote(setting, bucket):
    # The default of 64 would fetch a batch's two columns in two rounds.
    os.environ["LANCE_IO_THREADS"] = "128"
    take = Rows(_open(setting, bucket), setting.workload).__getitems__
    return lambda row: take([row]), take


def narrowed(setting, bucket, columns=None, rows=None):
    """Straight from the bucket: the columns in one scan, or the rows in shuffled batches."""
    if columns:
        return [_open(setting, bucket).to_table(columns)[columns[0]].to_numpy()]
    take, order = remote(setting, bucket)[1], np.random.default_rng(0).permutation(rows).tolist()
    batch = setting.workload.batch
    return (take(order[start : start + batch]) for start in range(0, len(order), batch))


def add_column(setting, bucket, name, values):
    column = pa.FixedSizeListArray.from_arrays(pa.array(values.ravel()), values.shape[1])
    _open(setting, bucket).add_columns(pa.table({name: column}).to_reader())


def _among(numbers):
    return f"number IN ({', '.join(map(str, numbers))})"


def update(setting, bucket, rows, numbers):
    """These rows still hold their own numbers, and get the negatives. An expression is quicker than a merge."""
    _open(setting, bucket).update({"number": "-number"}, where=_among(rows))


def delete(setting, bucket, rows, numbers):
    _open(setting, bucket).delete(_among(numbers))


def column_at(setting, bucket, name, rows):
    dataset = _open(setting, bucket)
    table = dataset.to_table([name]) if rows is None else dataset.take(rows, [name])
    values = table[name].to_numpy()
    return np.stack(values) if values.dtype == object else values
