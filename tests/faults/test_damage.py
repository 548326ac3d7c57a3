"""Damage to the cache or the store gives the right rows or an error that names it."""

import os
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

from objds import DataSaver, Reader
from objds.cache import lease
from objds.errors import IntegrityError, NotFoundError
from objds.format.keys import commit_key
from objds.format.snapshot import snapshot_of
from objds.torch import Dataset
from tests.support.children import forked
from tests.support.numbered import joined, numbers_in, payload, save_numbered
from tests.support.tampering import contents, flip, flipped, image_and_table, overwrite, shards_of

modes = pytest.mark.parametrize("index", [False, True], ids=["cached", "index"])
levels = pytest.mark.parametrize("complevel", [0, 1], ids=["plain", "zlib"])


def epoch(dataset, **options):
    return sorted(joined(numbers_in(DataLoader(dataset, batch_size=7, shuffle=True, **options))))


def change_unseen(path):
    before, data = path.stat(), path.read_bytes()
    path.write_bytes(flipped(data, data.index(payload([15], 8).tobytes())))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@levels
@pytest.mark.parametrize("harm", [change_unseen, lambda path: os.truncate(path, 100), Path.unlink])
def test_a_harmed_cached_shard_is_fetched_again(proxy, s3_location, tmp_path, harm, complevel):
    config = save_numbered(s3_location, 30, 10, compressor={"complevel": complevel})
    with Reader(config, clear=False, cache_folder_path=tmp_path) as reader:
        reader.prefetch()
    shard = shards_of(config)[1]
    harm(*tmp_path.rglob(f"data/{shard.digest}*"))
    assert epoch(Dataset(config.replace(endpoint=proxy.endpoint), cache_folder_path=tmp_path)) == list(
        range(30)
    )
    assert {request.path.rpartition("/")[2] for request in proxy.requests("GET", r"\.h5")} == {
        Path(shard.key).name
    }


def test_a_change_is_found_even_while_an_earlier_reader_keeps_the_job_alive(s3_location, tmp_path):
    config = save_numbered(s3_location, 30, 10)
    with Reader(config, cache_folder_path=tmp_path) as earlier:
        earlier.prefetch()
        change_unseen(*tmp_path.rglob(f"data/{shards_of(config)[1].digest}*"))
        assert epoch(Dataset(config, cache_folder_path=tmp_path)) == list(range(30))


def test_a_job_hashes_each_shard_once(s3_location, tmp_path, monkeypatch):
    config, passes, file_matches = save_numbered(s3_location, 60, 10), tmp_path / "passes", lease.file_matches

    def counted(file, parts):
        with passes.open("a") as log:
            log.write("x")
        return file_matches(file, parts)

    with Reader(config, clear=False) as reader:
        reader.prefetch()
    monkeypatch.setattr(lease, "file_matches", counted)
    for job in (1, 2):
        with Dataset(config) as dataset:
            for _ in range(2):
                assert epoch(dataset, **forked(2)) == list(range(60))
        assert len(passes.read_text()) == 6 * job


@pytest.mark.slow
@modes
@levels
def test_no_changed_byte_of_a_shard_gives_a_wrong_row(folder_location, index, complevel):
    config = save_numbered(folder_location, 10, 10, compressor={"complevel": complevel})
    (shard,), (image, table) = shards_of(config), image_and_table(config)
    whole, noticed = image + table, 0
    places = range(0, len(whole), 41)
    for place in places:
        Path(config.url, shard.key).write_bytes(flipped(whole, place))
        try:
            with Dataset(config, index=index) as dataset:
                if not index:  # Else a slow download leaves the rows to ranged reads, as in index mode.
                    dataset.prefetch()
                assert numbers_in([dataset[:]]) == [list(range(10))]
        except IntegrityError as error:
            assert shard.key in str(error)
            noticed += 1
    # Index mode doesn't read HDF5's own structures.
    assert 0 < noticed < len(places) if index else noticed == len(places)


def change_a_row(config, shards):
    flip(config, shards[1].key, contents(config, shards[1].key).index(payload([15], 8).tobytes()))


def swap(config, shards):
    first, second = (contents(config, shard.key) for shard in shards[1:])
    overwrite(config, shards[1].key, second)
    overwrite(config, shards[2].key, first)


def cut_short(config, shards):
    overwrite(config, shards[1].key, contents(config, shards[1].key)[:-5])


def remove(config, shards):
    config.store().delete([shards[1].key])


@modes
@pytest.mark.parametrize("harm", [change_a_row, swap, cut_short, remove])
def test_a_harmed_stored_shard_is_named_and_the_epoch_fails(location, harm, index):
    config = save_numbered(location, 30, 10)
    shards = shards_of(config)
    harm(config, shards)
    dataset = Dataset(config, index=index)
    for workers in (0, 1):
        batches = iter(DataLoader(dataset, batch_size=10, num_workers=workers))
        with pytest.raises(IntegrityError, match=shards[1].key):
            list(batches)
    batches._shutdown_workers()  # Left to the garbage collector, torch waits 5 s for each.
    assert numbers_in([dataset[:10]]) == [list(range(10))]


@modes
def test_a_changed_file_is_named(location, index, tmp_path):
    config = save_numbered(location, 1, 1)
    (tmp_path / "vocab").write_text("words")
    with DataSaver(config) as saver:
        saver({"vocab": tmp_path / "vocab"}, filetype=True)
    key = snapshot_of(config.history()).files["vocab"].key
    flip(config, key, 2)
    with pytest.raises(IntegrityError, match=key):
        Reader(config, index=index).get_filetype_from_key("vocab")


@pytest.mark.parametrize("version", [1, 3])
def test_a_changed_commit_is_named(location, version):
    for _ in range(3):
        config = save_numbered(location, 2, 2)
    flip(config, commit_key(version), contents(config, commit_key(version)).index(b'"rows":2') + 7)
    with pytest.raises(IntegrityError, match=commit_key(version)):
        Reader(config)


def test_gaps_foreign_commits_and_a_lost_newest_commit(location):
    for _ in range(3):
        config, other = (save_numbered(location, 2, 2, name=name) for name in ("one", "other"))
    config.store().delete([commit_key(2)])
    for use in (Reader, DataSaver):
        with pytest.raises(IntegrityError, match=f"gap.*{commit_key(2)}"):
            use(config)
    config.store().put(commit_key(2), [contents(other, commit_key(2))])
    with pytest.raises(IntegrityError, match=f"{commit_key(2)}.*does not follow"):
        Reader(config)
    other.store().delete([commit_key(3)])
    with pytest.raises(NotFoundError, match="no version 3"):
        Reader(other, version=3)
