import os
from pathlib import Path

import pytest

from objds import DataConfig, DataSaver, Reader, StorageConfig
from objds.maintain import copy
from tests.support.command import flip_a_byte, objds, objds_json, read_numbers, save, stored_keys
from tests.support.numbered import save_numbered


def contents(config):
    return {key: config.store().get(key, 2**30) for key in stored_keys(config)}


@pytest.fixture
def pair(folder_location):
    source = save_numbered(folder_location, 4, 2)
    return source, source.replace(dataset_name="copy")


def test_a_copy_through_every_kind_of_store_is_the_same_bytes(pair, s3_location, tmp_path, monkeypatch):
    source, last = pair
    monkeypatch.setattr(copy, "_IN_MEMORY_BYTES", 100)  # So that the shards pass through the disk.
    (tmp_path / "empty").touch()
    with DataSaver(source) as saver:
        saver({"empty": tmp_path / "empty"}, filetype=True)
    first, second = (DataConfig(**s3_location, dataset_name=name) for name in ("first", "second"))
    for origin, destination in ((source, first), (first, second), (second, last)):
        objds("cp", origin, destination)
        assert contents(destination) == contents(source)


def test_an_interrupted_copy_publishes_nothing_and_resumes(pair, proxy):
    source, destination = pair[0], DataConfig(**proxy.location, dataset_name="copy")
    save(source, range(4, 8))
    proxy.status(403, "AccessDenied", method="PUT", path="/shards/", skip=3, times=None)
    objds("cp", source, destination, "--workers", "1", status=1)
    assert stored_keys(destination, "commits") == []
    proxy.heal()
    flip_a_byte(destination, stored_keys(destination)[0])
    resumed = objds_json("cp", source, destination)
    assert (resumed["copied"]["objects"], resumed["present"]["objects"]) == (2, 2)
    assert contents(destination) == contents(source)

    save(source, [8])
    proxy.log.clear()
    assert objds_json("cp", source, destination)["commits"] == 1
    assert len(proxy.requests(path=r"/shards/.*\.h5")) == 1 + len(proxy.requests("HEAD", r"\.h5"))


def test_two_servers_with_their_own_keys(minio, s3_location, proxy, monkeypatch):
    source = save_numbered(s3_location, 4, 2)
    destination = source.replace(prefix=minio.location()["prefix"])
    keys = minio.add_user(destination.prefix)
    Path(os.environ["AWS_CONFIG_FILE"]).write_text(
        f"[profile there]\naws_access_key_id={keys['access_key']}\naws_secret_access_key={keys['secret_key']}\n"
    )
    objds("cp", source, destination, "--to-endpoint", proxy.endpoint, "--to-profile", "there")
    assert all(keys["access_key"] in request.headers["authorization"] for request in proxy.log)
    assert len(proxy.requests("PUT", "/shards/")) == 2
    assert read_numbers(destination) == [0, 1, 2, 3]


def test_damage_is_never_copied_and_is_repaired_from_a_good_copy(pair):
    source, backup = pair
    objds("cp", source, backup)
    damaged, lost = stored_keys(source, "shards")
    flip_a_byte(source, damaged)
    third = source.replace(dataset_name="third")
    assert damaged in objds("cp", source, third, status=1).stderr
    assert damaged not in stored_keys(third) and not stored_keys(third, "commits")
    source.store().delete([lost])
    objds("cp", backup, source, "--repair")
    assert contents(source) == contents(backup)


def test_other_datasets_and_diverged_copies_are_left_alone(pair, folder_location):
    source, destination = pair
    other = save_numbered(folder_location, 4, 2, name="other")
    objds("cp", source, destination)
    save(destination, [50])
    assert objds_json("cp", source, destination)["version"] == 2
    save(source, [60])
    for target, reason in ((other, "another dataset"), (destination, "since version 2"), (source, "both")):
        before = contents(target)
        assert reason in objds("cp", source, target, status=1).stderr
        assert contents(target) == before


def test_retired_versions_are_not_copied(pair):
    source, destination = pair
    save(source, [9], refresh=True)
    objds("gc", source, "--keep-versions", "1", "--yes")
    objds("cp", source, destination)
    assert contents(destination) == contents(source)
    objds("verify", destination)


def test_a_copy_goes_by_the_name_of_its_place(folder_location, tmp_path):
    source = save_numbered(folder_location, 2, 2, additional={"mode": "train"})
    parent, digest = tmp_path / "copies", source.url.rpartition("@")[2]
    for name in ("", "plain", f"renamed@{digest}"):
        objds("cp", source, f"{parent}/{name}")
    expected = [("numbered", {"mode": "train"}), ("plain", {}), ("renamed", {"mode": "train"})]
    for listed in (objds_json("ls", parent), StorageConfig(parent).get_datasets()):
        assert [(one["dataset_name"], one["additional"]) for one in listed] == expected
    for name, additional in expected:
        assert len(Reader(DataConfig(parent, dataset_name=name, additional=additional))) == 2
    assert "digest" in objds("cp", source, parent / f"wrong@{'0' * 16}", status=1).stderr
    assert "End the destination with '/'" in objds("cp", source, parent, status=1).stderr
