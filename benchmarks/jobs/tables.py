"""Importing Parquet and JSON Lines into a folder, and pyarrow reading them by itself."""

import json
import os
import shutil
import tempfile
import time

import numpy as np
import pyarrow as pa
import pyarrow.json as pa_json
import pyarrow.parquet as pq

import objds
from benchmarks.processes import memory_status
from benchmarks.workloads import WrongRows

BLOCK_ROWS = 20_000


def _block():
    """Documents: an id, a score, about 400 letters of text and about 64 tokens."""
    random = np.random.default_rng(0)
    words = np.array(
        ["".join(map(chr, random.integers(97, 123, size))) for size in random.integers(2, 10, 30_000)]
    )
    lengths = random.integers(16, 112, BLOCK_ROWS)
    tokens = np.split(random.zipf(1.2, lengths.sum()) % len(words), lengths.cumsum()[:-1])
    texts = [" ".join(words[row]) for row in tokens]
    return pa.table(
        {"id": range(BLOCK_ROWS), "score": random.random(BLOCK_ROWS), "text": texts, "tokens": tokens}
    )


def make_file(setting, path, blocks):
    block = _block()
    if path.suffix == ".parquet":
        with pq.ParquetWriter(path, block.schema) as writer:
            for start in range(0, blocks, 5):
                writer.write_table(pa.concat_tables([block] * min(5, blocks - start)))
    else:
        lines = "".join(json.dumps(row) + "\n" for row in block.to_pylist()).encode()
        with open(path, "wb") as file:
            file.writelines([lines] * blocks)
    with open(path, "rb") as written:
        os.fsync(written.fileno())
    yield {}


def imported(setting, path, blocks):
    while True:
        config, start = objds.DataConfig.from_url(path.with_name("imported")), time.perf_counter()
        objds.import_data(path, config)
        seconds, peak = time.perf_counter() - start, memory_status(os.getpid(), "VmHWM")
        rows = np.linspace(0, blocks * BLOCK_ROWS - 1, 50).astype(int)
        with objds.Reader(config, index=True) as reader:
            found, count = pa.table(reader.take(rows)), len(reader)
        if count != blocks * BLOCK_ROWS or found != _block().take(rows % BLOCK_ROWS):
            raise WrongRows(f"The import of {path} differs from it.")
        shutil.rmtree(config.url)
        yield {"value": count / seconds, "seconds": seconds, "peak": peak}


def _batches(path):
    return pq.ParquetFile(path).iter_batches() if path.suffix == ".parquet" else pa_json.open_json(path)


def _into_one_table(path):
    return len((pq.read_table if path.suffix == ".parquet" else pa_json.read_json)(path))


def _in_batches(path):
    return sum(map(len, _batches(path)))


def _and_written(path):
    """The least that any import does: the values, as they are in memory, reach the disk."""
    rows = 0
    with tempfile.TemporaryFile(dir=path.parent) as file:
        for batch in _batches(path):
            file.writelines(buffer for column in batch.columns for buffer in column.buffers() if buffer)
            rows += len(batch)
        file.flush()
        os.fsync(file.fileno())
    return rows


def read_alone(setting, path, way):
    read = {"table": _into_one_table, "batches": _in_batches, "written": _and_written}[way]
    while True:
        start = time.perf_counter()
        rows = read(path)
        seconds = time.perf_counter() - start
        yield {"value": rows / seconds, "seconds": seconds}
