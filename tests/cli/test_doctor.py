import errno
import os
import re
import threading
import time

import pytest

from objds import DataConfig
from tests.support.command import objds, objds_json, stored_keys
from tests.support.numbered import save_numbered

STORE = ["list", "write", "read", "latency", "throughput", "racing create", "delete"]
CACHE = ["cache", "cache locks"]


@pytest.fixture(autouse=True)
def _small_and_never_slow(monkeypatch):
    for name, value in {
        "_TEST_BYTES": 2**20,
        "_FAR_SECONDS": 60,
        "_SLOW_BYTES_A_SECOND": 0,
        "_LITTLE_ROOM": 0,
    }.items():
        monkeypatch.setattr(f"objds.maintain.doctor.{name}", value)
    monkeypatch.setattr("objds.maintain.cold_read._RAMP_SECONDS", 60)
    monkeypatch.setattr("objds.maintain.cold_read.COLD_SECONDS", 60)


def findings(*words, **options):
    return {one["check"]: (one["status"], one["detail"]) for one in objds_json("doctor", *words, **options)}


def not_ok(found):
    return {check: status for check, (status, _) in found.items() if status != "ok"}


def test_a_sound_store_passes_and_is_left_as_it_was(location):
    config = save_numbered(location, 8, 4)
    before = stored_keys(config)
    for place in (config.url, config.url.removesuffix("/numbered")):
        found = findings(place, using=config)
        assert not_ok(found) == {}
        assert bool(found.pop("cold read", None)) == (place == config.url and "bucket" in location)
        assert list(found)[-9:] == STORE + CACHE
        assert "/numbered/shards/" in found["read"][1]
    assert stored_keys(config) == before and list(config.root_store().folders()) == ["numbered"]


def test_it_says_how_it_connects_and_shows_no_secret(minio, s3_location):
    keys = minio.add_user(prefix=s3_location["prefix"])
    config = DataConfig(**s3_location | keys, dataset_name="new")
    text = objds("doctor", config).output
    assert f"{minio.url}/{minio.bucket}" in text and "us-east-1" in text and "AWS_ACCESS_KEY_ID" in text
    assert "/new/files/" in text and keys["secret_key"] not in text


@pytest.mark.parametrize("cloud", ["azure", "gcs"])
def test_other_clouds(cloud, request, monkeypatch):
    config = DataConfig(**request.getfixturevalue(f"{cloud}_location"), dataset_name="new")
    monkeypatch.setenv("AZURE_STORAGE_KEY", config.secret_key or "")
    found = findings(config.url, "--endpoint", config.endpoint)
    assert not_ok(found) == {} and list(found)[-9:] == STORE + CACHE
    assert found["keys"][1] == {"azure": "AZURE_STORAGE_KEY", "gcs": "none (anonymous)"}[cloud]


def test_a_reader_is_warned_that_it_cannot_write_and_can_leave_that_out(minio, proxy):
    config = save_numbered(proxy.location, 8, 4).replace(**minio.add_user(read_only=True))
    assert not_ok(findings(config)) == {"write": "warning"}
    proxy.log.clear()
    assert not_ok(findings(config, "--read-only")) == {}
    assert {request.method for request in proxy.log} == {"GET"}


def test_each_failure_names_its_remedy(proxy, tmp_path):
    def failure(*words, **options):
        found = findings(*words, status=1, **options)
        assert found["cache locks"][0] == "ok"
        [(check, detail)] = [
            (check, detail) for check, (status, detail) in found.items() if status == "failed"
        ]
        return f"{check}: {detail}"

    config = save_numbered(proxy.location, 8, 4)
    assert (
        "list: " in (text := failure(config.replace(secret_key="hush"))) and "check AWS_ACCESS_KEY_ID" in text
    )
    assert "--iam" in failure(config.url, "--endpoint", proxy.endpoint)
    assert "Check bucket=" in failure("s3://absent-bucket/x", using=config)
    assert "settings: An az:// location needs" in failure("az://container/x")
    assert "no folder" in failure(tmp_path / "absent") and not (tmp_path / "absent").exists()
    proxy.flip(method="GET", path="/files/")
    assert "write: " in (text := failure(config)) and "came back changed" in text
    proxy.drop_if_none_match()
    assert "racing create: " in (text := failure(config)) and "single_writer=True" in text
    assert stored_keys(config, "files") == []


def test_a_far_or_slow_store_is_a_warning(proxy, monkeypatch):
    monkeypatch.setattr("objds.maintain.doctor._FAR_SECONDS", 0.02)
    monkeypatch.setattr("objds.maintain.doctor._SLOW_BYTES_A_SECOND", 2**20 / 0.02)
    proxy.delay(0.03, method="GET", path="/files/")
    found = findings(DataConfig(**proxy.location, dataset_name="new"))
    assert not_ok(found) == {"latency": "warning", "throughput": "warning"}


@pytest.mark.slow
def test_a_cold_read_tells_a_rate_and_leaves_nothing(proxy, monkeypatch, tmp_path):
    config, cache = save_numbered(proxy.location, 200, 4), tmp_path / "doctors-cache"
    monkeypatch.setattr("objds.maintain.cold_read._RAMP_SECONDS", 0.05)
    monkeypatch.setattr("objds.maintain.cold_read.COLD_SECONDS", 1.0)
    monkeypatch.setattr("objds.maintain.doctor._SLOW_BYTES_A_SECOND", 1e9)
    one_at_a_time = threading.Lock()

    def trickle(request):
        with one_at_a_time:
            time.sleep(0.01)

    proxy.hook(trickle, method="GET", path="/shards/", times=None)
    status, detail = findings(config, "--read-only", "--cache-folder", cache)["cold read"]
    assert status == "warning" and re.search(r"can expect about [1-9][\d.]* [kM]i?B/s", detail, re.IGNORECASE)
    assert [path for path in cache.rglob("*") if path.is_file() and path.stat().st_size] == []


def test_a_cold_read_tells_no_rate_of_a_tiny_dataset_and_names_a_damaged_shard(proxy):
    config = save_numbered(proxy.location, 8, 4)
    assert "too short to tell" in findings(config)["cold read"][1]
    store, key = config.store(), stored_keys(config, "shards")[0]
    store.put(key, [bytes(store.stat(key).size)])
    status, detail = findings(config, status=1)["cold read"]
    assert status == "failed" and key in detail


def test_a_folder_without_hard_links(tmp_path, monkeypatch):
    def link(*_):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    monkeypatch.setattr(os, "link", link)
    assert "no hard links" in findings(tmp_path, status=1)["racing create"][1]
    assert os.listdir(tmp_path) == []


def test_the_cache(tmp_path, monkeypatch):
    assert not_ok(findings()) == {"store": "skipped"}
    (tmp_path / "file").touch()
    assert "OBJDS_CACHE" in findings("--cache-folder", tmp_path / "file", status=1)["cache"][1]
    monkeypatch.setattr("objds.maintain.doctor._LITTLE_ROOM", 2**62)
    assert "objds cache clear" in findings()["cache"][1]
    monkeypatch.setattr("objds.maintain.doctor.network_file_system", lambda path: "lustre")
    for answer in (None, True):  # no locks, and locks that everyone gets
        monkeypatch.setattr("objds.maintain.doctor.try_lock", lambda descriptor, answer=answer: answer)
        found = findings()
        assert "lustre" in found["cache"][1] and found["cache locks"][0] == "warning"
