"""Trains on simulations where they lie: links their HDF5 files, and learns to predict a field from its past.

python examples/simulations.py   # writes a few files of drifting heat to a temporary folder first
"""

import tempfile
from pathlib import Path

import h5py
import numpy as np
import torch

from objds import DataConfig, link
from objds.torch import DataLoader, Dataset, Windows

RUNS, STEPS, SIDE = 5, 24, 48


def simulate(path, random):
    """Heat that drifts and spreads on a periodic grid, shaped (trajectory, time, x, y) as in The Well."""
    diffusivity = random.uniform(0.02, 0.1, RUNS)
    kx, ky = np.meshgrid(*[2 * np.pi * np.fft.fftfreq(SIDE)] * 2, indexing="ij")
    start = np.fft.fft2(random.normal(size=(RUNS, 1, SIDE, SIDE))) * 8 * np.exp(-2 * (kx**2 + ky**2))
    rate = -diffusivity.reshape(-1, 1, 1, 1) * (kx**2 + ky**2) - 0.5j * kx
    heat = np.fft.ifft2(start * np.exp(rate * np.arange(STEPS).reshape(-1, 1, 1))).real.astype("float32")
    with h5py.File(path, "w") as file:
        file.create_dataset("t0_fields/heat", data=heat, chunks=(1, 4, 24, 24), compression="gzip")
        file["scalars/diffusivity"], file["dimensions/time"] = diffusivity, np.arange(STEPS)


def error_of(model, past, future):
    """The convolution has no padding, so it predicts only the inside of a crop."""
    return (model(past) - future[:, :, 1:-1, 1:-1]).square().mean()


def main(folder):
    random = np.random.default_rng(0)
    (folder / "runs").mkdir()
    for number in range(4):
        simulate(folder / "runs" / f"heat-{number}.hdf5", random)

    # A bucket works the same way: link("s3://lab/runs/*.hdf5", DataConfig.from_url("s3://lab/heat"), ...)
    config = DataConfig(folder, dataset_name="heat")
    report = link(folder / "runs", config, logs="axis")
    print(f"linked {report.rows} time steps in {report.logs} trajectories")

    with Dataset(config) as dataset:
        print(f"heat-0/3 has the diffusivity {dataset.constants('heat-0/3')['scalars/diffusivity']:.3f}")
        train, _, test = dataset.split(0.8, 0, by="log")
        spans = {"t0_fields/*": (-4, 3, 2)}  # three steps to look at, and the one to predict
        loader = DataLoader(Windows(train, spans, crop=(16, 16)), batch_size=16, shuffle=True)

        torch.manual_seed(0)
        model = torch.nn.Conv2d(3, 1, 3)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
        for _ in range(10):
            for (heat,) in loader:
                optimizer.zero_grad()
                error_of(model, heat[:, :3], heat[:, 3:]).backward()
                optimizer.step()

        (heat,) = Windows(test, spans)[:]
        with torch.no_grad():
            print(f"test error {error_of(model, heat[:, :3], heat[:, 3:]):.4f}")
        print(f"test error of predicting no change {(heat[:, 2] - heat[:, 3]).square().mean():.4f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
