"""Keys and settings as the AWS command finds them. Every key is a real one from MinIO's STS."""

import hashlib
import json
import multiprocessing
import pickle
import sys
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing.reduction import ForkingPickler

import pytest

from objds import StorageConfig
from objds.errors import AccessError, ConfigError
from tests.support.programs import run_python
from tests.support.stores import open_store
from tests.support.sts import access_keys, assume_role, revoke, signer_of

ROLE = "arn:aws:iam::123456789012:role/trainer"
SSO = """[default]
sso_session = lab
sso_account_id = 123456789012
sso_role_name = trainer
[sso-session lab]
sso_start_url = https://127.0.0.1/start
sso_region = us-east-1
"""


def in_an_hour(hours=1):
    return datetime.now(UTC) + timedelta(hours=hours)


@pytest.fixture(scope="module")
def user(minio):
    return minio.add_user()


@pytest.fixture
def issued(minio, user):
    return assume_role(minio.url, user).retrieve()


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    return tmp_path / "config"


@pytest.fixture(autouse=True)
def services(issued, monkeypatch):
    """Stands in for STS, SSO and the agents of containers and instances. Gives the requests that it saw."""
    expiry, asked = in_an_hour(), []
    keys = {"AccessKeyId": issued.access_key, "SecretAccessKey": issued.secret_key}
    keys |= {"SessionToken": issued.session_token, "Expiration": f"{expiry:%Y-%m-%dT%H:%M:%SZ}"}
    sso = {name[0].lower() + name[1:]: value for name, value in keys.items()}
    xml = "".join(f"<{name}>{value}</{name}>" for name, value in keys.items())
    results = ("AssumeRoleWithWebIdentityResult", "AssumeRoleResult")
    sts = "".join(f"<{result}><Credentials>{xml}</Credentials></{result}>" for result in results)
    replies = {
        "/federation": json.dumps({"roleCredentials": sso | {"expiration": int(expiry.timestamp() * 1000)}}),
        "/sts": f"<Response>{sts}</Response>",
        "/trainer": json.dumps(keys | {"Token": issued.session_token}),
    }

    class StandIn(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
            asked.append(f"{self.path} {self.headers} {body}")
            self.send_response(200)
            self.end_headers()
            self.wfile.write(
                next((text for path, text in replies.items() if path in self.path), "trainer").encode()
            )

        do_PUT = do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        for service, path in {"STS": "/sts", "SSO": "", "SSO_OIDC": ""}.items():
            monkeypatch.setenv(f"AWS_ENDPOINT_URL_{service}", url + path)
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", url)
        server.url, server.asked = url, asked
        yield server
        server.shutdown()


@pytest.fixture
def sso_login(config, tmp_path, monkeypatch):
    config.write_text(SSO)
    for provider in ("credentials.SSOProvider", "tokens.SSOTokenProvider"):  # They read HOME on import.
        monkeypatch.setattr(f"botocore.{provider}._SSO_TOKEN_CACHE_DIR", str(tmp_path))

    def log_in(hours):
        token = {"accessToken": "hush-sso", "expiresAt": f"{in_an_hour(hours):%Y-%m-%dT%H:%M:%SZ}"}
        (tmp_path / f"{hashlib.sha1(b'lab').hexdigest()}.json").write_text(json.dumps(token))

    return log_in


@pytest.fixture
def role(config, user, proxy, monkeypatch):
    """The default profile assumes a role at MinIO's STS, through the proxy."""
    source = f"aws_access_key_id = {user['access_key']}\naws_secret_access_key = {user['secret_key']}"
    config.write_text(f"[default]\nrole_arn = {ROLE}\nsource_profile = me\n[profile me]\n{source}\n")
    monkeypatch.setenv("AWS_ENDPOINT_URL_STS", f"http://{proxy.endpoint}")


def test_a_default_sso_profile_gives_keys_or_says_to_log_in(keyless, proxy, issued, services, sso_login):
    for hours in (None, -1):
        if hours:
            sso_login(hours)
        with pytest.raises(AccessError, match="aws sso login") as caught:
            open_store(keyless).get("key", 9)
        assert "hush" not in str(caught.value) and proxy.log == []
    with pytest.raises(AccessError, match="denies anonymous access"):
        open_store(keyless, credentials="anonymous").get("key", 9)
    sso_login(1)
    store = open_store(keyless)
    assert signer_of(store, proxy) == issued.access_key
    assert "hush-sso" in services.asked[0] and "(sso)" in store.connection()["keys"]


def test_plain_keys_beside_sso_serve_until_they_are_refused(keyless, proxy, issued, user, config, sso_login):
    plain = f"aws_access_key_id = {user['access_key']}\naws_secret_access_key = {user['secret_key']}\n"
    config.write_text(SSO.replace("[default]\n", f"[default]\n{plain}"))
    store = open_store(keyless)
    assert signer_of(store, proxy) == user["access_key"]
    sso_login(1)
    revoke(proxy, user["access_key"])
    assert signer_of(store, proxy) == issued.access_key


def test_a_role_is_assumed_through_throttling_and_again_when_its_keys_are_dropped(
    keyless, proxy, user, role, monkeypatch
):
    monkeypatch.setattr("objds.store.outages._FIRST_CONTACT_SECONDS", 0)  # A busy STS is not an absent one.
    error = b"<ErrorResponse><Error><Code>%b</Code><Message>No</Message></Error></ErrorResponse>"
    throttle = proxy.answer(400, error % b"Throttling", method="POST", times=2)
    store = open_store(keyless)
    first = signer_of(store, proxy)
    assert first != user["access_key"] and throttle.hits == 2
    revoke(proxy, first)
    assert signer_of(store, proxy) not in (first, user["access_key"])
    proxy.answer(403, error % b"AccessDenied", method="POST")
    with pytest.raises(AccessError, match=r"profile 'default' \(assume-role\) gave no keys.*AccessDenied"):
        open_store(keyless).get("key", 9)


def test_threads_share_one_fetch_and_workers_inherit_its_keys(keyless, proxy, role):
    store = open_store(keyless)
    threads = [threading.Thread(target=store.get, args=("key", 9)) for _ in range(4)]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    worker = multiprocessing.get_context("fork").Process(target=store.get, args=("key", 9))
    worker.start()
    worker.join(60)
    pickle.loads(ForkingPickler.dumps(store)).get("key", 9)
    reads = proxy.requests("GET")
    assert (len(proxy.requests("POST")), len(reads), len(access_keys(reads))) == (1, 6, 1)


def test_credential_process(keyless, proxy, issued, config, tmp_path):
    keys = {"Version": 1, "AccessKeyId": issued.access_key, "SecretAccessKey": issued.secret_key}
    (tmp_path / "keys.py").write_text(f"print({json.dumps(keys | {'SessionToken': issued.session_token})!r})")
    config.write_text(f'[profile lab]\ncredential_process = "{sys.executable}" -S "{tmp_path / "keys.py"}"\n')
    assert signer_of(open_store(keyless, profile="lab"), proxy) == issued.access_key
    (tmp_path / "keys.py").write_text("raise SystemExit('the vault is locked')")
    with pytest.raises(AccessError, match="the vault is locked"):
        open_store(keyless, profile="lab").get("key", 9)


@pytest.mark.parametrize("credentials", [None, "iam"])
@pytest.mark.parametrize("identity", ["web", "pod"])
def test_a_pod_uses_its_identity(
    keyless, proxy, issued, services, tmp_path, monkeypatch, identity, credentials
):
    (token := tmp_path / "token").write_text("pod-token")
    variables = {
        "web": {"AWS_WEB_IDENTITY_TOKEN_FILE": token, "AWS_ROLE_ARN": ROLE},
        "pod": {
            "AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{services.url}/trainer",
            "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": token,
        },
    }
    for name, value in variables[identity].items():
        monkeypatch.setenv(name, str(value))
    assert signer_of(open_store(keyless, credentials=credentials), proxy) == issued.access_key
    assert len(services.asked) == 1 and "pod-token" in services.asked[0]


def test_an_instance_role_is_used_only_when_asked_for(keyless, proxy, issued, services, config, monkeypatch):
    with pytest.raises(ConfigError, match="AWS_EC2_METADATA_DISABLED"):
        open_store(keyless, credentials="iam").get("key", 9)
    monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
    for text in ("", "[default]\nregion = us-east-1\n"):
        config.write_text(text)
        with pytest.raises(AccessError, match=r'no keys were found.*credentials="iam"'):
            open_store(keyless).get("key", 9)
    assert services.asked == []
    assert signer_of(open_store(keyless, credentials="iam"), proxy) == issued.access_key
    config.write_text(f"[default]\nrole_arn = {ROLE}\ncredential_source = Ec2InstanceMetadata\n")
    assert signer_of(open_store(keyless), proxy) == issued.access_key
    assert "Action=AssumeRole&" in services.asked[-1]


def test_the_endpoint_is_the_one_that_the_aws_command_would_take(config, monkeypatch):
    def endpoint(**settings):
        return StorageConfig(bucket="data", **settings).endpoint

    config.write_text(
        "[default]\nendpoint_url = http://general:1\n"
        "[profile lab]\nendpoint_url = http://general:1\nservices = ours\n"
        "[profile lost]\nservices = none\n"
        "[services ours]\ns3 =\n  endpoint_url = http://private:2\n"
    )
    assert (endpoint(), endpoint(profile="lab")) == ("general:1", "private:2")
    with pytest.raises(ConfigError, match=r"\[services none\]"):
        endpoint(profile="lost")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://variable:3")
    assert endpoint(profile="lab") == "variable:3"
    monkeypatch.setenv("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "true")
    assert endpoint(profile="lab") == "s3.amazonaws.com"


def test_a_profile_gives_the_region_and_the_certificates(tls, config):
    keys = f"aws_access_key_id = {tls['access_key']}\naws_secret_access_key = {tls['secret_key']}"
    config.write_text(f"[default]\n{keys}\nregion = eu-north-1\nca_bundle = {tls['ca_file']}\n")
    store = open_store(tls, access_key=None, secret_key=None, ca_file=None)
    assert store.connection()["region"] == "eu-north-1"
    assert store.create("key", b"x")
    assert open_store(tls).connection()["region"] == "us-east-1"  # It has keys of its own.


def test_sdks_are_imported_only_when_needed(s3_location):
    program = f"""
import sys, objds
slow = {{"botocore", "azure", "google.cloud.storage", "requests", "minio"}}
print(*slow & set(sys.modules), "|")
objds.StorageConfig(**{s3_location!r}).get_datasets()
print(*slow & set(sys.modules))
"""
    assert run_python("-c", program).split() == ["|", "minio"]
