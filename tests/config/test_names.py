"""A name means what its user plainly meant, or is refused."""

from pathlib import Path

import pytest
from click.testing import CliRunner

from objds import DataConfig, Reader, StorageConfig
from objds.cli import main
from objds.errors import ConfigError

SERVER = "127.0.0.1:9000"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_url_in_a_path_is_still_that_url(tmp_path):
    assert DataConfig.from_url(Path("s3://team/sets") / "a", endpoint=SERVER).url == "s3://team/sets/a"
    assert DataConfig.from_url(str(Path("s3://team/a")), endpoint=SERVER).url == "s3://team/a"
    assert DataConfig.from_url(Path(f"file://{tmp_path}/a")).url == str(tmp_path / "a")
    assert StorageConfig(Path(f"http://{SERVER}")) == StorageConfig(SERVER)


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataConfig.from_url(Path("s3://team/a").absolute()),
        lambda: DataConfig.from_url(" s3://team/a"),
        lambda: DataConfig.from_url("s3:team/a"),
        lambda: DataConfig.from_url(Path(f"http://{SERVER}/team/a")),
        lambda: DataConfig.from_url(f"{SERVER}/team/a"),
        lambda: DataConfig.from_url("team/a", endpoint=SERVER),
        lambda: DataConfig.from_url("team/a", access_key="a", secret_key="b"),
        lambda: DataConfig.from_url("a", bucket="team"),
        lambda: DataConfig(dataset_name="s3://team/a"),
        lambda: StorageConfig.from_url("team", endpoint=SERVER),
        lambda: StorageConfig(Path("s3://team")),
        lambda: StorageConfig(SERVER, prefix="s3://team/sets"),
        lambda: Reader(DataConfig.from_url("./a"), cache_folder_path="s3://team/cache"),
    ],
)
def test_a_bucket_is_never_taken_for_a_folder(make):
    with pytest.raises(ConfigError, match=r"URL|s3://|from_url"):
        make()


def test_a_folder_that_is_plainly_one_takes_a_servers_settings(tmp_path):
    for folder in ("./team/a", Path("team/a"), tmp_path / "team/a"):
        assert DataConfig.from_url(folder, endpoint=SERVER).url == str(tmp_path / "team/a")
    (tmp_path / "s3:").mkdir()
    assert DataConfig.from_url("./s3:/team/a").url == str(tmp_path / "s3:/team/a")


def test_the_command_refuses_a_profile_for_a_bare_name():
    result = CliRunner().invoke(main, ["info", "team/a", "--profile", "lab"])
    assert result.exit_code == 1 and "s3://bucket/prefix/name" in result.output
