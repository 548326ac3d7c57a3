"""Tags, compaction, takedowns, the commands, and the last release."""

import json
import tracemalloc
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pytest

from objds import DataConfig, DataEditor, DataSaver, Reader, compact, link, tag
from objds.errors import ConfigError, ConflictError, IntegrityError, NotFoundError
from objds.format.snapshot import snapshot_of
from tests.support.command import flip_a_byte, objds, objds_json, stored_keys
from tests.support.editing import ROWS, append, blob_of, column, edited, saved
from tests.support.linking import upload, write_images
from tests.support.released import released as release_in

GC = ("--keep-versions", "1", "--older-than", "0", "--yes")


def edit_all_ways(config):
    with DataEditor(config) as edit:
        edit.add_column(("twice", "int64"), 2 * np.arange(len(edit)))
        edit.update(1, {"number": -1})
        edit.delete([0, 2])


def test_a_tag_moves_only_when_asked(config):
    assert tag(config, "v1") == tag(config, "v1") == 1
    edited(config, lambda edit: edit.delete([0]))
    with pytest.raises(ConflictError, match="move=True"):
        tag(config, "v1")
    objds("gc", config, *GC)
    assert column(config, version="v1") == list(range(ROWS))
    assert tag(config, "v1", move=True) == 3
    with pytest.raises(NotFoundError, match=r"no tag 'v2', only \['v1'\]"):
        Reader(config, version="v2")
    for name in ("", "12", "a b", "-x", "x" * 129, 1):
        with pytest.raises(ConfigError):
            tag(config, name)


def test_compaction_rewrites_only_small_and_edited_shards(config):
    for number in range(ROWS, ROWS + 6):
        append(config, [number])
    edited(config, lambda edit: edit.delete([9]))
    before, version = snapshot_of(config.history()).shards, compact(config)
    after = snapshot_of(config.history()).shards
    assert [one.rows for one in after] == [8, 7, 8, 8, 8, 6]
    assert [one in before for one in after] == [True, False, True, True, True, False]
    assert compact(config) == version and column(config) == [*range(9), *range(10, ROWS + 6)]


@pytest.mark.slow
def test_shuffling_takes_bounded_memory(folder_location, monkeypatch):
    monkeypatch.setattr("objds.write.shuffling._BUFFER_BYTES", 2**20)
    monkeypatch.setattr("objds.views.view._SCAN_BYTES", 2**19)
    monkeypatch.setattr("objds.fetching.blocks._BLOCK_MEMORY", 2**20)
    monkeypatch.setattr("objds.fetching.scans._MOST_AHEAD_BYTES", 2**22)
    attributes = [("number", "int64"), ("x", "uint8", (2**13,))]
    config = DataConfig(**folder_location, dataset_name="d", attributes=attributes, max_object_size=2**20)
    with DataSaver(config) as saver:
        saver({"number": np.arange(2**14), "x": np.zeros((2**14, 2**13), "uint8")})
    tracemalloc.start()
    try:
        compact(config, shuffle=True)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    order = column(config, index=True)
    assert peak < 2**27 / 3
    assert sorted(order) == list(range(2**14)) and abs(np.corrcoef(order, range(2**14))[0, 1]) < 0.05


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_takedown_leaves_the_bytes_in_no_object(location, shuffle):
    config = saved(location)

    def holding(secret):
        return [key for key in stored_keys(config) if secret in config.store().get(key, 2**20)]

    names = [f"name of row {row}." for row in range(ROWS)]
    edited(config, lambda edit: edit.add_column(("name", "str"), names))
    edited(config, lambda edit: edit.update(13, {"name": "a second name"}))
    tag(config, "paper")
    secrets = [blob_of(13).tobytes(), b"name of row 13.", b"a second name"]
    edited(config, lambda edit: edit.delete([13]))
    assert "objds compact" in objds("gc", config, *GC).output
    compact(config, shuffle)
    assert "tagged paper" in objds("gc", config, *GC).output and all(map(holding, secrets))
    objds("tag", config, "paper", "--delete")
    assert not any(objds_json("gc", config, *GC)["deleted_rows_held_by"].values())
    assert not any(map(holding, secrets)) and holding(b"name of row 14.")
    objds("verify", config)


def test_gc_names_the_spared_uploads_that_may_hold_a_deleted_row(config):
    with pytest.raises(KeyboardInterrupt), DataEditor(config) as edit:
        edit.add_column(("copy", "uint8", (503,)), column(config, "blob"))
        raise KeyboardInterrupt
    sparing = ("gc", config, "--keep-versions", "1", "--yes")
    assert "Deleted rows" not in objds(*sparing).output
    edited(config, lambda edit: edit.delete([13]))
    compact(config)
    named = objds_json(*sparing)["deleted_rows_held_by"]["orphans"]
    (holding,) = [
        key for key in stored_keys(config) if blob_of(13).tobytes() in config.store().get(key, 2**20)
    ]
    assert holding in named and "spared orphans" in objds(*sparing).output
    assert not any(objds_json("gc", config, *GC)["deleted_rows_held_by"].values())


@pytest.mark.parametrize("compacted_first", [False, True])
def test_linked_files_are_edited_without_a_write_and_gc_names_them(
    folder_location, tmp_path, compacted_first
):
    config = DataConfig(**folder_location, dataset_name="linked", max_object_size=136 * 8)
    values = write_images(tmp_path / "a.h5")
    link(source := upload(tmp_path / "a.h5", config), config, workers=1)
    with DataEditor(config) as edit:
        edit.add_column(
            ("sum", "int64"), lambda batch: batch["image"].sum((1, 2)), columns="image", workers=1
        )
        edit.update(1, {"number": -1})
    if compacted_first:
        compact(config)
    edited(config, lambda edit: edit.delete([0]))
    for index in (False, True):
        assert column(config, "sum", index=index) == values["image"][1:].sum((1, 2)).tolist()
        assert column(config, index=index) == [-1, *range(2, 60)]
    objds("cp", config, own := config.replace(dataset_name="own"), "--materialize")
    with Reader(own) as reader:
        assert reader.row_ids().tolist() == list(range(1, 60)) and reader[0]["number"] == -1
    compact(config)
    (named,) = objds_json("gc", config, *GC)["deleted_rows_held_by"]["sources"]
    assert source.startswith(named) and Path(source).read_bytes() == (tmp_path / "a.h5").read_bytes()


def test_the_commands(config, tmp_path):
    edit_all_ways(config)
    objds("tag", config, "v1")
    assert objds_json("tag", config) == {"v1": 2}
    assert "2 deleted rows" in objds("info", config).output
    assert objds_json("compact", config, "--shuffle")["shards_replaced"] == 5
    assert "Nothing to compact" in objds("compact", config).output
    log = objds("log", config).output
    assert "[v1]; added twice; updated number in 1 row; deleted 2 rows" in log
    assert "tagged version 2 as v1" in log and "shuffled 5 shards into 1" in log
    objds("export", config, tmp_path / "v1.h5", "--version", "v1")
    with h5py.File(tmp_path / "v1.h5") as file:
        assert (file["number"][:2].tolist(), file["twice"][:2].tolist()) == ([-1, 3], [2, 6])
    assert "--move" in objds("tag", config, "v1", status=1).output


def test_damage_to_any_object_of_an_edit_is_found(config):
    edit_all_ways(config)
    objects = config.history().commits[-1].change.objects
    assert len(objects) >= 3
    for one in objects:
        flip_a_byte(config, one.key)
        assert one.key in objds("verify", config, status=1).output
        with pytest.raises(IntegrityError), Reader(config) as reader:
            reader[:]
        flip_a_byte(config, one.key)
    objds("verify", config)


@pytest.mark.slow
def test_the_last_release_refuses_what_it_would_misread_or_damage(config, tmp_path):
    released = partial(release_in(tmp_path), "-m", "objds")
    append(config, [40], refresh=True)
    assert released("verify", config.url).returncode == 0
    tag(config, "v1", 1)
    shown = released("head", config.url, "-c", "number", "--json").stdout
    assert json.loads(shown) == objds_json("head", config, "-c", "number")
    assert "['tags']" in released("gc", config.url, *GC).stderr
    edited(config, lambda edit: edit.update(0, {"label": 9}))
    for words in (["head"], ["gc", *GC]):
        ended = released(*words, config.url)
        assert ended.returncode and "needs the features ['edits']" in ended.stderr
    assert column(config, version="v1") == list(range(ROWS))
