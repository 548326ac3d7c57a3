"""Which files a linked dataset may make its reader open."""

import pytest

from objds import DataConfig, Reader, StorageConfig, import_data, link
from objds.errors import AccessError, ConfigError, IntegrityError, StoreError
from tests.importers.helpers import assert_same, noted
from tests.support.clouds import behind_proxy
from tests.support.command import objds
from tests.support.linking import upload, web_server, write_images


def rows_of(config, **options):
    with Reader(config, **options) as reader:
        return reader[:]


def test_a_folder_outside_the_store_must_be_allowed(tmp_path, location):
    config, folder = DataConfig(**location, dataset_name="d"), tmp_path / "data"
    values = write_images(folder / "a.h5")
    assert noted(link(folder, config), f"allow_sources={[str(folder)]!r}")
    for allowed in (None, tmp_path / "dat", tmp_path / "other"):
        with pytest.raises(AccessError) as caught:
            Reader(config, allow_sources=allowed)
        assert f"allow_sources={[str(folder)]!r}" in str(caught.value)
    assert_same(rows_of(config, allow_sources=[folder]), values)
    assert_same(rows_of(config.replace(allow_sources=folder / "a.h5"), index=True), values)
    assert "--allow-source" in objds("verify", config, status=1).output
    objds("verify", config, "--allow-source", folder)
    config.replace(allow_sources=[folder]).to_json_file(tmp_path / "config.json")
    assert DataConfig.from_json_file(tmp_path / "config.json").allow_sources == [str(folder)]


def test_no_spelling_leads_out_of_what_is_allowed(tmp_path):
    (store := tmp_path / "store").mkdir()
    (store / "way-out").symlink_to(tmp_path)
    allowed = ["s3://lab/open", "http://127.0.0.1:9/open"]
    sources = DataConfig(store, dataset_name="d", allow_sources=allowed).sources()
    assert sources.open(str(store / "a.h5"))[1] == "a.h5"
    assert sources.open("http://127.0.0.1:9/open/a%20b.h5")[1] == "open/a b.h5"
    for url in (
        *(f"{store}/../a.h5", f"{store}/way-out/a.h5", f"{store}2/a.h5", "a.h5", f"file://{store}/../a.h5"),
        *("s3://lab/open/../a.h5", "s3://lab/opened/a.h5", "s3://lab2/open/a.h5", "gs://lab/open/a.h5"),
        *(
            "http://127.0.0.1:9/open/%2e%2e/a.h5",
            "http://127.0.0.1:9@127.0.0.1:7/open/a",
            "http://127.0.0.1:99/open/a",
        ),
    ):
        with pytest.raises(AccessError, match="allow_sources"):
            sources.open(url)


def test_a_bucket_is_reached_with_the_keys_that_were_given_for_it(tmp_path, s3_location):
    config, bucket = DataConfig(tmp_path / "store", dataset_name="d"), StorageConfig(**s3_location)
    values = write_images(tmp_path / "a.h5")
    upload(tmp_path / "a.h5", bucket)
    link(bucket, config)
    stored = b"".join(path.read_bytes() for path in (tmp_path / "store").rglob("*.json"))
    assert bucket.secret_key.encode() not in stored and bucket.endpoint.encode() not in stored
    with pytest.raises(AccessError, match="s3://"):
        Reader(config)
    assert_same(rows_of(config, allow_sources=[bucket]), values)
    objds("head", config, "--allow-source", bucket.root_store().url(), using=bucket)


@pytest.mark.slow
def test_each_server_gets_only_its_own_keys(tmp_path, proxy, azure_location):
    values = write_images(tmp_path / "a.h5")
    with behind_proxy(azure_location) as other:
        config, container = DataConfig(**proxy.location, dataset_name="d"), StorageConfig(**other.location)
        upload(tmp_path / "a.h5", container)
        link(container, config)
        other.log.clear()
        with pytest.raises(AccessError, match="az://"):
            Reader(config)
        assert not other.log
        assert_same(rows_of(config, allow_sources=container), values)
        for server, scheme in ((proxy, "AWS4-HMAC-SHA256"), (other, "SharedKey")):
            assert {request.headers["authorization"].split()[0] for request in server.log} == {scheme}


@pytest.mark.parametrize("quick", [False, True])
@pytest.mark.parametrize("kind", ["azure", "gcs"])
def test_other_clouds_hold_sources_and_indexes(tmp_path, request, kind, quick):
    place = request.getfixturevalue(f"{kind}_location")
    config, values = (
        DataConfig(**place, dataset_name="d", max_object_size=4000),
        write_images(tmp_path / "a.h5"),
    )
    url = upload(tmp_path / "a.h5", config)
    link(url.removesuffix("a.h5") + "*.h5", config, quick=quick, workers=1)
    for index in (False, True):
        assert_same(rows_of(config, index=index), values)
    write_images(tmp_path / "a.h5", first=1)
    upload(tmp_path / "a.h5", config)
    with pytest.raises(IntegrityError, match=f"{url} has changed"):
        rows_of(config, index=True)
    config.root_store().delete(["sources/a.h5"])
    with pytest.raises(IntegrityError, match=f"{url} is missing"):
        rows_of(config)


@pytest.mark.parametrize("quick", [False, True])
def test_a_web_server_gets_no_keys(tmp_path, s3_location, quick):
    config, values = DataConfig(**s3_location, dataset_name="d"), write_images(tmp_path / "web" / "a.h5")
    with web_server(tmp_path / "web") as server, web_server(tmp_path / "web") as mirror:
        link(url := f"{server.url}/a.h5", config, quick=quick)
        server.requests.clear()
        with pytest.raises(AccessError, match=server.url):
            Reader(config)
        assert not server.requests
        server.failures = 2
        for index in (False, True):
            assert_same(rows_of(config, allow_sources=server.url, index=index), values)
        assert server.requests and not any("Authorization" in headers for headers in server.requests)
        server.redirect = mirror.url
        with pytest.raises(AccessError, match=mirror.url):
            rows_of(config, allow_sources=server.url, index=True)
        assert not mirror.requests
        assert_same(rows_of(config, allow_sources=[server.url, mirror.url]), values)
        server.redirect = None
        assert import_data(url, config.replace(dataset_name="imported")).rows == 60
        server.ranges = False
        with pytest.raises(StoreError, match="doesn't honour ranges"):
            link(url, config)
        (tmp_path / "web" / "a.h5").unlink()
        with pytest.raises(IntegrityError, match=f"{url} is missing"):
            rows_of(config, allow_sources=server.url)
        with pytest.raises(ConfigError, match="query") as caught:
            link(f"{url}?token=hush", config)
        assert "hush" not in str(caught.value)


def test_the_datasets_own_objects_are_no_sources(tmp_path):
    config = DataConfig(tmp_path, dataset_name="d")
    write_images(tmp_path / "a.h5")
    import_data(tmp_path / "a.h5", config)
    with pytest.raises(ConfigError, match="own objects"):
        link(next((tmp_path / "d" / "shards").iterdir()), config, refresh=True)
