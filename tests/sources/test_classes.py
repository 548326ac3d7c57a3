import json

import pytest

from objds import DataConfig, DataSaver, Reader
from objds.errors import ConfigError, DataError


@pytest.fixture
def saved(tmp_path, location):
    def save(classes):
        config = DataConfig(**location, dataset_name="a", attributes=[("fine", "int8"), ("coarse", "int8")])
        (tmp_path / "names").write_text(json.dumps(classes))
        with DataSaver(config, refresh=True) as saver:
            saver.append({"fine": 1, "coarse": 0})
            if classes is not None:
                saver({"classes.json": tmp_path / "names"}, filetype=True)
        return config

    return save


def test_classes_name_the_labels(saved):
    assert Reader(saved(None)).classes == []
    assert Reader(saved(["cat", "dog"]), index=True).select([0]).classes == ["cat", "dog"]
    config = saved({"fine": ["cat", "dog"], "coarse": ["pet"]})
    assert Reader(config, columns=["coarse"]).classes == ["pet"]
    with pytest.raises(ConfigError, match="columns="):
        _ = Reader(config).classes
    with pytest.raises(DataError, match="get_filetype_from_key"):
        _ = Reader(saved({"cat": 0})).classes
