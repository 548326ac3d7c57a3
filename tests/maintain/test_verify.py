import io
from dataclasses import replace

import h5py
import numpy as np
import pytest

from objds import DataConfig, DataSaver
from objds.format import keys
from objds.format.commit import encode_commit
from objds.format.digest import digest_of
from tests.support.command import flip_a_byte, numbered_rows, objds, objds_json, save, stored_keys
from tests.support.numbered import save_numbered


def faults(config):
    return {fault["key"]: fault["message"] for fault in objds_json("verify", config, status=1)["faults"]}


def recommit(config, **changes):
    """Makes the only commit vouch for something else, as a faulty writer would."""
    (commit,) = config.history().commits
    raw = encode_commit(replace(commit.change, **changes), 1, None, commit.dataset_id, commit.time)
    config.store().put(keys.commit_key(1), [raw])


@pytest.mark.parametrize("library", [None, "zlib", "bzip2", "blosc:zstd"])
def test_every_kind_of_column_passes(folder_location, library):
    attributes = [("a/wide", "float32", (9000,)), ("_v_flag", "bool", ()), ("code", "string", (), 3)]
    attributes += [("text", "str", ()), ("none", "bytes", ()), ("ragged", "complex64", (None, 2))]
    compressor = library and {"complib": library}
    config = DataConfig(**folder_location, dataset_name="all", attributes=attributes, compressor=compressor)
    values = [np.ones(9000, "f4"), True, b"abc", "text", b"", np.ones((3, 2), "c8")]
    with DataSaver(config) as saver:
        saver({attribute[0]: [value] * 3 for attribute, value in zip(attributes, values, strict=True)})
    assert "is intact" in objds("verify", config).stdout


def test_all_faults_are_reported_at_once(location, tmp_path):
    config = save_numbered(location, 12, 2)
    store, shards = config.store(), stored_keys(config, "shards")
    (tmp_path / "vocab").write_text("words")
    with DataSaver(config) as saver:
        saver({"vocab": tmp_path / "vocab"}, filetype=True)
        saver.append_log("drive", numbered_rows([1, 2]), anchors={"turns": [1]})
    for number in range(4):
        save(config, [number], refresh=number == 3)
    assert objds_json("verify", config)["objects"] == 14

    flip_a_byte(config, shards[0])
    store.delete([shards[1], keys.commit_key(3)])
    store.put(shards[2], [store.get(shards[2], 2**20)[:-1]])
    store.put(shards[3], [store.get(shards[4], 2**20)])
    for key in (*stored_keys(config, "files"), keys.commit_key(5)):
        flip_a_byte(config, key)
    expected = {*shards[:4], *stored_keys(config, "files"), keys.commit_key(3), keys.commit_key(5)}
    assert set(faults(config)) == expected
    printed = objds("verify", config, status=1).stdout
    assert "has 9 faults" in printed and all(key in printed for key in expected)


def test_a_commit_of_another_dataset_is_found(folder_location):
    config, other = (save_numbered(folder_location, 1, 2, name=name) for name in "ab")
    for one in (config, other):
        save(one, [1])
    config.store().put(keys.commit_key(2), [other.store().get(keys.commit_key(2), 2**20)])
    assert "does not follow" in faults(config)[keys.commit_key(2)]


@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize(
    ("fault", "reason"),
    [("values", "decoded values"), ("table", "block table"), ("header", "not an HDF5"), ("link", "/number")],
)
def test_faults_that_the_objects_digest_does_not_show(folder_location, level, fault, reason):
    config = save_numbered(folder_location, 2, 2, compressor={"complevel": level})
    (shard,) = config.history().commits[0].change.shards
    stored = config.store().get(shard.key, 2**20)
    image, table = io.BytesIO(stored[: shard.table_offset]), stored[shard.table_offset :]
    if fault == "header":
        image.write(b"????")
    elif fault == "link":
        with h5py.File(image, "r+") as file:
            file.move("number", "moved")
            file["number"] = h5py.SoftLink("/moved")
    else:
        shard = shard._replace(**{f"{fault}_digest": "0" * 32})
    stored = image.getvalue() + table
    config.store().put(shard.key, [stored])
    shard = shard._replace(
        size=len(stored), digest=digest_of([stored]), table_offset=len(stored) - len(table)
    )
    recommit(config, shards=(shard,))
    assert reason in faults(config)[shard.key]


def test_an_anchor_outside_its_rows_is_found(folder_location):
    config = save_numbered(folder_location, 1, 2).replace(dataset_name="logs")
    with DataSaver(config) as saver:
        saver.append_log("drive", numbered_rows([1, 2]), anchors={"turns": [1]})
    logs, anchors = sorted(config.history().commits[0].change.tables, reverse=True)
    config.store().put(anchors.key, [raw := (7).to_bytes(8, "little")])
    recommit(config, tables=(logs, anchors._replace(digest=digest_of([raw]))))
    assert "outside" in faults(config)[anchors.key]
