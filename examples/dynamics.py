"""Learns the dynamics of a driven pendulum from windows of simulated logs, and tests it on logs it never saw.

python examples/dynamics.py                               # in a temporary folder
python examples/dynamics.py s3://objds/examples/pendulum  # with AWS_ENDPOINT_URL and the keys set
"""

import argparse
import tempfile

import numpy as np
import torch

from objds import DataConfig, DataSaver
from objds.torch import DataLoader, Dataset, Windows

ATTRIBUTES = [("state", "float32", (2,)), ("torque", "float32", (1,)), ("is_valid", "bool", ())]
HORIZON, TIME_STEP = 16, 0.05


def simulate(random, steps):
    """One run. Now and then the sensor drops out, and logs NaN."""
    torque = np.repeat(random.uniform(-2, 2, steps // 10 + 1), 10)[:steps]
    state = np.empty((steps, 2))
    angle, speed = random.uniform(-1.5, 1.5, 2)
    for step in range(steps):
        state[step] = angle, speed
        speed += TIME_STEP * (torque[step] - 9.81 * np.sin(angle) - 0.3 * speed)
        angle += TIME_STEP * speed
    is_valid = random.random(steps) > 0.005
    state[~is_valid] = np.nan
    return {"state": state.astype("float32"), "torque": torque.astype("float32"), "is_valid": is_valid}


class Dynamics(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rate = torch.nn.Sequential(torch.nn.Linear(3, 64), torch.nn.Tanh(), torch.nn.Linear(64, 2))

    def forward(self, state, torques):
        """The states that follow each torque."""
        states = []
        for torque in torques.unbind(1):
            state = state + 5 * TIME_STEP * self.rate(torch.cat([state, torque], 1))
            states.append(state)
        return torch.stack(states, 1)


def error_of(model, states, torques):
    return (model(states[:, 0], torques) - states[:, 1:]).square().mean()


def main(url):
    config, random = DataConfig.from_url(url, attributes=ATTRIBUTES), np.random.default_rng(0)
    with DataSaver(config, refresh=True) as saver:
        for run in range(40):
            saver.append_log(f"run-{run}", simulate(random, random.integers(100, 400)))

    spans = {"state": (0, HORIZON + 1), "torque": (0, HORIZON)}
    parts = Dataset(config, squeeze=False).split(0.8, 0.1, by="log")
    train, val, test = (Windows(part, spans, valid="is_valid") for part in parts)
    print(f"{len(train)} windows for training, from {len(parts.train.logs)} logs")

    torch.manual_seed(0)
    model, loader = Dynamics(), DataLoader(train, batch_size=128, shuffle=True)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for epoch in range(4):
        for states, torques in loader:
            optimizer.zero_grad()
            error_of(model, states, torques).backward()
            optimizer.step()
        with torch.no_grad():
            print(f"epoch {epoch}: validation error {error_of(model, *val[:]):.4f}")

    states, torques = test[:]
    with torch.no_grad():
        print(f"test error {error_of(model, states, torques):.4f}")
    print(f"test error of predicting no change {(states[:, :1] - states[:, 1:]).square().mean():.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("url", nargs="?", help="where to keep the logs; what is there is replaced")
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args().url or f"{folder}/pendulum")
