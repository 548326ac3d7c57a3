"""Evictions, slow neighbours, past troubles and many readers are no reason for an error."""

import os
import resource
import signal
import sys
import time
from pathlib import Path

import h5py
import numpy as np
import pytest

from objds import DataSaver, Reader
from objds.errors import CacheError, IntegrityError
from objds.fetching import cached, mapped
from tests.support.children import Child
from tests.support.numbered import save_numbered

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def numbers(reader, rows=slice(None)):
    return reader[rows]["number"].tolist()


def trickle(proxy, seconds, path):
    """Spreads the next reply over `seconds`."""

    def deliver(client, head, body):
        client.sendall(head)
        for piece in np.array_split(np.frombuffer(body, np.uint8), 40):
            time.sleep(seconds / 40)
            client.sendall(piece)
        return True

    return proxy._deliver(deliver, {"method": "GET", "path": path})


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("evicted", [True, False])
def test_hdf5_failing_to_open_a_shard_is_damage_unless_it_was_evicted(s3_location, monkeypatch, evicted):
    reader, real = Reader(save_numbered(s3_location, 10, 10)), h5py.File

    def open_once(path, *_, **__):
        monkeypatch.setattr(h5py, "File", real)
        if evicted:
            os.unlink(path)
        raise OSError("Unable to synchronously open file (can't retrieve real path for file)")

    monkeypatch.setattr(h5py, "File", open_once)
    if evicted:
        assert numbers(reader) == list(range(10)) and h5py.File is real
    else:
        with pytest.raises(IntegrityError, match="not an HDF5 file"):
            numbers(reader)


@pytest.mark.parametrize("what", ["shards", "files"])
@pytest.mark.parametrize("suspended", [False, True])
def test_a_slow_download_is_waited_for_and_a_suspended_one_is_not(
    s3_location, proxy, tmp_path, what, suspended
):
    config = save_numbered(s3_location, 100, 100, width=1000)
    if what == "files":  # Otherwise prefetch() would fetch it too, in whichever process came first.
        (tmp_path / "notes").write_bytes(bytes(100_000))
        with DataSaver(config) as saver:
            saver({"notes.bin": tmp_path / "notes"}, filetype=True)
    config = config.replace(endpoint=proxy.endpoint)

    def fetch(timeout):
        with Reader(config, timeout=timeout) as reader:
            reader.prefetch() if what == "shards" else reader.get_filetype_from_key("notes.bin")
            return reader.stats["bytes_downloaded"]

    rule = trickle(proxy, 2.5, f"/{what}/")
    with Child(fetch, 20) as first:
        until(lambda: rule.hits)
        if suspended:
            os.kill(first.pid, signal.SIGSTOP)
            with pytest.raises(CacheError, match="may be suspended"):
                fetch(1)
        else:
            assert fetch(1) == 0 and first.result() >= 100_000


def test_a_full_disk_is_reported_while_it_lasts_and_no_longer(s3_location):
    config = save_numbered(s3_location, 12 * 64, 64, width=1016)

    def read():
        reader = Reader(config)
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, resource.RLIM_INFINITY))
        for attempt in (reader.prefetch, lambda: reader[200], reader.prefetch):
            with pytest.raises(CacheError, match="is full"):
                attempt()
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        reader.prefetch()
        return numbers(reader)

    assert Child(read).result() == list(range(12 * 64))


def maps_of(folder):
    return Path("/proc/self/maps").read_text().count(str(folder))


def test_readers_share_the_budget_of_maps_and_idle_ones_give_way(tmp_path, monkeypatch):
    for module in (cached, mapped):
        monkeypatch.setattr(module, "MAX_MAPS", 50)
    folders = [tmp_path / f"store-{name}" for name in "abcd"]
    readers = [Reader(save_numbered({"endpoint": str(folder)}, 40, 2)) for folder in folders]
    for reader in readers:
        assert numbers(readers[0]) == numbers(reader) == list(range(40))
        assert maps_of(tmp_path / "store-") <= 50
    assert [maps_of(folder) for folder in folders] == [20, 0, 10, 20]
    assert numbers(readers[1]) == list(range(40))


def test_offline_reads_outlast_the_loss_of_their_maps(s3_location, monkeypatch):
    config = save_numbered(s3_location, 40, 1)
    with Reader(config, clear=False) as reader:
        reader.prefetch()
    for module in (cached, mapped):
        monkeypatch.setattr(module, "MAX_MAPS", 8)
    reader = Reader(config, offline=True)
    for rows in np.random.default_rng(0).integers(12, size=(30, 4)):
        assert numbers(reader, rows) == rows.tolist()
