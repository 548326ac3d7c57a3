"""A history of commits whose shards don't exist: opening and planning must not need them."""

import os
import time

import objds.torch
from benchmarks.contenders.ours import config_for
from benchmarks.processes import memory_status
from benchmarks.workloads import WrongRows
from objds.format import keys
from objds.format.codecs import NONE
from objds.format.commit import APPEND, Change, encode_commit
from objds.format.entries import Shard
from objds.format.history import History
from objds.schema import parse_schema

SHARD_ROWS = 10_000
SHARDS_A_COMMIT = 1_000
BATCH = 256


def make(setting, bucket, shards):
    config = config_for(setting, bucket)
    history, dataset_id = History(config.store()), keys.new_id()
    schema = parse_schema([("values", "uint8", (28, 28)), ("number", "int64", ())])
    for start in range(0, shards, SHARDS_A_COMMIT):
        attempt = keys.new_id()
        entries = tuple(_shard(attempt, number) for number in range(min(SHARDS_A_COMMIT, shards - start)))
        change = Change(
            op=APPEND,
            attempt=attempt,
            name=config.dataset_name,
            schema=schema,
            compressor=config.compressor,
            shards=entries,
        )
        parent = history.commits[-1].digest if history.commits else None
        raw = encode_commit(change, history.version + 1, parent, dataset_id, "2000-01-01T00:00:00+00:00")
        history.store.put(keys.commit_key(history.add(raw).version), [raw])
        if history.version % keys.COMMITS_PER_CHECKPOINT == 0:  # As a writer does.
            history.write_checkpoint(history.version)
    yield {}


def _shard(attempt, number):
    values_size = SHARD_ROWS * (28 * 28 + 8)
    return Shard(
        rows=SHARD_ROWS,
        key=keys.shard_key(attempt, number),
        size=values_size + 8192,
        digest=keys.new_id(),
        codec=NONE,
        values_size=values_size,
        values_digest=keys.new_id(),
        table_offset=values_size + 4096,
        table_digest=keys.new_id(),
    )


def plan(setting, bucket, shards):
    """One sample, since it reports the peak of a new process."""
    start = time.perf_counter()
    dataset = objds.torch.Dataset(config_for(setting, bucket))
    rows = next(iter(objds.torch.BatchSampler(dataset, BATCH, shuffle=True)))
    seconds = time.perf_counter() - start
    if len(dataset) != shards * SHARD_ROWS or len(set(rows)) != BATCH or max(rows) >= len(dataset):
        raise WrongRows(f"Of {len(dataset):,} rows, the first batch is {rows}.")
    yield {"value": seconds, "seconds": seconds, "peak": memory_status(os.getpid(), "VmHWM")}
