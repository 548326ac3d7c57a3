import json
import multiprocessing
import pickle
import time
from functools import partial

import pytest
from minio.credentials import ChainedProvider, EnvAWSProvider, WebIdentityProvider

from objds.errors import AccessError, ConfigError, UnavailableError
from objds.store.settings import BucketSettings
from tests.support.stores import open_store
from tests.support.sts import ShortLived, access_keys, assume_role, revoke, signer_of


@pytest.fixture(scope="module")
def users(minio):
    return [minio.add_user() for _ in range(4)]


def profile(heading, user):
    return (
        f"[{heading}]\naws_access_key_id = {user['access_key']}\naws_secret_access_key={user['secret_key']}\n"
    )


@pytest.mark.slow
def test_arguments_then_environment_then_profiles(keyless, proxy, users, tmp_path, monkeypatch):
    default, named, variables, argument = users
    as_windows_saves_it = "# keys\n" + profile("default", default).replace("\n", "\r\n")
    (tmp_path / "credentials").write_bytes(as_windows_saves_it.encode())
    (tmp_path / "config").write_text(profile("profile lab", named) + "s3 =\n  addressing_style = path\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    stores = [open_store(keyless)]
    monkeypatch.setenv("AWS_PROFILE", "lab")
    stores.append(open_store(keyless))
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", variables["access_key"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", variables["secret_key"])
    stores += [open_store(keyless), open_store(keyless, **argument), open_store(keyless, profile="default")]
    assert [signer_of(store, proxy) for store in stores] == [user["access_key"] for user in [*users, default]]


@pytest.mark.parametrize(
    ("text", "match"),
    [
        ("[other]\n", "'lab' is in neither"),
        ("[lab]\nrole_arn = arn:aws:iam::1:role/x\n", "source_profile or credential_source"),
        ("[lab]\nrole_arn = x\nsource_profile = b\n[b]\nrole_arn = y\nmfa_serial = z\n", "needs an MFA code"),
        ("[lab]\naws_access_key_id = hush\n", "no secret key"),
        ("aws_secret_access_key = hush\n", "not a valid AWS profile file"),
        ("\ufeff[lab]\naws_secret_access_key = hush\n", "without a byte order mark"),
    ],
)
def test_unusable_profiles(keyless, tmp_path, monkeypatch, text, match):
    (tmp_path / "credentials").write_text(text)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    with pytest.raises(ConfigError, match=match) as caught:
        open_store(keyless, profile="lab").get("key", 9)
    assert "hush" not in str(caught.value)


def test_a_public_bucket_needs_no_keys(minio, keyless):
    resource = f"arn:aws:s3:::{minio.bucket}/{keyless['prefix']}/*"
    rule = {
        "Effect": "Allow",
        "Principal": {"AWS": ["*"]},
        "Action": ["s3:GetObject"],
        "Resource": [resource],
    }
    policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]})
    minio.client.set_bucket_policy(bucket_name=minio.bucket, policy=policy)
    try:
        assert open_store(keyless).get("key", 9) == b"value"
    finally:
        minio.client.delete_bucket_policy(bucket_name=minio.bucket)


@pytest.mark.slow
def test_keys_are_renewed_before_they_expire(keyless, proxy, minio, users):
    store = open_store(keyless, credentials=ShortLived(minio.url, users[0], seconds=0.3))
    first = signer_of(store, proxy)
    time.sleep(0.35)
    assert signer_of(store, proxy) != first
    assert {request.status for request in proxy.log} == {200}


@pytest.mark.parametrize("form", ["provider", "chain", "function"])
def test_keys_that_the_server_drops_are_renewed(keyless, proxy, minio, users, form):
    make = partial(assume_role, minio.url, users[0])
    forms = {"provider": make(), "chain": ChainedProvider([EnvAWSProvider(), make()]), "function": make}
    store = pickle.loads(pickle.dumps(open_store(keyless, credentials=forms[form])))
    first = signer_of(store, proxy)
    assert signer_of(store, proxy) == first
    revoke(proxy, first)
    assert store.get_many(["key"] * 5, 9) == [b"value"] * 5
    assert signer_of(store, proxy) != first


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_renew_keys_over_their_own_connections(keyless, proxy, users, method):
    store = open_store(keyless, credentials=assume_role(f"http://{proxy.endpoint}", users[0]))
    first = signer_of(store, proxy)
    connections = proxy.connections
    worker = multiprocessing.get_context(method).Process(target=store.put, args=("x", [b""]))
    proxy.status(400, "ExpiredToken", method="PUT")
    worker.start()
    worker.join(60)
    assert worker.exitcode == 0
    assert proxy.log[-1].status == 200 and access_keys(proxy.log[-1:]) != {first}
    assert proxy.connections == connections + 2  # one to STS, one to the store


def test_a_provider_is_retried_has_a_deadline_and_leaks_no_token(keyless, proxy, users):
    url = f"http://{proxy.endpoint}"
    assert open_store(keyless, **users[0]).get("key", 9) == b"value"
    proxy.status(503, method="POST", times=2)
    proxy.status(400, "Throttling", method="POST", skip=2)
    assert open_store(keyless, credentials=assume_role(url, users[0])).get("key", 9) == b"value"

    web = WebIdentityProvider(jwt_provider_func=lambda: {"access_token": "hush"}, sts_endpoint=url)
    with pytest.raises(AccessError, match="credentials= gave no keys") as caught:
        open_store(keyless, credentials=web).get("key", 9)
    assert "hush" not in str(caught.value) and caught.value.__suppress_context__

    proxy.block(method="POST", times=None)
    with pytest.raises(UnavailableError, match="no keys in time"):
        open_store(keyless, timeout=0.5, credentials=assume_role(url, users[0])).get("key", 9)


def test_a_provider_class_counts_as_a_function(keyless, proxy, users, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", users[0]["access_key"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", users[0]["secret_key"])
    assert signer_of(open_store(keyless, credentials=EnvAWSProvider), proxy) == users[0]["access_key"]


@pytest.mark.parametrize("credentials", ["sso", 3, dict])
def test_other_kinds_of_credentials_are_refused(keyless, credentials):
    with pytest.raises(ConfigError, match="Provider"):
        open_store(keyless, credentials=credentials).get("key", 9)


def test_settings_show_no_secret():
    settings = BucketSettings("host", True, "bucket", None, "hush", "hush", "hush", partial(print, "hush"))
    assert "hush" not in repr(settings)
