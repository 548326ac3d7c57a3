"""What one node of a large cluster downloads, and what a small cache costs."""

import os
import time

import numpy as np

import objds
import objds.torch
from benchmarks.contenders.ours import config_for

SHARD_BYTES, ROW_BYTES, PACK = 2**16, 512, 256
"""Shards are small, so that there can be many."""
ROWS_AT_ONCE = 2**13


def store(setting, bucket, shards, are_documents):
    shape = (None,) if are_documents else (ROW_BYTES // 2,)
    config = config_for(
        setting, bucket, attributes=[("tokens", "uint16", shape)], max_object_size=SHARD_BYTES
    )
    random, start = np.random.default_rng(0), time.perf_counter()
    with objds.DataSaver(config) as saver:
        for _ in range(-(-shards * SHARD_BYTES // ROW_BYTES // ROWS_AT_ONCE)):
            tokens = random.integers(50_000, size=(ROWS_AT_ONCE, ROW_BYTES // 2), dtype=np.uint16)
            cuts = np.unique(random.integers(1, tokens.size, ROWS_AT_ONCE))
            saver({"tokens": np.split(tokens.ravel(), cuts) if are_documents else tokens})
    yield {"value": 0, "seconds": time.perf_counter() - start}


def _thirds(dataset):
    count = len(dataset)
    return objds.torch.Mix(
        {
            "half": dataset.select(range(count // 2)),
            "third": dataset.select(range(count // 2, count * 5 // 6)),
            "sixth": dataset.select(range(count * 5 // 6, count)),
        }
    )


SOURCES = {
    "rows": lambda dataset: dataset,
    "windows": lambda dataset: objds.torch.Windows(dataset, {"tokens": (0, 4)}),
    "a mix of three": _thirds,
    "packs": lambda dataset: objds.torch.Packed(dataset, "tokens", PACK),
    "best-fit packs": lambda dataset: objds.torch.Packed(dataset, "tokens", PACK, "best_fit"),
}


def download(setting, bucket, source, nodes=1, cache_share=None):
    """The bytes that a node in the middle fetches in a cold epoch, against its share of the stored ones."""
    config, start = config_for(setting, bucket), time.perf_counter()
    stored = sum(shard.size for shard in objds.Reader(config, index=True).view.storage.snapshot.shards)
    os.environ["LOCAL_WORLD_SIZE"] = "1"
    limit = cache_share and int(cache_share * stored)
    with objds.torch.Dataset(config, cache_folder_path=setting.new_folder(), cache_limit=limit) as dataset:
        loader = objds.torch.DataLoader(SOURCES[source](dataset), 32, True, rank=nodes // 3, world_size=nodes)
        planning = dataset.stats["bytes_downloaded"]
        for _ in loader:
            pass
        times = (dataset.stats["bytes_downloaded"] - planning) * nodes / stored
    yield {"value": times, "seconds": time.perf_counter() - start}
