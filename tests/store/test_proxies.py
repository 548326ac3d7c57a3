"""HTTP_PROXY, HTTPS_PROXY and NO_PROXY, through tinyproxy."""

import os

import pytest

from objds.errors import AccessError, ConfigError, UnavailableError
from objds.store import Range
from objds.store.network import Proxies
from tests.support.servers import free_ports, tinyproxy
from tests.support.stores import open_store, read_stream

DATA = os.urandom(2**20)


@pytest.fixture(autouse=True)
def _no_proxies(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture
def far_away(monkeypatch):
    """The tests' servers count as other machines."""
    monkeypatch.setattr("objds.store.network.is_loopback", lambda host: False)


@pytest.fixture
def address(need, tmp_path):
    need("tinyproxy")
    with tinyproxy(tmp_path, "me", "hush") as running:
        yield running


@pytest.fixture(params=["s3_location", "tls", "azure_location", "azure_tls", "gcs_location"])
def place(request):
    return request.getfixturevalue(request.param)


def test_requests_go_through_the_proxy_unless_they_are_exempt(place, address, tmp_path, monkeypatch, request):
    def proxied(store):
        before = (tmp_path / "server.log").read_text().count("Request (")
        store.put("key", [DATA])
        assert read_stream(store, "key", len(DATA)) == DATA
        assert b"".join(store.get_ranges([Range("key", at, 1) for at in range(5)])) == DATA[:5]
        assert "hush" not in f"{store.connection()}"
        return (tmp_path / "server.log").read_text().count("Request (") > before

    variable, other = ("HTTPS_PROXY", "HTTP_PROXY")[:: 1 if place.get("secure") else -1]
    monkeypatch.setenv(variable, f"http://me:hu%73h@{address}")
    monkeypatch.setenv(other, "http://127.0.0.1:1")
    assert not proxied(open_store(place))
    request.getfixturevalue("far_away")
    assert proxied(open_store(place))
    monkeypatch.setenv(variable, f"me:hush-wrong@{address}")
    with pytest.raises(AccessError, match=f"{variable}.*NO_PROXY") as caught:
        open_store(place, timeout=5).get("key", 1)
    assert "hush" not in str(caught.value)
    monkeypatch.setenv("NO_PROXY", "example.org, 127.0.0.0/8")
    assert not proxied(open_store(place))


def test_a_proxy_that_is_not_there_is_named(s3_location, far_away, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", f"http://me:hush@127.0.0.1:{free_ports(1)[0]}")
    with pytest.raises(UnavailableError, match="HTTP_PROXY, or add the server to NO_PROXY") as caught:
        open_store(s3_location, timeout=0.5).get("key", 1)
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize(
    ("exempt", "host", "direct"),
    [
        ("", "localhost:9000", True),
        ("", "[::1]:9000", True),
        ("", "127.1.2.3", True),
        ("", "minio.lab", False),
        ("*", "minio.lab", True),
        (".lab", "bucket.minio.lab:9000", True),
        ("lab", "collab", False),
        ("minio.lab:9000", "minio.lab:9000", True),
        ("10.0.0.0/8", "10.1.2.3:9000", True),
        ("10.0.0.0/8", "11.1.2.3:9000", False),
    ],
)
def test_which_hosts_are_exempt(exempt, host, direct, monkeypatch):
    monkeypatch.setenv("https_proxy", "127.0.0.1:3128")
    monkeypatch.setenv("no_proxy", exempt)
    assert (Proxies().for_host(host, True) is None) == direct


@pytest.mark.parametrize(
    "url", ["socks5://me:hush@127.0.0.1:1", "https://127.0.0.1:1", "http://me:hush/x@127.0.0.1"]
)
def test_other_kinds_of_proxy_are_refused_without_their_password(url, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", url)
    with pytest.raises(ConfigError, match="HTTPS_PROXY must be") as caught:
        Proxies().for_host("minio.lab", True)
    assert "hush" not in str(caught.value)
