import pytest

from objds import DataConfig


@pytest.fixture
def config(location):
    return DataConfig(**location, dataset_name="log")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "log"
