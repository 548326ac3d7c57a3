"""Versions, datasets that change under a reader, long histories and reading offline."""

from dataclasses import replace

import numpy as np
import pytest

from objds import DataSaver, Reader
from objds.errors import ConflictError, IntegrityError, NotFoundError
from objds.format import keys
from objds.format.commit import encode_commit
from objds.format.history import pack_commits
from tests.support.numbered import payload, save_numbered
from tests.support.tampering import flip

modes = pytest.mark.parametrize("index", [False, True], ids=["cached", "index"])


def numbers(reader, key=slice(None)):
    return reader[key]["number"].tolist()


def refresh(config, first):
    values = np.arange(first, first + 30)
    with DataSaver(config, refresh=True) as saver:
        saver({"number": values, "payload": payload(values, 8)})


def delete(config):
    store = config.store()
    store.delete([one.key for folder in (keys.SHARDS, keys.COMMITS) for one in store.objects(folder)])


@modes
def test_a_refresh_in_mid_epoch(location, index):
    config = save_numbered(location, 30, 10)
    running = Reader(config, index=index)
    first = numbers(running, slice(10))
    refresh(config, 100)
    assert first + numbers(running, slice(10, None)) == list(range(30))
    newer = Reader(config, index=index)
    assert numbers(newer) == list(range(100, 130))
    assert numbers(Reader(config, index=index, version=1)) == list(range(30))
    assert (running.version, newer.version) == (1, 2)
    assert [(one["version"], one["op"], one["rows"]) for one in newer.history()] == [
        (1, "append", 30),
        (2, "replace", 30),
    ]


@modes
def test_a_dataset_deleted_and_made_again(location, index):
    config = save_numbered(location, 30, 10)
    running, saver = Reader(config, index=index, clear=False), DataSaver(config)
    saver(running[:10])
    saver._uploader.finish()  # Or the upload would race the delete.
    delete(config)
    save_numbered(location, 30, 10, first=100)
    with pytest.raises(IntegrityError, match=r"missing.*deleted"):
        running[25]
    with pytest.raises(ConflictError, match="was deleted"):
        saver.disconnect()
    assert numbers(Reader(config, index=index)) == list(range(100, 130))


def test_a_shard_deleted_while_it_is_written_is_a_conflict(folder_location):
    store = save_numbered(folder_location, 2, 2).store()

    def parts():
        yield b"some"
        next(store.local_path("shards").glob("*.tmp")).unlink()

    with pytest.raises(ConflictError, match="deleted while it was being written"):
        store.put("shards/late", parts())


def extend_history(config, up_to):
    """Commits that repeat the first one's shard, as many writers would have left them."""
    history = config.history()
    first = history.commits[0]
    for version in range(history.version + 1, up_to + 1):
        change = replace(first.change, attempt=keys.new_id())
        history.add(encode_commit(change, version, history.commits[-1].digest, first.dataset_id, first.time))
    return history


@pytest.mark.slow
def test_opening_ten_thousand_commits_takes_few_requests(proxy, s3_location):
    config = save_numbered(s3_location, 2, 2)
    history, store = extend_history(config, 10_020), config.store()
    # Only the commits that an open must touch are stored: the first page, and those after the last checkpoint.
    for commit in history.commits[1:100] + history.commits[9_999:]:
        store.put(keys.commit_key(commit.version), [commit.raw])
    for last in range(100, 10_001, 100):
        store.put(keys.checkpoint_key(last), [pack_commits(history.commits[last - 100 : last])])
    reader = Reader(config.replace(endpoint=proxy.endpoint), index=True)
    assert (reader.version, len(reader), len(reader.history())) == (10_020, 20_040, 10_020)
    assert len(proxy.log) < 130
    assert len(Reader(config, version=4_321)) == 8_642


def test_writers_leave_checkpoints_and_a_bad_one_has_no_effect(location):
    config = save_numbered(location, 2, 2)
    for commit in extend_history(config, 99).commits[1:]:
        config.store().put(keys.commit_key(commit.version), [commit.raw])
    for _ in range(2):
        save_numbered(location, 2, 2)
    assert [one.key for one in config.store().objects(keys.CHECKPOINTS)] == [keys.checkpoint_key(100)]
    assert config.get_length == 202
    flip(config, keys.checkpoint_key(100), 5000)
    assert config.get_length == 202


@pytest.mark.parametrize("complevel", [0, 1])
def test_a_cached_dataset_opens_offline(proxy, complevel):
    config = save_numbered(proxy.location, 30, 10, compressor={"complevel": complevel})
    with pytest.raises(NotFoundError, match="objds pull"):
        Reader(config, offline=True)
    with Reader(config, clear=False) as reader:
        reader.select(range(20)).prefetch()
    requests = len(proxy.log)
    for _ in range(2):
        with Reader(config, offline=True) as reader:
            assert numbers(reader, slice(20)) == list(range(20))
            assert len(reader.select(range(20)).filter(lambda rows: rows["number"] < 3, ["number"])) == 3
            with pytest.raises(NotFoundError, match="not in the cache"):
                reader[25]
    assert len(proxy.log) == requests
