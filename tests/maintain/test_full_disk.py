"""On a full disk, `gc` and `rm` make room for the commit with which they begin."""

import errno
import os
from pathlib import Path

import pytest

from objds import DataSaver, Reader
from tests.support.checkpoints import frozen, noise, run_at
from tests.support.command import objds, objds_json, stored_keys
from tests.support.numbered import save_numbered


@pytest.fixture
def fill_up(folder_location, monkeypatch):
    """From the call on, the store's folder can't grow."""

    def used():
        return sum(
            one.stat().st_size for one in Path(folder_location["endpoint"]).rglob("*") if one.is_file()
        )

    def fill():
        fsync, capacity = os.fsync, used()

        def limited(descriptor):
            if used() > capacity:
                raise OSError(errno.ENOSPC, "No space left on device")
            fsync(descriptor)

        monkeypatch.setattr(os, "fsync", limited)

    return fill


def test_gc_removes_orphans_and_retires_their_writer(folder_location, fill_up):
    config = save_numbered(folder_location, 20, 10)
    orphans = [f"shards/{'a' * 32}-{number}.h5" for number in range(9)]
    for key in orphans:
        config.store().put(key, [bytes(300)])
    fill_up()
    assert sorted(objds_json("gc", config, "--older-than", "0", "--yes")["orphans"]["keys"]) == orphans
    assert config.history().retired_attempts == {"a" * 32} and not set(orphans) & set(stored_keys(config))
    objds("verify", config)


def test_gc_retires_versions(folder_location, fill_up):
    config = save_numbered(folder_location, 20, 10)
    old, rows = [key for key in stored_keys(config) if "shards" in key], Reader(config, index=True)[:5]
    with DataSaver(config, refresh=True) as saver:
        saver(rows)
    fill_up()
    found = objds_json("gc", config, "--keep-versions", "1", "--yes")
    assert (sorted(found["outdated"]["keys"]), found["retired_versions"]) == (sorted(old), [1])
    objds("verify", config)


def test_gc_drops_checkpoints(folder_location, fill_up):
    run = run_at(folder_location)
    for step in (1, 2):
        run.save(step, {"x": noise(step)})
    fill_up()
    objds("gc", run.config, "--keep-versions", "1", "--yes")
    assert (run.steps, frozen(run.read("x"))) == ([2], frozen(noise(2)))


def test_rm(folder_location, fill_up):
    config = save_numbered(folder_location, 20, 10)
    fill_up()
    objds("rm", config, "--yes")
    assert stored_keys(config) == []
