import json
import pickle
from hashlib import sha256
from pathlib import Path

import pytest

from objds import DataConfig, DataSaver, ObjdsWarning, Reader, StorageConfig
from objds.errors import AccessError, ConfigError, NotFoundError, SchemaError, StoreError
from tests.support.numbered import save_numbered


@pytest.mark.parametrize(
    ("endpoint", "secure", "expected"),
    [
        ("127.0.0.1:9000", None, False),
        ("host:443", None, True),
        ("host", None, True),
        ("host", False, False),
        ("host:9000", True, True),
        ("http://host/", True, False),
        ("https://host:9000", False, True),
    ],
)
def test_the_scheme_decides_tls_then_secure_then_the_port(endpoint, secure, expected):
    assert StorageConfig(endpoint, secure=secure).secure is expected


@pytest.mark.parametrize("endpoint", ["./x", "~/x", "/nas/x", Path("x"), "file:///nas/x"])
def test_folders_are_made_absolute(endpoint):
    config = StorageConfig(endpoint)
    assert config.bucket is None
    assert Path(config.endpoint).is_absolute() and config.endpoint.endswith("x")


def test_without_an_endpoint_a_folder_is_used(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    assert Path(save_numbered({}, 3, 3).url) == tmp_path / "objds/numbered"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"endpoint": "s3.amazonaws.com"}, "pass bucket="),
        ({"endpoint": "data/sets"}, "start a folder with"),
        ({"endpoint": "http://me:hunter2@host"}, "can't hold a user"),
        ({"access_key": "a"}, "both"),
        ({"access_key": "a", "secret_key": "hunter2\n"}, "one line"),
        ({"bucket": "my bucket"}, "can't name a bucket"),
        ({"scheme": "abfs"}, "scheme is one of"),
        ({"scheme": "az"}, "pass bucket="),
        ({"scheme": "az", "bucket": "Big_Bucket"}, "lower-case"),
        ({"scheme": "az", "bucket": "data", "kms_key": "k"}, "kms_key= doesn't apply to az://"),
        ({"scheme": "gs", "bucket": "data", "access_key": "a", "secret_key": "hunter2"}, "doesn't apply"),
        ({"endpoint": "host:1/account"}, "is not 'host:port'"),
        ({"addressing": "host"}, "addressing is"),
        ({"requester_pays": "false"}, "True or False"),
        ({"kms_key": "key\r\nX: y"}, "one line"),
        ({"prefix": "a/../b"}, "can't hold"),
        ({"dataset_name": ""}, "dataset_name is required"),
        ({"additional": {"a": float("nan")}}, "JSON"),
        ({"compressor": {"complib": "zip"}}, "Unknown complib"),
        ({"compressor": {"complevel": 10}}, "0 to 9"),
        ({"max_object_size": 0}, "max_object_size"),
    ],
)
def test_bad_settings_are_refused_without_showing_secrets(settings, cause):
    with pytest.raises(ConfigError, match=cause) as error:
        DataConfig(**{"endpoint": "host:1", "dataset_name": "d", **settings})
    assert "hunter2" not in str(error.value)


def test_lzo_warns_and_zlib_is_recorded(folder_location):
    with pytest.warns(ObjdsWarning, match="lzo"):
        save_numbered(folder_location, 5, 5, compressor={"complib": "lzo", "complevel": 3})
    assert StorageConfig(**folder_location).get_datasets()[0]["compressor"] == {
        "complib": "zlib",
        "complevel": 3,
    }


def test_json_round_trip_holds_no_secret_unless_asked(tmp_path):
    keys = {"access_key": "ACCESS", "secret_key": "SECRET", "session_token": "TOKEN"}
    config = DataConfig(
        "host:1", **keys, dataset_name="é", additional={"a": (1, 2)}, attributes=("s", "string", 2, 5)
    )
    path = tmp_path / "config.json"
    config.to_json_file(path)
    assert not any(secret in path.read_text() + repr(config) for secret in keys.values())
    assert DataConfig.from_json_file(path, **keys) == config == pickle.loads(pickle.dumps(config))
    config.to_json_file(path, include_secrets=True)
    assert DataConfig.from_json_file(path) == config
    assert path.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(encoding, tmp_path):
    (tmp_path / "c.json").write_text('{\r\n"endpoint": "h:1",\r\n"dataset_name": "é"}\r\n', encoding)
    assert DataConfig.from_json_file(tmp_path / "c.json").dataset_name == "é"


@pytest.mark.parametrize(
    ("text", "cause"), [("{", "line 1"), ("[]", "one JSON object"), ('{"bukket": 1}', "bukket")]
)
def test_a_bad_json_file_names_the_cause(text, cause, tmp_path):
    (tmp_path / "c.json").write_text(text)
    with pytest.raises(ConfigError, match=cause):
        DataConfig.from_json_file(tmp_path / "c.json")


def test_name_and_additional_give_the_folder():
    config = DataConfig("host:1", prefix="p", dataset_name="../a@b c", additional={"z": 1, "a": "x"})
    digest = sha256(json.dumps({"a": "x", "z": 1}, separators=(",", ":")).encode()).hexdigest()[:16]
    assert config.url == f"s3://objds/p/%2E.%2Fa%40b%20c@{digest}"


def test_datasets_are_listed_and_open_by_url(location):
    name = "a/b @ é?"
    config = save_numbered(location, 7, 4, name=name, additional={"mode": "train"})
    save_numbered(location, 2, 4, name=name)
    plain, train = StorageConfig(**location).get_datasets()
    assert (plain["dataset_name"], plain["additional"], train["additional"]) == (name, {}, {"mode": "train"})
    assert train["attributes"][1] == {"name": "payload", "type": "uint8", "shape": [8], "itemsize": 0}
    by_url = DataConfig.from_url(
        train["url"], **{k: v for k, v in location.items() if k not in ("bucket", "prefix")}
    )
    with DataSaver(by_url) as saver:
        saver(Reader(by_url)[:1])
    assert config.get_length == 8
    assert StorageConfig(**location).get_datasets()[1]["additional"] == {"mode": "train"}


def test_a_missing_dataset_has_no_rows_and_lists_near_names(location):
    save_numbered(location, 1, 1, name="mnist", additional={"mode": "train"})
    config = DataConfig(**location, dataset_name="MNIST")
    assert config.get_length == 0
    with pytest.raises(NotFoundError, match=r"Near it: 'mnist' with additional=\{'mode': 'train'\}"):
        Reader(config)


@pytest.mark.parametrize("use", [Reader, DataSaver])
def test_other_attributes_are_an_error_that_shows_both(use, folder_location):
    config = save_numbered(folder_location, 1, 1).replace(attributes=("number", "int32", ()))
    with pytest.raises(SchemaError, match=r"(?s)declared: .*int32.*stored: .*int64"):
        use(config)


def test_the_bucket_is_created(s3_location):
    assert save_numbered(s3_location | {"bucket": "made-by-the-saver"}, 3, 2).get_length == 3


def test_rights_to_one_prefix_or_to_read_are_enough(minio, s3_location):
    def as_user(**rights):
        user = minio.add_user(prefix=s3_location["prefix"], **rights)
        return s3_location | {name: user[name] for name in ("access_key", "secret_key")}

    save_numbered(as_user(), 6, 4)
    config = DataConfig(**as_user(read_only=True), dataset_name="numbered")
    assert [int(Reader(config, index=index)[5]["number"]) for index in (False, True)] == [5, 5]
    with pytest.raises(AccessError):
        DataSaver(config)


@pytest.mark.parametrize(
    "url", [None, "", "file://./data/x", "file://data/x", "s3://key:top/secret@bucket/x"]
)
def test_a_url_that_would_lead_elsewhere_is_refused_without_showing_keys(url):
    with pytest.raises(ConfigError) as refusal:
        DataConfig.from_url(url)
    assert "top" not in str(refusal.value)


def test_a_file_url_keeps_all_of_its_path():
    assert DataConfig.from_url("file:///data/run#2/a%20b").url == "/data/run#2/a b"


@pytest.mark.parametrize("keywords", [{"dataset_name": "other"}, {"bucket": "other"}, {"prefix": "other"}])
def test_keywords_that_contradict_a_url_are_refused(keywords):
    with pytest.raises(ConfigError, match="other"):
        DataConfig.from_url("s3://team/x", endpoint="127.0.0.1:9000", **keywords)


def test_a_name_given_with_a_json_file_replaces_the_folder_in_it(tmp_path):
    DataConfig.from_url(tmp_path / "a@0123456789abcdef").to_json_file(tmp_path / "c.json")
    assert DataConfig.from_json_file(tmp_path / "c.json", dataset_name="b").url == str(tmp_path / "b")


def test_a_new_endpoint_never_turns_tls_off_by_itself(tmp_path):
    secure = StorageConfig("a:9000", secure=True)
    assert secure.replace(endpoint="b:9000").secure
    assert not secure.replace(endpoint="http://b:9000").secure
    StorageConfig("a:9000").to_json_file(tmp_path / "c.json")
    assert StorageConfig.from_json_file(tmp_path / "c.json", endpoint="b").secure


def test_new_keys_drop_the_old_session_token():
    config = StorageConfig("a:9000", "key", "secret", session_token="token")
    assert config.replace(prefix="p").session_token == "token"
    assert config.replace(access_key="new", secret_key="new").session_token is None


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"dataset_name": "a", "dataset_name": "b"}', "'dataset_name' twice"),
        ('{"dataset_name": "a", "storage": 1}', "no setting named"),
        ('{"dataset_name": "a", "ca_file": 1}', "ca_file"),
    ],
)
def test_a_json_file_that_was_edited_wrongly_is_refused(tmp_path, text, cause):
    (tmp_path / "c.json").write_text(text)
    with pytest.raises(ConfigError, match=cause):
        DataConfig.from_json_file(tmp_path / "c.json")


def test_a_json_file_that_cannot_be_written_is_named(tmp_path):
    with pytest.raises(StoreError, match="absent"):
        StorageConfig(tmp_path).to_json_file(tmp_path / "absent/c.json")


def test_keys_of_additional_that_json_would_merge_are_refused():
    with pytest.raises(ConfigError, match="twice"):
        DataConfig("./x", dataset_name="a", additional={1: "a", "1": "b"})


@pytest.mark.parametrize(
    ("url", "endpoint"),
    [
        ("s3://Old_Bucket/p/d", "host:1"),
        ("s3://tenant:bucket/p/d@0123456789abcdef", "host:1"),
        ("az://container/p/d", "https://account.blob.core.windows.net"),
        ("az://container/d", "http://127.0.0.1:1/devstoreaccount1"),
        ("gs://my_bucket/p/d", "http://127.0.0.1:1"),
    ],
)
def test_a_url_of_each_scheme_survives_a_path_a_file_and_a_pickle(url, endpoint, tmp_path):
    config = DataConfig.from_url(Path(url), endpoint=endpoint, credentials="anonymous")
    config.to_json_file(tmp_path / "c.json")
    copies = (
        DataConfig.from_json_file(tmp_path / "c.json"),
        pickle.loads(pickle.dumps(config)),
        config.replace(),
    )
    assert [(copy.url, copy) for copy in copies] == [(url, config)] * 3


def test_keys_go_only_to_a_location_of_their_own_kind():
    config = DataConfig("host:1", "key", "secret", dataset_name="d", prefix="p")
    same, other = config.beside("s3://source/q"), config.beside("gs://source/q")
    assert (same.endpoint, same.bucket, same.prefix, same.access_key) == ("host:1", "source", "q", "key")
    assert (other.endpoint, other.access_key) == ("storage.googleapis.com", None)
