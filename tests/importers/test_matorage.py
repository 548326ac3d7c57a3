"""matorage_data/ was written by the real package: see make_matorage_data.py."""

import json
import secrets
import shutil
from pathlib import Path

import numpy as np
import pytest

from objds import DataConfig, Reader, StorageConfig, import_data
from objds.errors import ConfigError, DataError, NotFoundError, ObjdsWarning
from tests.importers.helpers import assert_same, stored_file, stored_json

(SOURCE,) = (Path(__file__).parent / "matorage_data").iterdir()


def check(config):
    found = Reader(config)[:]
    number = found["target"].reshape(-1)
    # Each saver's rows stay in order, and the savers come in the order of their random names.
    assert number.tolist() in (list(range(10)), [7, 8, 9, *range(7)])
    expected = {
        "image": (number[:, None, None] + np.arange(6).reshape(2, 3)).astype("uint8"),
        "target": number[:, None].astype("int64"),
        "weight": (number[:, None] / [2, 4]).astype("float32"),
        "even": number[:, None] % 2 == 0,
        "word": np.array([[f"w{one}"] for one in number], "S4"),
    }
    assert list(found) == list(expected)
    assert_same(found, expected)
    assert stored_file(config, "vocab") == b"cat\ndog\n"
    (described,) = stored_json(config, "import.json")["sources"].values()
    assert (described["dataset_name"], described["additional"]) == ("tiny", {"mode": "train"})


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(SOURCE, tmp_path / "copy")


@pytest.mark.parametrize("named", [None, "matorage"])
def test_from_a_folder(config, named):
    import_data(SOURCE, config, format=named)
    check(config)


def upload_matorage(minio):
    bucket, client = f"dataset{secrets.token_hex(16)}", minio.client
    client.make_bucket(bucket_name=bucket)
    for path in filter(Path.is_file, SOURCE.rglob("*")):
        client.fput_object(
            bucket_name=bucket, object_name=path.relative_to(SOURCE).as_posix(), file_path=str(path)
        )
    return bucket


def test_from_a_bucket(minio, s3_location, config):
    bucket = upload_matorage(minio)
    same_server = DataConfig(**s3_location, dataset_name="moved")
    import_data(f"s3://{bucket}", same_server, format="matorage")
    check(same_server)
    import_data(StorageConfig(**{**s3_location, "bucket": bucket, "prefix": ""}), config)
    check(config)


def test_shards_listed_twice_come_once_and_unlisted_ones_are_counted(copy, config):
    shutil.copy(next(copy.glob("metadata/*")), copy / "metadata" / "z.json")
    shutil.copy(next(copy.glob("*.h5")), copy / "unfinished.h5")
    with pytest.warns(ObjdsWarning, match="Skipped 1 stray.*unfinished.h5"):
        import_data(copy, config)
    check(config)


@pytest.mark.filterwarnings("ignore:Skipped 1 stray")
def test_damage_is_refused(copy, refused):
    path = next(copy.glob("metadata/*"))
    metadata = json.loads(path.read_text())
    shard = next(iter(metadata["indexer"].values()))
    for change, kind, pattern in [
        ({"length": 2}, DataError, "the metadata says"),
        ({"name": "gone.h5"}, NotFoundError, "gone.h5 is listed in the metadata, but is missing"),
        ({"name": "../outside.h5"}, ConfigError, "can't name a stored object"),
    ]:
        shard.update(change)
        path.write_text(json.dumps(metadata))
        refused(kind, pattern, copy)
    for path in copy.glob("metadata/*"):
        path.write_text("")
    refused(DataError, "Can't read .*metadata.*json", copy)


def test_the_folder_above_is_refused_with_the_names(refused):
    refused(ConfigError, SOURCE.name, SOURCE.parent)
    refused(NotFoundError, "no matorage dataset", SOURCE.parent, format="matorage")
