"""Large uploads carry a CRC32 where the server is known to check it, and else a SHA-256."""

import random
import re

import pytest

from tests.support.stores import open_store

DATA = random.Random(0).randbytes(2**20)


def checksums(proxy):
    """Each upload's kind of checksum, and its status."""
    found = []
    for request in proxy.requests("PUT"):
        signed = request.headers["authorization"]
        kind = "sha256" if len(request.headers["x-amz-content-sha256"]) == 64 else None
        found.append((kind or ("crc32" if "x-amz-checksum-crc32" in signed else None), request.status))
    return found


def rewrite_replies(proxy, pattern, replacement):
    def deliver(client, head, body):
        client.sendall(re.sub(pattern, replacement, head, flags=re.IGNORECASE) + body)
        return True

    proxy.hook(lambda request: setattr(request, "deliver", deliver), times=None)


def test_a_damaged_upload_fails_its_crc32_and_is_sent_again(faulty, proxy):
    faulty.put("first", [DATA])
    proxy.hook(lambda request: setattr(request, "body", request.body[::-1]), method="PUT")
    faulty.put("data", [DATA[:5], DATA[5:]])
    faulty.put("small", [DATA[1:]])
    assert checksums(proxy) == [("sha256", 200), ("crc32", 400), ("crc32", 200), ("sha256", 200)]
    assert faulty.get("data", len(DATA)) == DATA


@pytest.mark.parametrize("fault", ["refuses", "does not confirm", "confirms another"])
def test_a_server_that_fails_at_crc32_gets_sha256_from_then_on(faulty, proxy, fault):
    faulty.prepare()
    if fault == "refuses":
        proxy.status(403, "AccessDenied", method="PUT")
    else:
        other = b"x-amz-checksum-crc32: AAAAAA==\r\n" * (fault == "confirms another")
        rewrite_replies(proxy, rb"x-amz-checksum-crc32:.*\r\n", other)
    faulty.put("data", [DATA])
    faulty.put("later", [DATA])
    assert [kind for kind, _ in checksums(proxy)] == ["crc32", "sha256", "sha256"]
    assert faulty.get("data", len(DATA)) == DATA


def test_other_servers_get_sha256(faulty, proxy):
    rewrite_replies(proxy, rb"server: MinIO", b"Server: Other")
    faulty.prepare()
    faulty.put("data", [DATA])
    assert checksums(proxy) == [("sha256", 200)]


def test_plain_http_to_another_host_stays_signed_whole(proxy, monkeypatch):
    monkeypatch.setattr("objds.store.s3.client.is_loopback", lambda host: False)
    store = open_store(proxy.location)
    store.prepare()
    store.put("data", [DATA])
    assert checksums(proxy) == [("sha256", 200)]


def test_crc32_works_over_tls_with_a_kms_key(tls):
    store = open_store(tls | {"kms_key": "lab-key"})
    store.prepare()
    store.put("data", [DATA])
    assert store._client.checks_crc32 and store.get("data", len(DATA)) == DATA
