"""Files that netCDF4 and xarray write, imported and linked, against what those libraries read."""

from itertools import permutations, product

import cftime
import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr

from objds import Reader, import_data
from objds.cf_units import shift_between, spelled
from objds.errors import DataError
from tests.importers.helpers import noted, stored_json
from tests.importers.netcdf_files import both_ways, write_days

pytestmark = pytest.mark.usefixtures("small_batches")

NUMBERS = ["i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8"]
FIELD = xr.DataArray(np.arange(4 * 3 * 3.0).reshape(4, 3, 3), dims=("time", "lat", "lon"))


@pytest.fixture
def config(config, tmp_path):
    return config.replace(allow_sources=[tmp_path])


def decoded_times(config, name):
    meaning = stored_json(config, "import.json")["meanings"][name]
    values = Reader(config)[:][name]
    stored = xr.Dataset(
        {name: ([f"d{axis}" for axis in range(values.ndim)], values, {"units": meaning["units"]})}
    )
    return xr.decode_cf(stored)[name].values


@both_ways
def test_numbers_are_those_of_netcdf4(tmp_path, config, take):
    packings = [{}, {"scale_factor": 0.5, "add_offset": 273.0}, {"scale_factor": np.float32(0.25)}]
    gaps = ["default", "unfilled", "_FillValue", "missing_value", "valid_range", "valid_max"]
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w") as file:
        file.createDimension("n", None)
        for number, (code, packing, gap) in enumerate(product(NUMBERS, packings, gaps)):
            fill = {"unfilled": False, "_FillValue": 99}.get(gap)
            variable = file.createVariable(
                f"{code}_{gap}_{number}", code, "n", fill_value=fill, zlib=number % 2
            )
            variable.set_auto_maskandscale(False)
            variable[:] = [1, netCDF4.default_fillvals[code] if gap in ("default", "unfilled") else 99, 20]
            told = {
                "missing_value": np.array(99, code),
                "valid_range": np.int32([0, 50]),
                "valid_max": np.array(50, code),
            }
            variable.setncatts(packing | ({gap: told[gap]} if gap in told else {}))
    with netCDF4.Dataset(path) as file:
        expected = {
            name: variable[:].astype(float).filled(np.nan) for name, variable in file.variables.items()
        }
    take(path, config, types={"*": "float64"})
    found = Reader(config)[:]
    assert found.keys() == expected.keys() and np.isnan(expected["i2_default_42"][1])
    for name, values in expected.items():
        np.testing.assert_array_equal(found[name], values, name)


@both_ways
def test_what_xarray_packs_and_masks(tmp_path, config, take):
    values = np.ma.masked_greater(np.random.default_rng(0).random((5, 3)), 0.8).filled(np.nan)
    encodings = {
        "packed": {
            "dtype": "i2",
            "scale_factor": 1e-4,
            "add_offset": 0.5,
            "_FillValue": -32768,
            "zlib": True,
        },
        "unsigned": {"dtype": "i1", "scale_factor": 0.004, "_Unsigned": "true", "_FillValue": np.int8(-1)},
        "marked": {"dtype": "f4", "missing_value": -999.0, "_FillValue": None},
        "plain": {},
    }
    data = xr.Dataset(dict.fromkeys(encodings, (("n", "x"), values))).assign(label=("n", list("abcdé")))
    data.to_netcdf(path := tmp_path / "a.nc", encoding=encodings)
    take(path, config)
    found, expected = Reader(config)[:], xr.load_dataset(path)
    assert found.keys() == set(expected) and list(found["label"]) == list("abcdé")
    for name in encodings:
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-6, err_msg=name)


@both_ways
@pytest.mark.parametrize(
    "encoding", [{}, {"zlib": True, "chunksizes": (2, 2, 2)}], ids=["contiguous", "chunked"]
)
def test_dimensions_are_matched_by_name(tmp_path, config, take, encoding):
    paths = []
    for number, order in enumerate(permutations(FIELD.dims)):
        paths.append(tmp_path / f"{number}.nc")
        data = xr.Dataset(
            {"rain": (FIELD + 100 * number).transpose(*order)}, {"lat": [1, 2, 3], "lon": [4, 5, 6]}
        )
        data.to_netcdf(paths[-1], encoding={"rain": encoding})
    assert noted(take(paths[:4], config), "'rain' is transposed")
    take(paths[4:], config)
    expected = xr.concat([xr.load_dataset(path)["rain"] for path in paths], "time")
    np.testing.assert_array_equal(Reader(config)[:]["rain"], expected.transpose(*FIELD.dims))


@both_ways
def test_rows_run_along_time_where_variables_disagree(tmp_path, config, take):
    times = np.arange(3).astype("M8[D]").astype("M8[ns]")
    data = xr.Dataset(
        {"a": (("lat", "time"), np.eye(3, k=1)), "b": (("time", "lat"), np.eye(3, k=1))}, {"time": times}
    )
    data.to_netcdf(tmp_path / "a.nc")
    take(tmp_path / "a.nc", config)
    found = Reader(config)[:]
    assert (
        found["a"].tolist() == data["a"].T.values.tolist()
        and found["b"].tolist() == data["b"].values.tolist()
    )


@both_ways
def test_the_dimensions_of_trajectories_are_matched_too(tmp_path, config, take):
    runs = xr.concat([FIELD, -FIELD], "run")
    runs.to_dataset(name="u").to_netcdf(tmp_path / "a.nc")
    runs.transpose(..., "lon", "lat").to_dataset(name="u").to_netcdf(tmp_path / "b.nc")
    take([tmp_path / "a.nc", tmp_path / "b.nc"], config, logs="axis")
    np.testing.assert_array_equal(Reader(config)[:]["u"], np.concatenate([*runs.values] * 2))
    runs.transpose("time", ...).to_dataset(name="u").to_netcdf(tmp_path / "c.nc")
    with pytest.raises(DataError, match=r"has the dimensions \['time', 'run'"):
        take(tmp_path / "c.nc", config, logs="axis")


def test_dimensions_that_dont_match_are_refused(tmp_path, refused, advised):
    xr.Dataset({"rain": FIELD}).to_netcdf(tmp_path / "a.nc")
    xr.Dataset({"rain": FIELD.rename(lat="lon", lon="level")}).to_netcdf(tmp_path / "b.nc")
    refused(
        DataError, r"has the dimensions \['time', 'lon', 'level'\]", [tmp_path / "a.nc", tmp_path / "b.nc"]
    )
    xr.Dataset({"rain": FIELD, "height": ("station", [1, 2, 3, 4])}).to_netcdf(tmp_path / "c.nc")
    assert advised("--skip height", "c.nc") == {"rain": FIELD.values.tolist()}


@both_ways
@pytest.mark.parametrize("appends", [False, True])
def test_times_are_those_of_xarray(tmp_path, config, take, appends):
    """xarray gives each file the epoch and unit that suit its own times."""
    starts = {"2001-03-01T06": "h", "2001-04-01": "D", "2003-01-01T12": "12h", "2004-02-28": "D"}
    paths = []
    for start, step in starts.items():
        times = xr.date_range(start, periods=3, freq=step).values
        seen = np.where([False, True, False], np.datetime64("NaT"), times)
        xr.Dataset({"seen": ("time", seen)}, {"time": times}).to_netcdf(path := tmp_path / f"{len(paths)}.nc")
        paths.append(path)
    with h5py.File(paths[0], "a") as file:
        assert file["seen"].attrs["units"] != xr.load_dataset(paths[1], decode_times=False)["seen"].units
    for some in [[path] for path in paths] if appends else [paths[::-1]]:
        take(some, config)
    expected = xr.concat(list(map(xr.load_dataset, paths)), "time")
    for name in ("time", "seen"):
        np.testing.assert_array_equal(decoded_times(config, name), expected[name].values, name)


@both_ways
@pytest.mark.parametrize("dtype", ["int32", "int64", "float32", "float64"])
def test_an_append_takes_the_stored_type_of_time(tmp_path, config, take, dtype):
    take(write_days(tmp_path / "a.nc", [0, 1], dtype=dtype), config)
    take(write_days(tmp_path / "b.nc", [2, 3], "hours since 2020-01-03", "int64"), config)
    take(write_days(tmp_path / "c.nc", [4], "seconds since 1970-01-01", "float64"), config)
    times = Reader(config)[:]["time"]
    assert times.tolist() == [0, 1, 2, 3, 4] and times.dtype == dtype


@both_ways
def test_times_that_the_stored_type_cant_hold_are_refused(tmp_path, config, take):
    paths = (
        write_days(tmp_path / "a.nc", [0, 1]),
        write_days(tmp_path / "b.nc", [2, 2.25], "hours since 2020-01-03"),
    )
    take(paths[0], config)
    with pytest.raises(DataError, match=r"the time 6 .*--type time=float64, and --refresh"):
        take(paths[1], config)
    take(paths, config, types={"time": "float64"}, refresh=True)
    assert Reader(config)[:]["time"].tolist() == [0, 1, 2, 2.25]


def test_a_stated_missing_time_stays_missing(tmp_path, config, values):
    def times(name, year, fill, stored):
        with netCDF4.Dataset(tmp_path / name, "w") as file:
            file.createDimension("n", 2)
            file.createVariable("seen", "i4", "n", fill_value=fill).units = f"days since {year}-01-01"
            file["seen"][:] = np.ma.array([stored, 0], mask=[False, True])
        return tmp_path / name

    first, later, unstated = (
        times("a.nc", 2000, -1, 5),
        times("b.nc", 2001, -9, 0),
        times("c.nc", 2001, None, 1),
    )
    assert values([first, later, unstated]) == {"seen": [5, None, 366, None, 367, None]}
    for path in (first, later, unstated):
        import_data(path, config, refresh=path == first)
    assert Reader(config)[:]["seen"].tolist() == [5, -1, 366, -1, 367, -1]
    with pytest.raises(DataError, match="the time 364"):  # It would become -1.
        import_data(times("d.nc", 1999, -1, 364), config)


@pytest.mark.parametrize(
    "calendar", ["standard", "proleptic_gregorian", "julian", "noleap", "366_day", "360_day"]
)
def test_epochs_are_those_of_cftime(calendar):
    target = "hours since 1500-02-28" if calendar != "proleptic_gregorian" else "hours since 1900-02-28"
    for units in [
        *(
            f"days since {date}"
            for date in ("1582-10-15", "1900-03-01", "2000-02-28 06:30", "2100-12-30T23:59:59Z")
        ),
        *(
            f"days since {date}"
            for date in ("1-1-1 00:00:0.0", "1582-10-04")
            if calendar != "proleptic_gregorian"
        ),
        "seconds since 1992-10-8 15:15:42.5 -06:00",
        "milliseconds since 2020-01-01 00:00:00+05:30",
        "min since 1970-01-01",
    ]:
        if calendar == "proleptic_gregorian" and "1582" in units:
            continue
        shift = shift_between(spelled(units, calendar), spelled(target, calendar))
        expected = cftime.date2num(cftime.num2date(40_000, units, calendar), target, calendar)
        assert shift.of_floats(np.array(40_000)) == pytest.approx(float(expected), abs=1e-7, rel=0), units
