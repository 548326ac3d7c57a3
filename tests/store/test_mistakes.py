"""Each wrong setting gets its own error, promptly."""

import secrets
import socket
import ssl
import threading
import time
import traceback
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from objds import DataConfig
from objds.errors import AccessError, ConfigError, NotFoundError, StoreError, UnavailableError
from objds.store import Range
from objds.store.tls import TlsContext
from tests.support.minio import OwnServer
from tests.support.retries import GAVE_UP, failed_attempts
from tests.support.stores import open_store, read_stream
from tests.support.tls import make_certificates

OPERATIONS = [
    lambda store: store.get("key", 9),
    lambda store: store.get_ranges([Range("key", 0, 1)] * 3),
    lambda store: read_stream(store, "key", 1),
    lambda store: store.stat("key"),
    lambda store: list(store.objects("")),
    lambda store: store.put("key", [bytes(8 * 2**20)]),
    lambda store: store.create("key", b"x"),
]


@contextmanager
def promptly(kind, match):
    with failed_attempts() as failed, pytest.raises(kind, match=match) as caught:
        yield
    assert GAVE_UP not in failed, "it tried until the timeout"
    shown = "".join(map(str, traceback.format_exception(caught.value.with_traceback(None))))
    assert "hush" not in shown and "Signature=" not in shown


def refuses_everything(store, kind, match):
    for operation in OPERATIONS:
        with promptly(kind, match):
            operation(store)


@pytest.mark.parametrize(
    ("changes", "kind", "match"),
    [
        ({"access_key": "hush-nobody"}, AccessError, "doesn't know the access key"),
        ({"secret_key": "hush-wrong"}, AccessError, "refused the secret key"),
        ({"session_token": "hush-token"}, AccessError, "session token"),
        ({"access_key": None, "secret_key": None}, AccessError, "no keys were found"),
        ({"bucket": "no-such-bucket"}, NotFoundError, "has no bucket 'no-such-bucket'"),
        ({"secure": True}, StoreError, "doesn't speak TLS. Use the endpoint http://"),
    ],
)
def test_wrong_settings(s3_location, changes, kind, match):
    refuses_everything(open_store(s3_location, **changes), kind, match)


@pytest.mark.parametrize(
    ("changes", "match"),
    [
        ({"secret_key": None}, "no secret key"),
        ({"access_key": "hush\r\nX: y"}, "line break"),
        ({"secret_key": "hush\n"}, "line break"),
        ({"bucket": "a/b"}, "can't name a bucket"),
        ({"bucket": "bucket\n"}, "can't name a bucket"),
        ({"endpoint": "user:hush@127.0.0.1:1"}, "without a user"),
        ({"endpoint": "127.0.0.1:port"}, "host:port"),
        ({"region": "a b"}, "can't name a region"),
        ({"prefix": "a/../b"}, "can't name a stored object"),
    ],
)
def test_impossible_settings(changes, match):
    usual = {
        "endpoint": "127.0.0.1:1",
        "bucket": "bucket",
        "prefix": "",
        "access_key": "a",
        "secret_key": "hush",
    }
    with promptly(ConfigError, match):
        open_store(usual, **changes)


@pytest.mark.parametrize(("minutes", "match"), [(40, "40 minutes ahead of"), (-40, "40 minutes behind")])
def test_clock_skew(s3, monkeypatch, minutes, match):
    clock = SimpleNamespace(time=lambda: time.time() + minutes * 60)
    monkeypatch.setattr("objds.store.s3.signer.time", clock)
    monkeypatch.setattr("objds.store.s3.refusals.time", clock)
    with promptly(AccessError, match):
        s3.stat("key")


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["refuses", "doesn't resolve"])
def test_an_endpoint_that_never_answered(monkeypatch, fault):
    def unknown_name(*_):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr("objds.store.outages.answered", set())
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        host = "127.0.0.1"
        if fault == "doesn't resolve":
            host = "localhost"
            monkeypatch.setattr(socket, "getaddrinfo", unknown_name)
        store = open_store(
            {"endpoint": f"{host}:{unused.getsockname()[1]}", "bucket": "bucket", "prefix": ""}
        )
        with promptly(UnavailableError, f"nothing answers at http://{host}"):
            store.get("key", 1)


def test_an_endpoint_that_is_no_s3_server(faulty, proxy):
    proxy.answer(200, b"<html>Welcome</html>")
    with promptly(StoreError, "S3 API"):
        list(faulty.folders())
    proxy.answer(400, b"<Error><Code>X</Code><Message>a\x1b[2Jb</Message><Token>hush</Token></Error>")
    with promptly(StoreError, r"HTTP 400 X: a \[2Jb\."):
        faulty.get("key", 1)


def test_a_host_name_works_as_an_address_does(s3_location, s3):
    s3.put("key", [b"0123456789"])
    named = open_store(s3_location, endpoint=s3_location["endpoint"].replace("127.0.0.1", "localhost"))
    assert b"".join(named.get_ranges([Range("key", offset, 1) for offset in range(10)])) == b"0123456789"


def test_a_missing_bucket_is_made_if_allowed(minio, s3_location):
    bucket = f"made-{secrets.token_hex(4)}"
    with promptly(AccessError, "rights|right to make"):
        limited = open_store(s3_location, bucket=bucket, **minio.add_user())
        limited.prepare()
        limited.put("key", [b"x"])
    for _ in range(2):
        open_store(s3_location, bucket=bucket).prepare()
    assert minio.client.bucket_exists(bucket_name=bucket)
    minio.client.remove_bucket(bucket_name=bucket)


def test_rights_to_one_prefix_are_enough(minio, s3_location):
    keys = minio.add_user(prefix=s3_location["prefix"])
    store = open_store(s3_location, **keys)
    store.prepare()
    assert store.create("a/key", b"x") and not store.create("a/key", b"y")
    store.put("a/large", [bytes(6 * 2**20)], part_size=1)
    assert [info.key for info in store.objects("a")] == ["a/key", "a/large"]
    assert store.stat("a/none") is None
    store.delete(["a/key", "a/large"])
    assert list(store.folders()) == []
    elsewhere = open_store(s3_location, prefix="elsewhere", **keys)
    elsewhere.prepare()
    refuses_everything(elsewhere, AccessError, "elsewhere.*lack the rights")


def test_read_only_rights_are_enough_to_read(minio, s3_location, s3):
    s3.put("key", [b"x"])
    store = open_store(s3_location, **minio.add_user(read_only=True))
    store.prepare()
    assert store.get("key", 1) == b"x"
    with promptly(AccessError, "Can't write s3://.*/key.*lack the rights"):
        store.put("key", [b"y"])
    with promptly(AccessError, "Can't delete"):
        store.delete(["key", "other"])


def test_a_denied_read_of_an_unlisted_object_means_it_is_missing(faulty, proxy):
    faulty.put("key", [b"x"])
    proxy.status(403, "AccessDenied", path=r"^[^?]*/ke?y?$", times=None)
    assert faulty.stat("k") is None
    with promptly(AccessError, "lack the rights"):
        faulty.stat("key")


@pytest.mark.parametrize("variable", [None, "AWS_CA_BUNDLE", "SSL_CERT_FILE"])
def test_tls_with_a_private_authority(tls, monkeypatch, variable):
    if variable:
        monkeypatch.setenv(variable, tls.pop("ca_file"))
    store = open_store(tls)
    data = secrets.token_bytes(2**21)
    store.put("key", [data])
    assert read_stream(store, "key", len(data)) == data
    ranges = [Range("key", offset, 40_000) for offset in range(0, 800_000, 40_000)]
    assert b"".join(store.get_ranges(ranges)) == data[:800_000]


def test_tls_mistakes(tls, tmp_path, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    refuses_everything(open_store(tls, ca_file=None), StoreError, "can't be trusted.*ca_file=")
    refuses_everything(open_store(tls, secure=False), StoreError, "expects TLS. Use the endpoint https://")
    with promptly(StoreError, "can't be trusted.*localhost"):
        open_store(tls, endpoint=tls["endpoint"].replace("127.0.0.1", "localhost")).stat("key")
    with promptly(ConfigError, "Can't load certificates from .*none.pem"):
        open_store(tls, ca_file=str(tmp_path / "none.pem")).stat("key")


def test_the_region_is_learnt_unless_it_was_given(tls):
    refuses_everything(
        open_store(tls, region="us-west-2"), StoreError, "region 'eu-north-1', not 'us-west-2'"
    )
    assert open_store(tls).stat("key") is None
    elsewhere = open_store(tls, bucket="made-in-region")
    elsewhere.prepare()
    assert elsewhere.create("key", b"x")


def test_it_waits_while_a_real_server_restarts(tls_server, tls):
    store = open_store(tls)
    store.put("key", [b"kept"])
    tls_server.stop()
    tls_server.start(wait=False)
    assert store.get_many(["key"] * 3, 4) == [b"kept"] * 3


def test_a_home_made_authority_is_trusted_under_the_strict_checks_of_python_3_13(
    minio_program, tmp_path, monkeypatch
):
    def strict(**options):
        context = usual(**options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr("objds.store.tls.context._relay.control", lambda: None)  # It wouldn't see `strict`.
    usual, ca_file = ssl.create_default_context, make_certificates(tmp_path, strict=False)
    monkeypatch.setattr("tests.support.minio._trusting", TlsContext)
    with OwnServer(tmp_path, ca_file) as server:
        monkeypatch.setattr(ssl, "create_default_context", strict)
        with (
            socket.create_connection(server.endpoint.split(":")) as plain,
            pytest.raises(ssl.SSLCertVerificationError),
        ):
            strict(cafile=ca_file).wrap_socket(plain, server_hostname="127.0.0.1")
        assert open_store(server.location(), secure=True, ca_file=ca_file).create("key", b"x")


def test_an_archived_object_is_called_archived(faulty, proxy):
    faulty.put("key", [b"value"])
    proxy.status(403, "InvalidObjectState", method="GET", path="/key$", times=None)
    with promptly(StoreError, "/key is archived.*Restore"):
        faulty.get("key", 9)


@pytest.mark.slow
def test_every_code_that_botocore_retries_is_retried(faulty, proxy):
    from botocore.retries.standard import ThrottledRetryableChecker, TransientRetryableChecker

    faulty.put("key", [b"value"])
    for code in (
        ThrottledRetryableChecker._THROTTLED_ERROR_CODES + TransientRetryableChecker._TRANSIENT_ERROR_CODES
    ):
        rule = proxy.status(400, code)
        assert faulty.get("key", 9) == b"value" and rule.hits == 1


def test_advice_outlasts_a_reset_after_the_error():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)

        def refuse():
            with listener.accept()[0] as client:
                client.recv(1)
                client.sendall(
                    b"HTTP/1.0 400 Bad Request\r\n\r\nClient sent an HTTP request to an HTTPS server.\n"
                )
                time.sleep(0.1)  # Closing with the request unread resets the connection.

        threading.Thread(target=refuse, daemon=True).start()
        endpoint = f"http://127.0.0.1:{listener.getsockname()[1]}"
        config = DataConfig(
            endpoint, access_key="key", secret_key="secret", bucket="bucket", dataset_name="d"
        )
        with pytest.raises(StoreError, match="expects TLS"):
            config.store().get("key", 10)
