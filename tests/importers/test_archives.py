"""Archives of netCDF files, --sel, coordinates and times, against xarray."""

import datetime

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from click.testing import CliRunner

from objds import Reader, import_data, link
from objds.cli import main
from objds.errors import ConfigError, DataError, SchemaError
from objds.torch import Dataset, Windows
from tests.importers.helpers import noted
from tests.importers.netcdf_files import assert_as_xarray, both_ways, weather

pytestmark = pytest.mark.usefixtures("small_batches")

DATA = weather()
SELECTIONS = {
    "list": {"level": [850, 50, 250]},
    "one": {"level": 500, "lon": [0, 315]},
    "box": {"lat": slice(30.1, -20), "lon": slice(40, None, 3), "time": slice("2019-12-31", "2020-01-05")},
    "open": {"lat": slice(0, None), "time": slice("2020", None)},
}


@pytest.fixture
def config(config, tmp_path):
    return config.replace(allow_sources=[tmp_path], max_object_size=4000)


@pytest.fixture
def save(tmp_path):
    def run(name, data, **encoding):
        (path := tmp_path / "in" / f"{name}.nc").parent.mkdir(exist_ok=True)
        data.to_netcdf(path, encoding={name: encoding[name] for name in encoding if name in data})
        return path

    return run


@pytest.fixture
def archive(save, tmp_path):
    """The variables' files end at different times."""
    for year in ("2019", "2020"):
        save(f"t_{year}", DATA[["t"]].sel(time=year), t={"zlib": True, "chunksizes": (3, 2, 4, 3)})
    for number, start in enumerate((10, 0, 5)):
        save(f"z_{number}", DATA[["z"]].isel(time=slice(start, start + 5)))
    save("land", DATA[["land"]].transpose("lon", "lat"))
    return tmp_path / "in"


@both_ways
def test_variables_are_joined_by_time(archive, save, config, take):
    assert noted(take(archive, config), "joined by their times")
    assert_as_xarray(config, DATA)
    later = weather("2020-01-09", 3)
    save("t_later", later[["t"]]), save("z_later", later[["z"]])
    assert take(archive, config).rows == 3
    assert_as_xarray(config, weather(steps=15))
    assert len(Windows(Dataset(config), {"t": (0, 2)})) == 14


@both_ways
@pytest.mark.parametrize("sel", SELECTIONS.values(), ids=SELECTIONS)
def test_sel_is_that_of_xarray(archive, config, take, sel):
    take(archive, config, sel=sel)
    for index in (False, True):
        assert_as_xarray(config, DATA.sel(sel), index=index)


def test_a_link_fetches_only_the_selected_chunks(save, config):
    path = save("a", DATA, t={"chunksizes": (1, 1, 6, 8)})
    link(path, config, select="t", sel={"level": [50, 850]}, workers=1)
    shards = config.history().commits[-1].change.shards
    assert sum(one.link.size for one in shards) == DATA["t"].nbytes * 2 // 5
    assert Reader(config).coords["level"].tolist() == [50, 850]


def test_the_command_takes_sel(archive, config):
    sel = ["--sel", "level=500,850", "--sel", "time=2019-12-30..2020-01-02", "--sel", "lat=30.1"]
    result = CliRunner().invoke(main, ["import", str(archive), config.url, *sel], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    same = {"level": [500, 850], "time": slice("2019-12-30", "2020-01-02"), "lat": 30.1}
    assert_as_xarray(config, DATA.sel(same))
    assert not import_data(archive, config, sel=same).published
    import_data(archive, config, sel=same | {"time": slice("2020-01-03", None)})
    assert_as_xarray(config, DATA.sel(same | {"time": slice("2019-12-30", None)}))


def test_what_sel_cant_take_is_refused(archive, config, refused):
    refused(ConfigError, "'height' names no dimension", archive, sel={"height": 2})
    refused(ConfigError, "700, which is nowhere in 'level'.*850", archive, sel={"level": [500, 700]})
    refused(ConfigError, "Give the ends in that order", archive, sel={"lat": slice(-20, 20)})
    refused(ConfigError, "no rows to take", archive, sel={"time": "1999"})
    days = {"time": ["2020-01-02", "2020-01-04"]}
    with pytest.raises(DataError, match=r"not neighbours.*import it"):
        link(archive, config, sel=days)
    import_data(archive, config, sel=days)
    assert_as_xarray(config, DATA.sel(days))


@both_ways
def test_select_passes_over_the_other_variables_files(archive, config, take):
    take(archive, config, select=["t", "time"])
    assert_as_xarray(config, DATA[["t"]])
    take(archive, config, select="z", refresh=True)
    np.testing.assert_array_equal(Reader(config)[:]["z"], DATA["z"])


def test_a_static_field_may_have_one_time_or_lie_in_each_file(save, config, tmp_path):
    save("t", DATA[["t"]]), save("orography", DATA[["z"]].isel(time=[0]))
    import_data(tmp_path / "in", config)
    assert_as_xarray(config, DATA[["t"]].assign(z=DATA["z"].isel(time=0, drop=True)))
    import_data([save("a", DATA.isel(time=[0])), save("b", DATA.isel(time=[1]))], config, refresh=True)
    assert_as_xarray(config, DATA.isel(time=[0, 1]))
    with pytest.raises(SchemaError, match="--skip land"):
        import_data(save("c", DATA.isel(time=[2]).assign(land=~DATA["land"])), config)


def test_what_cant_be_joined_is_refused(save, refused):
    t, z = save("t", DATA[["t"]]), save("z", DATA[["z"]])
    short = save("short", DATA[["z"]].isel(time=slice(8)))
    refused(DataError, "No file has 'z' for the times of .*from row 8", [t, short])
    refused(
        DataError, "lacks times that others have", [t, save("thin", DATA[["z"]].isel(time=slice(0, None, 2)))]
    )
    refused(DataError, "both have 'z' for the same times", [t, z, save("other", -DATA[["z"]])])
    series = DATA[["z"]].isel(lat=0, lon=0, drop=True)
    first, rest = series.isel(time=[0]).assign(more=("time", [1])), series.isel(time=slice(1, None))
    refused(DataError, "No file has 'more'", [save("first", first), save("rest", rest)])
    flipped = save("flipped", DATA[["z"]].isel(lat=slice(None, None, -1)))
    refused(SchemaError, "The numbers in 'lat'", [t, flipped])
    refused(SchemaError, "--sel lat=A,B", [t, flipped], select=["t", "z"])


@pytest.mark.parametrize("dimension", ["level", "time"])
def test_files_of_one_level_or_one_time_each_are_not_stacked_as_rows(save, config, refused, dimension):
    data = DATA[["t"]].isel({dimension: [0, 1]})
    files = [save(f"t{at}", data.isel({dimension: at})) for at in range(2)]
    refused(DataError, f"'t' for one '{dimension}' each", files, select=["t"])
    import_data(xr.concat(map(xr.load_dataset, files), dimension), config)
    reader = Reader(config)
    np.testing.assert_array_equal(reader[:]["t"], data["t"].transpose("time", *reader.dims["t"]))


@both_ways
def test_rows_run_along_a_time_that_comes_after_space(save, config, take):
    data = DATA[["t"]].transpose("lat", "lon", "level", "time")
    take([save(year, data.sel(time=year)) for year in ("2019", "2020")], config)
    np.testing.assert_array_equal(Reader(config)[:]["t"], data["t"].transpose("time", ...))


@pytest.mark.parametrize("calendar", ["standard", "noleap", "360_day"])
@pytest.mark.parametrize("dtype", ["int32", "float64"])
def test_between_is_a_slice_of_xarray(save, config, calendar, dtype):
    data = weather("2019-11-29", 300, "8h", calendar=calendar)[["z"]]
    units = "hours since 1900-01-01" if dtype == "int32" else "days since 1850-01-01 01:00"
    import_data(save("a", data, time={"units": units, "dtype": dtype}), config)
    reader = Reader(config)
    for first, last in [("2019-12", "2020-02"), ("2020", None), (None, "2019-12-01T08"), ("2020-02-28",) * 2]:
        expected = data.sel(time=slice(first, last))["z"]
        np.testing.assert_array_equal(reader.between(first, last)[:]["z"], expected)
    assert ("time" in reader.coords) == (calendar == "standard")
    if calendar == "360_day":
        assert len(reader.between("2020-02-30", "2020-02-30")) == 3
    else:
        with pytest.raises(ConfigError, match="'2020-02-30' is no date"):
            reader.between("2020-02-30", None)


def test_between_takes_the_times_of_tables(config):
    times = pd.to_datetime(["2020-01-31 23:59:59", None, "2020-02-01 00:00:00"], utc=True)
    import_data(pd.DataFrame({"seen": times, "n": [0, 1, 2]}), config, mask="seen")
    reader = Reader(config)
    assert reader.between(None, "2020-01")[:]["n"].tolist() == [0]
    assert reader.between(datetime.date(2020, 2, 1), np.datetime64("2021"))[:]["n"].tolist() == [2]


@pytest.mark.parametrize("calendar", ["standard", "noleap"])
def test_an_xarray_dataset_is_a_source(config, calendar):
    data = weather(calendar=calendar).assign(name=("time", np.array(list("abcdefghijkl"), object)))
    import_data([data.isel(time=slice(6, None)), data.isel(time=slice(6))], config, sel={"level": [50, 500]})
    reader = Reader(config)
    assert reader.between("2020", None)[0]["name"] == "e"
    if calendar == "standard":
        assert_as_xarray(config, data.sel(level=[50, 500]))
        np.testing.assert_array_equal(reader[:]["time"], data["time"])


def test_what_xarray_has_unpacked_is_not_masked_again(save, config):
    data = xr.Dataset({"t": ("n", [280.0, 290.0], {"valid_range": np.int16([-100, 100])})})
    path = save("a", data, t={"dtype": "i2", "scale_factor": 0.5, "add_offset": 280, "_FillValue": -999})
    with xr.open_dataset(path) as opened:
        import_data(opened, config)
    assert Reader(config)[:]["t"].tolist() == [280, 290]
