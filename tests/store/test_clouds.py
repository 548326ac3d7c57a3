"""Azure on Azurite and Google on its emulator: whole jobs, faults and keys."""

import base64
import json
import multiprocessing
import pickle
import random
import sys
import threading
import time
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest
from azure.core.credentials import AccessToken
from azure.storage.blob import generate_container_sas
from google.oauth2.credentials import Credentials
from torch.utils.data import DataLoader

from objds import DataConfig, StorageConfig
from objds.errors import (
    AccessError,
    ConfigError,
    IntegrityError,
    MissingExtraError,
    NotFoundError,
    StoreError,
    UnavailableError,
)
from objds.process import PerProcess
from objds.store import Range
from objds.torch import Dataset
from tests.support.children import forked
from tests.support.clouds import behind_proxy
from tests.support.command import leave_orphans, objds, read_numbers, save, stored_keys
from tests.support.numbered import joined, numbers_in, save_numbered
from tests.support.programs import aws_variables
from tests.support.retries import GAVE_UP, RETRIED, failed_attempts, giving_up_soon
from tests.support.servers import free_ports
from tests.support.stores import open_store, read_stream

DATA = random.Random(0).randbytes(300_000)


@pytest.fixture(params=["azure", "gcs"])
def cloud(request):
    return request.getfixturevalue(f"{request.param}_location")


@pytest.fixture
def front(cloud):
    with behind_proxy(cloud) as proxy:
        open_store(cloud).put("data", [DATA])
        yield proxy


def connection_string(place):
    keys = f"AccountName={place['access_key']};AccountKey={place['secret_key']}"
    return f"DefaultEndpointsProtocol=http;{keys};BlobEndpoint=http://{place['endpoint']};"


def without_keys(place):
    return place | {"access_key": None, "secret_key": None, "session_token": None}


@pytest.mark.parametrize("index", [False, True], ids=["cached", "index"])
def test_an_epoch_in_forked_workers(cloud, index):
    config = save_numbered(cloud, 60, 16)
    save(config, range(60, 70))
    with Dataset(config, index=index) as dataset:
        assert int(dataset[69][0]) == 69
        loader = DataLoader(dataset, 8, shuffle=True, **forked(2))
        assert sorted(joined(numbers_in(loader))) == list(range(70))


@pytest.mark.slow
def test_the_command_copies_between_clouds_and_cleans_up(
    minio, s3_location, azure_location, gcs_location, monkeypatch
):
    # Each cloud's variables, as users set them; the emulator of Google's takes anonymous requests.
    variables = {"AZURE_STORAGE_CONNECTION_STRING": connection_string(azure_location)}
    variables["STORAGE_EMULATOR_HOST"] = f"http://{gcs_location['endpoint']}"
    for name, value in (variables | aws_variables(minio)).items():
        monkeypatch.setenv(name, value)
    original = save_numbered(s3_location, 20, 8)
    azure, google = (DataConfig(**place, dataset_name="numbered") for place in (azure_location, gcs_location))
    back = original.replace(dataset_name="back")
    objds("cp", original.url, azure.url, "--endpoint", minio.url)
    objds("cp", azure.url, google.url.removesuffix("numbered"))
    objds("cp", google.url, back.url, "--to-endpoint", minio.url)
    assert read_numbers(back) == list(range(20))
    for config in (azure, google):
        published = stored_keys(config)
        leave_orphans(config.replace(max_object_size=64), range(8))
        objds("gc", config.url, "--older-than", "0", "--yes")
        assert [key for key in stored_keys(config) if key not in published] == ["commits/0000000002.json"]
        objds("verify", config.url)
        assert "numbered" in objds("ls", config.url.removesuffix("/numbered")).output
        objds("rm", config.url, "--yes")
        assert stored_keys(config) == []


@pytest.mark.slow
def test_every_operation_outlasts_each_fault(front):
    store = open_store(front.location, timeout=20)
    faults = [front.reset, front.lose_reply, front.cut, lambda: front.status(503), lambda: front.status(429)]
    for number, fault in enumerate(faults):
        operations = [
            (lambda: read_stream(store, "data", len(DATA)), DATA),
            (lambda: store.get_ranges([Range("data", 5, 9)] * 2), [DATA[5:14]] * 2),
            (lambda: store.put("more", [b"put"]), None),
            (lambda number=number: store.create(f"new/{number}", b"created"), True),
            (lambda: store.stat("more").size, 3),
            (lambda: store.delete(["more"]), None),
            (lambda: [info.key for info in store.objects("")], ["data"]),
        ]
        for operation, expected in operations:
            rule = fault()
            assert operation() == expected
            assert rule.hits
    front.lose_reply()
    assert not store.create("new/0", b"another")


def test_a_delete_that_is_tried_again_asks_its_condition_again(front):
    store, answers = open_store(front.location), [False, True]
    front.status(503, method="DELETE")
    store.delete_if("data", answers.pop)
    assert answers == [] and store.stat("data")


def test_the_probe_refuses_a_server_that_lets_racing_creates_both_win(gcs_location):
    def ignore_condition(request):
        together.wait()
        request.target = request.target.replace("ifGenerationMatch", "ignored")

    together = threading.Barrier(2, timeout=20)
    with behind_proxy(gcs_location) as proxy, pytest.raises(StoreError, match="single_writer=True"):
        proxy.hook(ignore_condition, method="POST", times=2)
        save_numbered(proxy.location, 1, 1)


def test_another_range_is_never_taken_for_the_range(front):
    def change(request):
        request.headers.update(
            {name: "bytes=1-9" for name in ("range", "x-ms-range") if name in request.headers}
        )

    store = open_store(front.location, timeout=20)
    whole = front.answer(200, DATA[:9])
    assert store.get_ranges([Range("data", 5, 9)]) == [DATA[5:14]] and whole.hits
    if store.kind.scheme == "gs":  # Azure signs the range.
        shifted = front.hook(change)
        assert store.get_ranges([Range("data", 5, 9)]) == [DATA[5:14]] and shifted.hits


@pytest.mark.parametrize("fault", ["away", "stall", "503"])
def test_a_server_that_stays_away_is_an_error_at_the_timeout(front, fault):
    store = open_store(front.location, timeout=0.6)
    open_store(front.location).stat("data")
    {
        "away": front.away,
        "stall": lambda: front.stall(10, times=None),
        "503": lambda: front.status(503, times=None),
    }[fault]()
    with (
        failed_attempts() as failed,
        pytest.raises(UnavailableError, match=r"read \w+://.*/data.*within 0.6 s"),
    ):
        store.get_ranges([Range("data", 0, 99)] * 3)
    assert RETRIED in failed and GAVE_UP in failed


def test_wrong_settings_name_their_cause(cloud, front, monkeypatch):
    with pytest.raises(NotFoundError, match="has no bucket 'no-such-bucket'"):
        list(open_store(cloud, bucket="no-such-bucket").folders())
    for status, match in ((401, "refused the keys"), (403, "lack the rights")):
        front.status(status)
        with pytest.raises(AccessError, match=match) as caught:
            open_store(front.location).get("data", 9)
        assert "hush" not in str(caught.value)
    front.status(401)
    with pytest.raises(AccessError, match=r'no keys were found.*credentials="iam"'):
        open_store(without_keys(front.location)).get("data", 9)
    with pytest.raises(ConfigError, match="credentials= is"):
        open_store(without_keys(cloud), credentials=dict).get("data", 9)
    monkeypatch.setattr("objds.store.outages._FIRST_CONTACT_SECONDS", 0.1)
    with pytest.raises(UnavailableError, match="nothing answers"):
        open_store(cloud, endpoint=f"127.0.0.1:{free_ports(1)[0]}/account").get("data", 9)


def test_a_missing_bucket_is_made(cloud, monkeypatch):
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "lab")
    assert save_numbered(cloud | {"bucket": cloud["prefix"]}, 3, 2).get_length == 3


def test_a_large_object_goes_up_in_parts_side_by_side_and_comes_down_in_pieces(front, monkeypatch):
    monkeypatch.setattr("objds.store.parts._SMALLEST_PART", 1)
    monkeypatch.setattr("objds.store.gcs._MOST_COMPOSED", 4)
    monkeypatch.setattr("objds.store.sdk.store._REQUEST_BYTES", 100_000)
    store, together = open_store(front.location), threading.Barrier(4, timeout=20)
    front.hook(lambda request: together.wait(), times=4)
    front.lose_reply(path="compose|blocklist")
    store.put("large", [DATA[:7], DATA[7:]], part_size=30_000)
    assert store.get("large", len(DATA)) == read_stream(store, "large", len(DATA)) == DATA
    front.status(403, skip=5, times=1)
    with pytest.raises(AccessError):
        store.put("failed", [DATA], part_size=30_000)
    # Five parts had arrived. Only those still under way may land after the tidying, and are left to gc.
    keys = [info.key for info in store.objects("")]
    assert [key for key in keys if not key.endswith(".tmp")] == ["data", "large"] and len(keys) <= 2 + 3


def test_an_object_replaced_between_two_pieces_is_refused(azure_location, monkeypatch):
    monkeypatch.setattr("objds.store.sdk.store._REQUEST_BYTES", 100_000)
    store = open_store(azure_location)
    store.put("data", [DATA])
    pieces = store.stream("data", len(DATA))
    next(pieces)
    store.put("data", [DATA[::-1]])
    with pytest.raises(IntegrityError, match="replaced"):
        list(pieces)


def test_an_upload_damaged_on_the_way_is_never_stored(front):
    front.hook(lambda request: setattr(request, "body", request.body.replace(b"sound", b"wrong")), times=None)
    store = open_store(front.location)
    with giving_up_soon(), pytest.raises(StoreError):
        store.put("key", [b"sound bytes"])
    assert open_store(front.location).stat("key") is None


def test_stores_of_one_process_share_a_client(azure_location):
    with behind_proxy(azure_location) as proxy:
        for store in (open_store(proxy.location), pickle.loads(pickle.dumps(open_store(proxy.location)))):
            assert store.child("a").stat("key") is store.stat("key") is None
        assert proxy.connections == 1


def test_a_store_that_is_opened_after_a_refusal_logs_in_again(gcs_location):
    tokens = ["new", "old"]
    with behind_proxy(without_keys(gcs_location)) as proxy:
        place = proxy.location | {"credentials": lambda: Credentials(tokens.pop())}
        assert open_store(place).stat("key") is None
        proxy.status(403)
        with pytest.raises(AccessError):
            open_store(place).stat("key")
        assert open_store(place).stat("key") is None
    assert [request.headers["authorization"] for request in proxy.log] == ["Bearer old"] * 2 + ["Bearer new"]


def test_azure_keys(azure_location, monkeypatch):
    def works(place, **variables):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(f"AZURE_STORAGE_{name}", value)
            store = StorageConfig(**place).root_store()
        return store.get("key", 9) == b"value" and "sig=" not in f"{store.connection()}"

    open_store(azure_location).put("key", [b"value"])
    bare, key = without_keys(azure_location), azure_location["secret_key"]
    expiry = datetime.now(UTC) + timedelta(hours=1)
    sas = generate_container_sas("account", bare["bucket"], key, permission="rl", expiry=expiry)
    assert works(bare | {"session_token": sas})
    assert works(bare, SAS_TOKEN=f"?{sas}")
    assert works(bare, ACCOUNT="account", KEY=key)
    assert works(bare | {"endpoint": None}, CONNECTION_STRING=connection_string(azure_location))
    assert works(
        bare, CONNECTION_STRING=f"BlobEndpoint=http://{bare['endpoint']};SharedAccessSignature={sas}"
    )
    with pytest.raises(AccessError, match="no keys were found"):
        works(bare, ACCOUNT="another", KEY=key)
    with pytest.raises(AccessError, match=r"Can't write.*lack the rights") as caught:
        open_store(bare, session_token=sas).put("key", [b"other"])
    assert "sig=" not in str(caught.value)
    for wrong in (base64.b64encode(b"hush").decode(), "hush!"):
        with pytest.raises(AccessError, match="access_key= and secret_key=") as caught:
            works(azure_location | {"secret_key": wrong})
        assert "hush" not in str(caught.value)
    with pytest.raises(ConfigError, match="malformed") as caught:
        works(bare, CONNECTION_STRING="hush")


def test_an_azure_account_gives_the_endpoint(monkeypatch):
    with pytest.raises(ConfigError, match="AZURE_STORAGE_ACCOUNT"):
        StorageConfig.from_url("az://data")
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT", "lab")
    assert StorageConfig.from_url("az://data").endpoint == "lab.blob.core.windows.net"
    assert (
        StorageConfig.from_url("az://data", access_key="me", secret_key="k").endpoint
        == "me.blob.core.windows.net"
    )


class SignedIn:
    """A token that Azurite takes: it checks the claims, and no signature."""

    def get_token(self, *scopes, **options):
        now = int(time.time())
        claims = {"aud": "https://storage.azure.com", "iss": "https://sts.windows.net/lab/"}
        parts = {"alg": "none", "typ": "JWT"}, claims | {"iat": now - 60, "nbf": now - 60, "exp": now + 3600}
        encoded = [base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=") for part in parts]
        return AccessToken(".".join([*encoded, ""]), now + 3600)


@pytest.mark.slow
def test_azure_over_tls_with_a_bearer_token(azure_tls, monkeypatch):
    bare = without_keys(azure_tls)
    assert open_store(bare, credentials=SignedIn).create("key", b"value")
    assert open_store(bare, credentials=SignedIn()).get("key", 9) == b"value"
    monkeypatch.setenv("PATH", "")  # No `az`, whose user may be signed in.
    with pytest.raises(AccessError, match=r"nobody is signed in.*az login"):
        open_store(bare).get("key", 9)
    for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(StoreError, match=r"can't be trusted.*ca_file="):
        open_store(azure_tls, ca_file=None).get("key", 9)


def test_google_keys_and_options(gcs_location, monkeypatch):
    with behind_proxy(gcs_location) as proxy:
        bare, key = without_keys(proxy.location), "projects/p/locations/l/keyRings/r/cryptoKeys/k"
        open_store(proxy.location, kms_key=key).put("key", [b"value"])
        assert proxy.log[-1].headers["authorization"] == "Bearer hush-token"
        assert proxy.log[-1].matches("POST", f"kmsKeyName={key}")
        with pytest.raises(ConfigError, match="GOOGLE_CLOUD_PROJECT"):
            open_store(bare, requester_pays=True).get("key", 9)
        monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "lab")
        open_store(bare, credentials=Credentials("given"), requester_pays=True).get("key", 9)
        assert proxy.log[-1].headers["authorization"] == "Bearer given"
        assert proxy.log[-1].matches("GET", "userProject=lab")

        logins = {"refresh_token": "r", "client_id": "i", "client_secret": "hush"}
        expired = partial(Credentials, None, token_uri=f"http://{proxy.endpoint}/token", **logins)
        proxy.answer(200, b'{"access_token": "renewed", "expires_in": 3600}', path="^/token")
        open_store(bare, credentials=expired).get("key", 9)
        assert proxy.log[-1].headers["authorization"] == "Bearer renewed"
        proxy.answer(400, b'{"error": "invalid_grant"}', path="^/token")
        with pytest.raises(AccessError, match=r"invalid_grant.*gcloud auth"):
            open_store(bare, credentials=expired()).get("key", 9)


def test_googles_default_credentials_are_read_from_their_file(tmp_path, monkeypatch):
    def store():  # which makes no request
        return StorageConfig.from_url("gs://data", endpoint="https://127.0.0.1:1").root_store()

    assert store().connection()["keys"] == "none (anonymous)"
    login = {"type": "authorized_user", "refresh_token": "r", "client_id": "i", "client_secret": "s"}
    (path := tmp_path / "application_default_credentials.json").write_text(json.dumps(login))
    monkeypatch.setenv("CLOUDSDK_CONFIG", str(tmp_path))
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "lab")
    monkeypatch.setenv("PATH", "")  # No `gcloud`, which would be asked for the project.
    assert store().connection()["keys"] == f"the file {path}"
    assert store()._credentials()[0].refresh_token == "r"
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "absent.json"))
    with pytest.raises(AccessError, match=r"absent\.json"):
        store().get("key", 9)


@pytest.mark.parametrize(
    ("scheme", "module", "extra"), [("az", "azure.identity", "azure"), ("gs", "google.cloud.storage", "gcs")]
)
def test_a_missing_sdk_names_its_extra(scheme, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(MissingExtraError, match=rf"objds\[{extra}\]"):
        StorageConfig.from_url(f"{scheme}://data")


@pytest.mark.slow
def test_workers_inherit_azures_token(azure_tls, tmp_path, monkeypatch):
    token, calls = SignedIn().get_token(), tmp_path / "calls"
    answer = json.dumps({"accessToken": token.token, "expires_on": token.expires_on})
    (tmp_path / "az").write_text(f"#!/bin/sh\necho >> {calls}\necho '{answer}'\n")
    (tmp_path / "az").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("objds.store.azure._tokens", {})
    monkeypatch.setattr("objds.store.sdk.store._clients", PerProcess())
    store = open_store(without_keys(azure_tls))
    store.put("key", [b"value"])
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(store.get, ("key", 9)) == b"value"
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(store.get, ("key", 9)) == b"value"
    assert calls.read_text() == "\n"


def test_an_archived_blob_is_called_archived(azure_location):
    with behind_proxy(azure_location) as proxy:
        proxy.answer(409, headers=[("x-ms-error-code", "BlobArchived")])
        with pytest.raises(StoreError, match=r"/key is archived.*Restore"):
            open_store(proxy.location).get("key", 9)


@pytest.mark.parametrize("status", [404, 410])
def test_an_upload_whose_session_google_lost_starts_again(gcs_location, status):
    with behind_proxy(gcs_location) as proxy:
        store, data = open_store(proxy.location), DATA * 30
        lost = proxy.answer(status, method="PUT", path="upload_id=")
        store.put("key", [data])
        assert lost.hits == 1 and len(proxy.requests("POST", "uploadType=resumable")) == 2
        assert store.get("key", len(data)) == data
