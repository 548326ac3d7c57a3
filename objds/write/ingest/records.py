"""What a job has finished, kept in the store so that the same `write_id` can take it up again."""

import json
import os
import pickle
import sys
from collections.abc import Iterator, Sequence
from hashlib import sha256
from itertools import count, takewhile
from types import SimpleNamespace
from typing import Any, NamedTuple

import xxhash

from objds.config import StorageConfig
from objds.errors import ConfigError
from objds.format import entries, keys
from objds.format.commit import MAX_COMMIT_BYTES, seal
from objds.format.entries import Shard, parse_shards
from objds.format.history import History
from objds.store import Store

_RECORD_FORMAT = 1
_FETCH_AT_ONCE = 256


class IngestRecord(NamedTuple):
    """The shards that hold exactly the rows of `inputs[start:stop]`."""

    start: int
    stop: int
    shards: list[Shard]
    rows: Sequence[int] = ()
    """The number of rows of each input, if the inputs become logs."""


def attempt_for(write_id: str, history: History) -> str:
    """The job's attempt id: the same for every run, until `gc` retires it. All of its objects then age together."""
    seeds = (json.dumps(["ingest", write_id, generation]).encode() for generation in count())
    attempts = (sha256(seed).hexdigest()[:32] for seed in seeds)
    return next(attempt for attempt in attempts if attempt not in history.retired_attempts)


def save_record(store: Store, attempt: str, fingerprint: str, record: IngestRecord) -> None:
    shards = [shard.to_dict() for shard in record.shards]
    document = {"ingest": _RECORD_FORMAT, "job": fingerprint, **record._asdict(), "shards": shards}
    store.put(keys.file_key(attempt, keys.random_number()), [seal(json.dumps(document).encode())])


def finished_records(
    store: Store, attempt: str, fingerprint: str, inputs: int, write_id: str
) -> list[IngestRecord]:
    """The records of finished work, in order and without overlap. Work with a damaged record or shard is redone."""
    names, present = list(_sizes(store, keys.FILES, attempt)), uploaded_shards(store, attempt)
    if names:  # A name that changed on its way can't be fetched.
        names = sorted(_sizes(store, keys.FILES, attempt).keys() & names)
    records = []
    for first in range(0, len(names), _FETCH_AT_ONCE):
        for job, record in filter(
            None, map(_parse, store.get_many(names[first : first + _FETCH_AT_ONCE], MAX_COMMIT_BYTES))
        ):
            if job != fingerprint or record.stop > inputs:
                raise ConfigError(
                    f"The unfinished job {write_id!r} in {store.url()} had other inputs, attributes, batched= or "
                    "cast=. Resume it with the same ones in the same order, or use a new write_id."
                )
            if all(present.get(shard.key) == shard.size for shard in record.shards):
                records.append(record)
    chosen: list[IngestRecord] = []
    # A task that was retried, or that outlived its job, may have recorded the same inputs again.
    for record in sorted(records, key=lambda record: (record.start, -record.stop)):
        if not chosen or record.start >= chosen[-1].stop:
            chosen.append(record)
    return chosen


def uploaded_shards(store: Store, attempt: str) -> dict[str, int]:
    return _sizes(store, keys.SHARDS, attempt)


def uploaded_files(store: Store, attempt: str) -> dict[str, int]:
    return _sizes(store, keys.FILES, attempt)


def remove_leftovers(store: Store, attempt: str, published: Sequence[Shard]) -> None:
    """Delete the records, and the shards that were joined or made twice.

    Only for an attempt that can't publish again.
    """
    unused = uploaded_shards(store, attempt).keys() - {shard.key for shard in published}
    store.delete([*_sizes(store, keys.FILES, attempt), *sorted(unused)])


def fingerprint_of(inputs: Sequence[Any], *settings: Any) -> str:
    """A digest of the job's inputs and settings, which is equal for equal values in any process."""
    try:
        return _digest((list(inputs), settings))
    except (pickle.PicklingError, TypeError, AttributeError, ValueError, RecursionError) as error:
        raise ConfigError(
            f"With a write_id, inputs must be plain values such as paths or numbers, so that a resumed job can "
            f"recognise them: {error}"
        ) from error


def _digest(value: Any) -> str:
    hasher = xxhash.xxh3_128()
    pickler = _ByValue(SimpleNamespace(write=hasher.update), 4)
    pickler.fast = True  # Else an object that occurs twice differs from two equal ones.
    pickler.dump(value)
    return hasher.hexdigest()


class _ByValue(pickle.Pickler):
    """Stands in for what pickles differently from one process to the next."""

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, set | frozenset):
            return sorted(map(_digest, value))
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, StorageConfig):
            return repr(value)
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(value, torch.Tensor):
            flat = value.detach().cpu().contiguous().view(-1)
            return str(value.dtype), tuple(value.shape), flat.view(torch.uint8).numpy().tobytes()
        return None


def _sizes(store: Store, folder: str, attempt: str) -> dict[str, int]:
    prefix, pattern = f"{folder}/{attempt}-", keys.SHARD_KEY if folder == keys.SHARDS else keys.FILE_KEY
    listed: Iterator[Any] = takewhile(lambda one: one.key.startswith(prefix), store.objects(folder, prefix))
    return {one.key: one.size for one in listed if pattern.fullmatch(one.key)}


def _parse(raw: bytes) -> tuple[str, IngestRecord] | None:
    if seal(b"{" + raw.partition(b",")[2]) != raw:
        return None
    try:
        document = json.loads(raw)
        entries.count(document["ingest"], _RECORD_FORMAT, _RECORD_FORMAT)
        start = entries.count(document["start"], 0, sys.maxsize)
        stop = entries.count(document["stop"], start + 1, sys.maxsize)
        rows = [entries.count(one, 0, sys.maxsize) for one in document.get("rows", ())]
        return document["job"], IngestRecord(start, stop, parse_shards(document["shards"]), rows)
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
