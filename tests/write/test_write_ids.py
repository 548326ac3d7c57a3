"""A write that its id makes void says so."""

import warnings

import pytest

import objds
from objds.errors import ObjdsWarning


def save(config, number):
    with objds.DataSaver(config, write_id="job") as saver:
        saver.append({"n": number})


def ingest(config, number):
    objds.ingest(lambda n: {"n": n}, [number], config, write_id="job")


@pytest.fixture
def config(folder_location):
    return objds.DataConfig(**folder_location, dataset_name="d", attributes=[("n", "int64", ())])


@pytest.mark.parametrize("write", [save, ingest])
def test_only_the_second_write_warns_and_at_the_callers_line(config, write):
    with warnings.catch_warnings(action="error", category=ObjdsWarning):
        write(config, 1)
    with pytest.warns(ObjdsWarning, match="'job' is already published, as version 1") as caught:
        write(config, 2)
    assert [one.filename for one in caught] == [__file__]
    assert objds.Reader(config)[:]["n"].tolist() == [1]


def test_a_saver_that_another_overtook_warns(config):
    late = objds.DataSaver(config, write_id="job")
    late.append({"n": 2})
    save(config, 1)
    with pytest.warns(ObjdsWarning, match="already published"):
        late.disconnect()
    assert objds.Reader(config)[:]["n"].tolist() == [1]
