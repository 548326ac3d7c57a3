"""Forecasts tomorrow's temperature from a Zarr store that is linked, not copied.

The store is simulated here: warm and cold air drifts east, and fades faster over land. Yours may lie in a bucket:
link("s3://lab/era5.zarr", DataConfig.from_url("s3://lab/weather"), sel={"level": [500, 850]})

    python examples/forecast.py
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
import xarray as xr
from torch import nn

from objds import DataConfig, link
from objds.torch import DataLoader, Dataset, Windows

LEVELS, LATS, LONS = [250, 500, 850], np.linspace(75, -75, 16), np.arange(0, 360, 11.25)


def simulate(path: Path) -> None:
    random, times = np.random.default_rng(0), xr.date_range("2017-01-01", "2020-12-31")
    land = random.random((len(LATS), len(LONS))) < 0.3
    fields = np.zeros((len(times), len(LEVELS), *land.shape), "float32")
    for day in range(1, len(times)):
        drifted = np.roll(fields[day - 1], 1, axis=-1) * np.where(land, 0.8, 0.98)
        fields[day] = drifted + random.normal(0, 1, drifted.shape)
    data = xr.Dataset(
        {
            "t": (("time", "level", "lat", "lon"), 270 + fields, {"units": "K"}),
            "land": (("lat", "lon"), land),
        },
        {"time": times, "level": LEVELS, "lat": LATS, "lon": LONS},
    )
    data.to_zarr(path, zarr_format=2, encoding={"t": {"chunks": (32, 1, *land.shape)}})


class Forecast(nn.Module):
    def __init__(self, levels: int, land: np.ndarray, mean: float, spread: float) -> None:
        super().__init__()
        self.land, self.mean, self.spread = torch.from_numpy(land).float(), mean, spread
        self.layers = nn.Sequential(
            nn.Conv2d(levels + 1, 16, 3, padding=1, padding_mode="circular"),
            nn.GELU(),
            nn.Conv2d(16, levels, 1),
        )

    def forward(self, today: torch.Tensor) -> torch.Tensor:
        inputs = torch.cat([(today - self.mean) / self.spread, self.land.expand(len(today), 1, -1, -1)], 1)
        return self.mean + self.spread * self.layers(inputs)


def main(folder: Path) -> tuple[float, float]:
    """The error of the forecast in 2020, and that of expecting today's weather again."""
    torch.manual_seed(0)
    simulate(folder / "air.zarr")
    config = DataConfig.from_url(folder / "weather")
    link(folder / "air.zarr", config, sel={"level": [500, 850]})

    dataset = Dataset(config, columns=["t"])
    past, future = dataset.between(None, "2019"), dataset.between("2020", None)
    figures = past.describe()["attributes"]["t"]
    model = Forecast(
        len(dataset.coords["level"]), dataset.constants()["land"], figures["mean"], figures["std"]
    )
    area = torch.from_numpy(np.cos(np.radians(dataset.coords["lat"]))).float()[:, None]

    def squared_error(forecast: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
        return ((forecast - truth) ** 2 * area).mean() / area.mean()

    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    loader = DataLoader(Windows(past, {"t": (0, 2)}), 32, shuffle=True)
    for _ in range(3):
        for (days,) in loader:
            optimizer.zero_grad()
            squared_error(model(days[:, 0]), days[:, 1]).backward()
            optimizer.step()

    (days,) = Windows(future, {"t": (0, 2)})[:]
    with torch.no_grad():
        learned, unchanged = (
            squared_error(one, days[:, 1]).sqrt().item() for one in (model(days[:, 0]), days[:, 0])
        )
    print(f"The error in 2020 is {learned:.2f} K, and {unchanged:.2f} K if tomorrow is taken to be as today.")
    return learned, unchanged


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
