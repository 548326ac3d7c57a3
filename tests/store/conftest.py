import pytest

from tests.support import clouds
from tests.support.minio import OwnServer
from tests.support.stores import open_store
from tests.support.tls import make_certificates


@pytest.fixture
def s3(s3_location):
    return open_store(s3_location)


@pytest.fixture
def faulty(proxy):
    """The same place as `s3`, through the proxy."""
    return open_store(proxy.location, timeout=20)


@pytest.fixture
def keyless(proxy, s3):
    """A location without keys, that holds one object."""
    s3.put("key", [b"value"])
    return proxy.location | {"access_key": None, "secret_key": None}


@pytest.fixture(scope="session")
def tls_server(minio_program, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    settings = {"MINIO_SITE_REGION": "eu-north-1", "MINIO_KMS_SECRET_KEY": f"lab-key:{'A' * 43}="}
    with OwnServer(folder, make_certificates(folder), **settings) as server:
        yield server


@pytest.fixture
def tls(tls_server):
    return tls_server.location() | {"secure": True, "ca_file": tls_server.ca_file}


@pytest.fixture(scope="session")
def tls_azurite(need, tmp_path_factory):
    need("azurite-blob")
    folder = tmp_path_factory.mktemp("azurite-tls")
    with clouds.azurite(folder, make_certificates(folder)) as place:
        yield place


@pytest.fixture
def azure_tls(tls_azurite):
    return clouds.unused(tls_azurite)
