"""netCDF files as xarray writes them, and one way to import or link them."""

from functools import partial

import numpy as np
import pytest
import xarray as xr

from objds import Reader, import_data, link

TAKES = {"import": import_data, "link": partial(link, workers=1)}
both_ways = pytest.mark.parametrize("take", TAKES.values(), ids=TAKES)


def write_days(path, days, units="days since 2020-01-01", dtype=None, run=0):
    """`day` repeats the time as a plain number, plus 1,000 for each `run`."""
    times = np.datetime64("2020-01-01", "ns") + (np.asarray(days) * 24).astype("m8[h]")
    encoding = {"time": {"units": units, **({"dtype": dtype} if dtype else {})}}
    path.parent.mkdir(parents=True, exist_ok=True)
    xr.Dataset({"day": ("time", np.asarray(days, float) + 1000 * run)}, {"time": times}).to_netcdf(
        path, encoding=encoding
    )
    return path


def weather(start="2019-12-28", steps=12, freq="D", **date_options):
    """Each value tells its own time, so any stretch of times is a part of one long run."""
    times = xr.date_range(start, periods=steps, freq=freq, **date_options)
    hours = np.array([((one.year * 12 + one.month) * 31 + one.day) * 24 + one.hour for one in times]) % 9973
    grid = np.arange(5 * 6 * 8).reshape(5, 6, 8) / 256
    field = (hours[:, None, None, None] + grid).astype("float32")
    return xr.Dataset(
        {
            "t": (("time", "level", "lat", "lon"), field, {"units": "K"}),
            "z": (("time", "lat", "lon"), -field[:, 0].astype("float64")),
            "land": (("lat", "lon"), grid[0] > 0.1),
        },
        {
            "time": times,
            "level": [50, 250, 500, 850, 1000],
            "lat": np.float32([50.1, 30.1, 10.1, -10.1, -30.1, -50.1]),
            "lon": np.arange(8) * 45.0,
        },
    )


def assert_as_xarray(config, expected, **options):
    """Rows, times, coordinates, the names of dimensions and static fields."""
    with Reader(config, **options) as reader:
        rows, constants = reader[:], reader.constants()
        assert {*rows, *constants} == {*expected.data_vars, "time"}
        for name, variable in expected.data_vars.items():
            is_static = "time" not in variable.dims
            np.testing.assert_array_equal((constants if is_static else rows)[name], variable.values, name)
            assert is_static or reader.dims[name] == variable.dims[1:]
        coordinates = {name: one.values for name, one in expected.coords.items() if one.ndim}
        assert reader.coords.keys() == coordinates.keys()
        for name, values in coordinates.items():
            np.testing.assert_array_equal(reader.coords[name], values, name)
