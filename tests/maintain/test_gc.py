import os
import time
from pathlib import Path

import pytest

from objds import DataSaver, Reader
from objds.errors import NotFoundError
from objds.format import keys
from objds.format.commit import GC, Change
from objds.format.publish import publish
from tests.support.command import (
    flip_a_byte,
    leave_orphans,
    objds,
    objds_json,
    read_numbers,
    save,
    stored_keys,
)
from tests.support.numbered import save_numbered

NOW = ("--older-than", "0", "--yes")


def make_old(config, names):
    for name in names:
        os.utime(Path(config.url, name), (time.time() - 2 * 86400,) * 2)


def test_orphans_are_shown_then_removed_and_other_objects_stay(location):
    config = save_numbered(location, 4, 2)
    others = ["shards/notes.txt", "files/readme", "commits/1.json", "checkpoints/model.pt"]
    for key in others:
        config.store().put(key, [b"someone's"])
    clean = stored_keys(config)
    leave_orphans(config, range(7))
    littered = stored_keys(config)

    assert "Sparing 3 orphans" in objds("gc", config, "--yes").stdout
    shown = objds("gc", config, "--older-than", "0", status=1)
    assert "Would remove 3 orphans" in shown.stdout and "--yes" in shown.stderr
    assert not objds_json("gc", config, *NOW, "--dry-run")["done"]
    assert stored_keys(config) == littered

    assert objds_json("gc", config, *NOW)["orphans"]["keys"] == sorted(set(littered) - set(clean))
    assert set(stored_keys(config)) == {*clean, keys.commit_key(2)}
    assert read_numbers(config) == [0, 1, 2, 3]
    assert "Nothing to remove" in objds("gc", config, "--older-than", "0").stdout


def test_old_versions_go_only_when_told(location):
    config = save_numbered(location, 4, 2)
    save(config, [10], refresh=True)
    save(config, [11])
    objds("gc", config, *NOW)
    assert read_numbers(config, version=1) == [0, 1, 2, 3]

    removed = objds_json("gc", config, "--keep-versions", "2", "--yes")
    assert (removed["retired_versions"], removed["outdated"]["objects"]) == ([1], 2)
    assert (read_numbers(config, version=2), read_numbers(config)) == ([10], [10, 11])
    with pytest.raises(NotFoundError, match="removed by `objds gc`"):
        Reader(config, version=1)
    assert "Nothing to remove" in objds("gc", config, "--keep-versions", "2", "--yes").stdout
    assert [one["retired"] for one in objds_json("log", config)] == [True, False, False, False]


def test_a_replaced_file_goes_with_the_last_version_that_had_it(folder_location, tmp_path):
    config = save_numbered(folder_location, 1, 2)
    for text in "abc":
        (tmp_path / "vocab").write_text(text)
        with DataSaver(config) as saver:
            saver({"vocab": tmp_path / "vocab"}, filetype=True)
    objds("gc", config, "--keep-versions", "2", "--yes")
    assert sorted(config.store().get(key, 1) for key in stored_keys(config, "files")) == [b"b", b"c"]


def test_one_recent_upload_spares_all_of_its_attempt(folder_location):
    config = save_numbered(folder_location, 1, 2).replace(dataset_name="never published")
    leave_orphans(config, range(7))
    first, *others = stored_keys(config)
    make_old(config, others)
    assert objds_json("gc", config, "--yes")["spared"]["objects"] == 3
    make_old(config, [first])
    assert objds_json("gc", config, "--older-than", "3d", "--yes")["spared"]["objects"] == 3
    objds("gc", config, "--yes")
    assert stored_keys(config) == [keys.commit_key(1)]
    save(config, [5])
    assert read_numbers(config) == [5]


def test_temporary_files_of_killed_writes_go_once_they_are_old(folder_location):
    config = save_numbered(folder_location, 1, 2)
    clean = stored_keys(config)
    stems = [keys.commit_key(2), keys.checkpoint_key(100), keys.shard_key("a" * 32, 0), "shards/mine"]
    leftovers = [f"{stem}.0123456789abcdef.tmp" for stem in stems]
    for key in leftovers:
        config.store().put(key, [b"half"])
    assert objds_json("gc", config, "--yes")["spared"]["objects"] == 3
    make_old(config, leftovers)
    objds("gc", config, "--yes")
    assert set(stored_keys(config)) == {*clean, leftovers[-1]}


def test_checkpoints_are_checked_and_rebuilt_and_reveal_lost_commits(folder_location):
    config = save_numbered(folder_location, 1, 2)
    history, store = config.history(), config.store()
    while history.version < 200:
        publish(history, lambda _: Change(GC))
    names = stored_keys(config, "checkpoints")
    packs = store.get_many(names, 2**20)
    store.delete(names[:1])
    flip_a_byte(config, names[1], at=packs[1].index(b'"format":') + 9)
    assert [fault["key"] for fault in objds_json("verify", config, status=1)["faults"]] == names[1:]
    assert objds_json("gc", config, "--yes")["rebuilt_checkpoints"] == [100, 200]
    assert store.get_many(names, 2**20) == packs

    store.delete([keys.commit_key(200)])
    assert "newest were lost" in objds("verify", config, status=1).stdout
    assert "newest were lost" in objds("gc", config, *NOW, status=1).stderr


def test_nothing_is_deleted_from_a_dataset_whose_commits_are_damaged(folder_location):
    config = save_numbered(folder_location, 4, 2)
    flip_a_byte(config, keys.commit_key(1))
    before = stored_keys(config)
    assert "damaged" in objds("gc", config, *NOW, status=1).stderr
    assert stored_keys(config) == before


def test_a_store_that_ignores_create_if_absent_needs_single_writer(proxy):
    config = save_numbered(proxy.location, 1, 2)
    leave_orphans(config, range(3))
    proxy.drop_if_none_match()
    assert "--single-writer" in objds("gc", config, *NOW, status=1).stderr
    assert objds_json("gc", config, *NOW, "--single-writer")["orphans"]["objects"] == 1
