"""Fixtures for every test: a real MinIO, a proxy in front of it, other servers, and places to keep datasets."""

import gc
import multiprocessing
import os
import re
import socket

import pytest

from tests.support import clouds, reaper
from tests.support.minio import ENVIRONMENT, OwnServer, Server, find_minio
from tests.support.proxy import Proxy
from tests.support.servers import find_program

# These libraries read their settings as they are imported.
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", NO_ALBUMENTATIONS_UPDATE="1")

ALL_SLOW = re.compile(r"^pytestmark = .*\bmark\.slow\b", re.MULTILINE)

NO_MINIO = "NO MINIO: put `minio` on PATH, set OBJDS_TEST_ENDPOINT, or run `make test`"
NO_PROGRAM = {
    "minio": NO_MINIO,
    "weed": "NO SEAWEEDFS: put `weed` on PATH, or run `make test` with micromamba or conda",
    "azurite-blob": "NO AZURITE: put `azurite-blob` on PATH, or run `make test` with npm",
    "tinyproxy": "NO TINYPROXY: put `tinyproxy` on PATH (Debian's tinyproxy-bin, Homebrew's tinyproxy)",
}


def pytest_configure(config):
    if multiprocessing.get_all_start_methods()[0] == "forkserver":  # Else each worker would import torch.
        multiprocessing.set_forkserver_preload(["objds.torch"])
    if not hasattr(config, "workerinput"):
        config.reaper = reaper.start()


def pytest_ignore_collect(collection_path, config):
    """Files of slow tests alone import whole frameworks, only to be deselected."""
    is_candidate = config.option.markexpr == "not slow" and collection_path.match("test_*.py")
    return (is_candidate and ALL_SLOW.search(collection_path.read_text("utf-8")) is not None) or None


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The frameworks' modules are millions of lasting objects, which the collector would go through again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def _isolate(patch, cache):
    for name in list(os.environ):
        if name.startswith(("AWS_", "MINIO_", "AZURE_", "GOOGLE_", "STORAGE_EMULATOR_")):
            patch.delenv(name)
    patch.setenv("OBJDS_CACHE", str(cache))
    patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    patch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(cache.parent / "no-aws-credentials"))
    patch.setenv("AWS_CONFIG_FILE", str(cache.parent / "no-aws-config"))
    patch.setenv("BOTO_CONFIG", str(cache.parent / "no-boto-config"))
    patch.setenv("AZURE_CONFIG_DIR", str(cache.parent / "no-azure-config"))
    patch.setenv("CLOUDSDK_CONFIG", str(cache.parent / "no-gcloud-config"))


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


@pytest.fixture(autouse=True)
def _loopback_only(monkeypatch):
    """Stops and fails a test that looks for another host. Names below `localhost` lead to this machine."""
    resolve, others = socket.getaddrinfo, []

    def getaddrinfo(host, *args, **options):
        if host and host.endswith(".localhost"):
            host = "127.0.0.1"
        if host not in (None, "", "127.0.0.1", "::1", "localhost", socket.gethostname()):
            others.append(host)
            raise socket.gaierror(socket.EAI_NONAME, "Tests stay on loopback")
        return resolve(host, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    yield
    assert others == []


def _give_up(program="minio"):
    if os.environ.get("CI", "").lower() in ("true", "1"):
        pytest.fail(NO_PROGRAM[program], pytrace=False)
    pytest.skip(NO_PROGRAM[program])


@pytest.fixture(scope="session")
def need():
    """`need(program)` leaves the test out if that program is missing."""
    return lambda program: find_program(program) or _give_up(program)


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


@pytest.fixture(scope="session")
def seaweedfs(need, tmp_path_factory):
    need("weed")
    with clouds.seaweedfs(tmp_path_factory.mktemp("seaweedfs")) as place:
        yield place


@pytest.fixture(scope="session")
def azurite(need, tmp_path_factory):
    need("azurite-blob")
    with clouds.azurite(tmp_path_factory.mktemp("azurite")) as place:
        yield place


@pytest.fixture(scope="session")
def gcs_emulator(tmp_path_factory):
    with clouds.gcs_emulator(tmp_path_factory.mktemp("gcs")) as place:
        yield place


@pytest.fixture
def seaweedfs_location(seaweedfs):
    return clouds.unused(seaweedfs)


@pytest.fixture
def azure_location(azurite):
    return clouds.unused(azurite)


@pytest.fixture
def gcs_location(gcs_emulator):
    return clouds.unused(gcs_emulator)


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
    for message in NO_PROGRAM.values():
        left_out = [one for one in terminalreporter.stats.get("skipped", []) if message in str(one.longrepr)]
        if left_out:
            terminalreporter.section(f"{len(left_out)} TESTS WERE LEFT OUT", "!", red=True, bold=True)
            terminalreporter.line(message, red=True, bold=True)
            for path in sorted({report.nodeid.partition("::")[0] for report in left_out}):
                terminalreporter.line(f"  {path}")
