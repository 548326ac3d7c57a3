import pytest

from tests.support.stores import open_store


@pytest.fixture
def store(location):
    return open_store(location)


@pytest.fixture
def s3(s3_location):
    return open_store(s3_location)


@pytest.fixture
def faulty(proxy):
    """The same place as `s3`, through the proxy."""
    return open_store(proxy.location, timeout=20)
