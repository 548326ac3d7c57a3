"""netCDF files as xarray writes them, and one way to import or link them."""

from functools import partial

import numpy as np
import pytest
import xarray as xr

from objds import import_data, link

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
