"""Packs and token budgets over stored documents."""

import os
import time
from functools import partial

import objds
import objds.torch
from benchmarks.contenders.ours import config_for
from benchmarks.documents import BATCH, EOS, LENGTH, MAX_TOKENS, documents, timed_epochs
from benchmarks.processes import memory_status
from benchmarks.workloads import WrongRows
from objds.format import keys
from objds.format.commit import APPEND, Change, encode_commit

_SHARDS_A_COMMIT = 1000


def write(setting, bucket, count):
    with objds.DataSaver(config_for(setting, bucket, attributes=[("input_ids", "uint16", (None,))])) as saver:
        saver({"input_ids": documents(count)})
    yield {}


def _loader(dataset, method):
    if method == "max_tokens":
        collate = partial(objds.torch.pad_collate, attention_mask=True)
        return objds.torch.DataLoader(dataset, max_tokens=MAX_TOKENS, length="input_ids", collate_fn=collate)
    packed = objds.torch.Packed(dataset, "input_ids", LENGTH, method, EOS)
    return objds.torch.DataLoader(packed, BATCH, shuffle=True)


def warm(setting, bucket, count, method):
    dataset = objds.torch.Dataset(config_for(setting, bucket), as_dict=True)
    dataset.prefetch()
    loader = _loader(dataset, method)
    for sample in timed_epochs(lambda: loader, count, setting.seconds):
        padding = loader.dataset.padding if method != "max_tokens" else 1 - sample["real"] / sample["places"]
        yield sample | {"padding": 100 * padding}


def repeat_shards(setting, bucket, count):
    """Lists the stored shards again and again, up to so many documents. Each listing is read as its own shard."""
    config = config_for(setting, bucket)
    snapshot, history = objds.Reader(config, index=True).view.storage.snapshot, config.history(60)
    full = snapshot.shards[:-1] or snapshot.shards
    shards = list(full) * -(-(count - snapshot.rows) // sum(one.rows for one in full))
    for start in range(0, len(shards), _SHARDS_A_COMMIT):
        some = tuple(shards[start : start + _SHARDS_A_COMMIT])
        change = Change(
            op=APPEND,
            attempt=keys.new_id(),
            name=config.dataset_name,
            schema=snapshot.schema,
            compressor=config.compressor,
            shards=some,
        )
        parent, time_made = history.commits[-1].digest, "2000-01-01T00:00:00+00:00"
        raw = encode_commit(change, history.version + 1, parent, snapshot.dataset_id, time_made)
        history.store.put(keys.commit_key(history.add(raw).version), [raw])
    yield {}


def opening(setting, bucket, method):
    """One sample, since it reports the peak of a new process. A plan stays in the cache for the next job."""
    start = time.perf_counter()
    dataset = objds.torch.Dataset(config_for(setting, bucket), as_dict=True, index=True)
    loader = _loader(dataset, method)
    seconds = time.perf_counter() - start
    loader.skip(10**8)
    state = loader.state_dict()
    loader.set_epoch(0)
    start = time.perf_counter()
    loader.load_state_dict(state)
    batch = next(iter(loader))
    resuming = time.perf_counter() - start
    wanted = loader.dataset[loader.indices_at(10**8 % len(loader), 10**8 // len(loader))]
    if sorted(batch["input_ids"].tolist()) != sorted(wanted["input_ids"].tolist()):
        raise WrongRows("A resumed loader gave another batch.")
    peak = memory_status(os.getpid(), "VmHWM")
    yield {"value": seconds, "seconds": seconds, "peak": peak, "resuming": resuming, "rows": len(dataset)}
