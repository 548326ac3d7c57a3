import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import objds
from objds import DataAttribute, DataConfig, DataSaver, Reader
from objds.errors import DataError
from objds.importers import export_data
from objds.torch import DataLoader, Dataset, Windows

TIMES = np.array(["2019-12-31T23:59:59.000000001", "NaT", "2020-01-01", "2020-03-01"], "M8[ns]")


@pytest.fixture
def config(tmp_path):
    attributes = [("time", "datetime64"), ("days", "datetime64[D]", 2), ("some", "datetime64[s]", [None])]
    config = DataConfig(tmp_path, dataset_name="times", attributes=attributes, compressor={"complib": "zlib"})
    with DataSaver(config) as saver:
        days = np.stack([TIMES, TIMES[::-1]], 1).astype("M8[D]")
        saver({"time": pd.Series(TIMES), "days": days, "some": [TIMES[2:n] for n in range(1, 5)]})
    return config


@pytest.mark.parametrize("index", [False, True])
def test_times_come_back(config, index):
    reader = Reader(config, index=index)
    np.testing.assert_array_equal(reader[:]["time"], TIMES, strict=True)
    np.testing.assert_array_equal(reader[3]["some"], TIMES[2:].astype("M8[s]"), strict=True)
    np.testing.assert_array_equal(reader.between("2020-01", "2020-02").coords["time"], TIMES[2:3])
    assert len(reader.between(None, "2019-12-31T23:59:59.000000000")) == 0
    assert len(reader.filter(lambda rows: rows["time"] == TIMES[2])) == 1
    assert b'"datetimes"' in config.history().commits[-1].raw


def test_torch_gets_their_counts(config):
    dataset = Dataset(config, columns=["time", "days"])
    times, days = next(iter(DataLoader(dataset, 4)))
    assert times.tolist() == TIMES.view("i8").tolist() and days[2, 0] == 18262
    assert Windows(dataset, {"time": (0, 2)})[2][0].tolist() == TIMES[2:].view("i8").tolist()


def test_the_saver_takes_dates_and_refuses_what_would_change(tmp_path):
    assert DataAttribute("t", TIMES.dtype).type == "datetime64"
    config = DataConfig(tmp_path, dataset_name="t", attributes=("t", "datetime64[s]"))
    zone = datetime.timezone(datetime.timedelta(hours=2))
    given = ["2020-01-02", datetime.datetime(2020, 1, 2, 2, tzinfo=zone), datetime.date(2020, 1, 2)]
    with DataSaver(config) as saver:
        saver({"t": [*given, pd.Timestamp("2020-01-02T02:00+02:00")]})
        saver.append({"t": np.datetime64("2020-01-02")})
        for wrong in (TIMES, [1577923200], ["soon"], [None]):
            with pytest.raises(DataError, match=r"unchanged|not times|not a time"):
                saver({"t": wrong})
    assert Reader(config)[:]["t"].astype(str).tolist() == ["2020-01-02T00:00:00"] * 5
    finer = config.replace(attributes=("t", "datetime64"))
    with pytest.raises(DataError, match="9999"), DataSaver(finer, refresh=True) as saver:
        saver({"t": ["9999-01-01"]})


@pytest.mark.parametrize("ending", ["h5", "npz", "parquet", "jsonl"])
def test_they_are_exported(config, tmp_path, ending):
    export_data(config, path := tmp_path / f"a.{ending}")
    if ending == "jsonl":
        assert '"time":null,"days":[null,"2020-01-01"]' in path.read_text()
    elif ending == "parquet":
        np.testing.assert_array_equal(pd.read_parquet(path)["time"], TIMES)
    else:
        objds.import_data(path, again := config.replace(dataset_name="again", attributes=None))
        np.testing.assert_array_equal(Reader(again)[:]["time"], TIMES, strict=True)


def test_parquet_gives_them_back_when_asked(config, tmp_path):
    export_data(config, path := tmp_path / "a.parquet")
    again = config.replace(dataset_name="again", attributes=None)
    types = {one.name: one.type for one in config.attributes}
    objds.import_data(path, again, types=types)
    objds.import_data(path, again, again=True)
    for at in range(8):
        for name, expected in Reader(config)[at % 4].items():
            np.testing.assert_array_equal(Reader(again)[at][name], expected, strict=True)


@pytest.mark.parametrize("add", [objds.import_data, objds.link])
def test_imported_counts_keep_their_unit(tmp_path, add):
    np.save(tmp_path / "t.npy", TIMES.astype("M8[s]"))
    np.save(tmp_path / "n.npy", np.arange(4))
    config = DataConfig(tmp_path, dataset_name="d")
    with pytest.raises(DataError, match=r"no timestamps.*without --type"):
        add(tmp_path / "n.npy", config, types={"n": "datetime64[ms]"})
    add(tmp_path / "t.npy", config, types={"t": "datetime64[ms]"})
    np.testing.assert_array_equal(Reader(config)[:]["t"], TIMES.astype("M8[s]").astype("M8[ms]"), strict=True)


def test_they_are_shown_and_edited(config):
    with objds.DataEditor(config) as editor:
        editor.update([1], {"time": ["2020-02-02"]})
    reader = Reader(config.replace(attributes=None))
    assert pa.table(reader)["time"][1].as_py() == datetime.datetime(2020, 2, 2)
    assert "2020-02-02" in reader.show()._repr_html_() and reader.describe()["rows"] == 4
