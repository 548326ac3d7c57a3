"""Fixtures for every test: a real MinIO, a proxy in front of it, and places to keep datasets."""

import os

import pytest

from tests.support.minio import ENVIRONMENT, OwnServer, Server, find_minio
from tests.support.proxy import Proxy

NO_MINIO = "NO MINIO: put `minio` on PATH, set OBJDS_TEST_ENDPOINT, or run `make test`"


def _isolate(patch, cache):
    for name in list(os.environ):
        if name.startswith(("AWS_", "MINIO_")):
            patch.delenv(name)
    patch.setenv("OBJDS_CACHE", str(cache))
    patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    patch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(cache.parent / "no-aws-credentials"))
    patch.setenv("AWS_CONFIG_FILE", str(cache.parent / "no-aws-config"))


@pytest.fixture(scope="session", autouse=True)
def _isolated_session(tmp_path_factory):
    """Covers fixtures that outlive one test."""
    with pytest.MonkeyPatch.context() as patch:
        _isolate(patch, tmp_path_factory.mktemp("session") / "cache")
        yield


@pytest.fixture(autouse=True)
def _isolated(monkeypatch, tmp_path_factory):
    """Keeps each test away from the user's cache and keys, and from other tests' caches."""
    _isolate(monkeypatch, tmp_path_factory.mktemp("home") / "cache")


def _give_up():
    if os.environ.get("CI", "").lower() in ("true", "1"):
        pytest.fail(NO_MINIO, pytrace=False)
    pytest.skip(NO_MINIO)


@pytest.fixture(scope="session")
def minio_program():
    """For tests that start a server of their own."""
    return find_minio() or _give_up()


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    if endpoint := os.environ.get("OBJDS_TEST_ENDPOINT"):
        server = Server(
            endpoint.removeprefix("http://").rstrip("/"),
            os.environ.get("OBJDS_TEST_ACCESS_KEY", ENVIRONMENT["MINIO_ROOT_USER"]),
            os.environ.get("OBJDS_TEST_SECRET_KEY", ENVIRONMENT["MINIO_ROOT_PASSWORD"]),
        )
        server.make_bucket()
        yield server
    elif find_minio():
        with OwnServer(tmp_path_factory.mktemp("minio")) as server:
            yield server
    else:
        _give_up()


@pytest.fixture
def s3_location(minio):
    return minio.location()


@pytest.fixture
def folder_location(tmp_path):
    return {"endpoint": str(tmp_path / "store")}


@pytest.fixture(params=["folder", "s3"])
def location(request):
    return request.getfixturevalue(f"{request.param}_location")


@pytest.fixture
def proxy(s3_location):
    """`proxy.location` is the same place as `s3_location`, reached through the proxy."""
    with Proxy(s3_location) as running:
        yield running


def pytest_terminal_summary(terminalreporter):
    left_out = [
        report for report in terminalreporter.stats.get("skipped", []) if NO_MINIO in str(report.longrepr)
    ]
    if left_out:
        terminalreporter.section(f"{len(left_out)} TESTS WERE LEFT OUT", "!", red=True, bold=True)
        terminalreporter.line(NO_MINIO, red=True, bold=True)
        for path in sorted({report.nodeid.partition("::")[0] for report in left_out}):
            terminalreporter.line(f"  {path}")
