import os
from pathlib import Path

import pytest

from objds import DataSaver, Reader
from objds.errors import NotFoundError
from tests.support.children import FORK, PATIENCE, Child
from tests.support.command import objds, objds_json, read_numbers
from tests.support.numbered import save_numbered


def cached_files():
    return [
        path for path in Path(os.environ["OBJDS_CACHE"]).rglob("*") if path.is_file() and path.name != "lock"
    ]


def test_a_pulled_dataset_opens_offline_until_the_cache_is_cleared(proxy, tmp_path):
    config = save_numbered(proxy.location, 4, 2)
    (tmp_path / "vocab").write_text("words")
    with DataSaver(config) as saver:
        saver({"vocab": tmp_path / "vocab"}, filetype=True)
    assert objds_json("pull", config)["downloaded"] == objds_json("info", config)["size"]
    assert objds_json("pull", config)["downloaded"] == 0
    proxy.away()
    assert "numbered" in objds("cache", "ls").stdout
    assert "Would remove numbered" in objds("cache", "clear", status=1).stdout
    assert read_numbers(config, offline=True) == [0, 1, 2, 3]
    with Reader(config, offline=True) as reader:
        assert Path(reader.get_filetype_from_key("vocab")).read_text() == "words"

    objds("cache", "clear", "--yes")
    assert cached_files() == []
    with pytest.raises(NotFoundError, match="objds pull"):
        Reader(config, offline=True)


def test_what_a_live_process_uses_stays_and_what_a_killed_one_left_goes(s3_location):
    busy, idle = (save_numbered(s3_location, 4, 2, name=name) for name in ("busy", "idle"))
    for config in (busy, idle):
        objds("pull", config)
    opened = FORK.Event()

    def hold():
        with Reader(busy, offline=True):
            opened.set()
            FORK.Event().wait(PATIENCE)

    with Child(hold):
        assert opened.wait(PATIENCE)
        cleared = objds_json("cache", "clear", "--yes")
        assert [[one["dataset_name"] for one in cleared[part]] for part in ("removed", "kept")] == [
            ["idle"],
            ["busy"],
        ]
        assert read_numbers(busy, offline=True) == [0, 1, 2, 3]
    assert not objds_json("cache", "ls")[0]["in_use"]
    objds("cache", "clear", "--yes")
    assert cached_files() == []


def test_clearing_by_name_or_id_in_another_folder(s3_location, tmp_path):
    there = ("--cache-folder", tmp_path / "cache")
    assert objds_json("cache", "ls", *there) == [] and not there[1].exists()
    for name in "abc":
        objds("pull", save_numbered(s3_location, 1, 2, name=name), *there)
    (there[1] / "mine.txt").touch()
    (next(there[1].glob("*/offline")) / "torn.jsonl").write_text("{")
    objds("cache", "clear", "a", "typo", "--yes", *there, status=1)
    _, _, second, _ = objds_json("cache", "ls", *there)
    objds("cache", "clear", "a", second["dataset_id"][:12], "--yes", *there)
    assert [one["dataset_name"] for one in objds_json("cache", "ls", *there)] == [None, "c"]
    objds("cache", "clear", "--yes", *there)
    assert objds_json("cache", "ls", *there) == [] and (there[1] / "mine.txt").exists()
