"""Trains one policy on the filmed episodes of two robots. Kill it and run it again: it ends with the same weights.

    python examples/robots.py --work ./run  # records the episodes, if they aren't there, and trains
    python examples/robots.py --demo        # trains twice, kills the second run, and compares

The robots are simulated: each pushes a red hand towards a green goal. Their cameras differ in size, and only one has a
gripper. For real episodes, `objds import` a LeRobot dataset to `WORK/store/NAME` instead.
"""

import argparse
import hashlib
import os
import tempfile
from pathlib import Path

import numpy as np
import torch

from objds import DataConfig, DataSaver, ImageDecoder
from objds.torch import DataLoader, Dataset, Mix, Windows

ROBOTS = {"slider": {"camera": (64, 64), "joints": 2}, "arm": {"camera": (72, 96), "joints": 3}}
EPISODES, EPISODE_STEPS, HORIZON = 60, 24, 4
EPOCHS, SAVE_EVERY = 6, 10


def episode(random, camera, joints):
    hand, goal = random.uniform(0.1, 0.9, (2, 2))
    places = np.stack(np.meshgrid(*(np.linspace(0, 1, side) for side in camera), indexing="ij"), -1)
    frames, actions = np.full((EPISODE_STEPS, *camera, 3), 40, np.uint8), []
    for frame in frames:
        frame[np.abs(places - goal).max(-1) < 0.08, 1] = 230
        frame[np.abs(places - hand).max(-1) < 0.08, 0] = 230
        grips = np.abs(goal - hand).max() < 0.15
        actions.append([*(goal - hand), grips][:joints])
        hand = hand + 0.05 * (goal - hand)
    return {"video": frames, "action": np.array(actions, "float32")}


def windows_of(name, work):
    """The last two frames, and the next actions."""
    robot = ROBOTS[name]
    config = DataConfig(endpoint=work.resolve() / "store", dataset_name=name)
    if not config.get_length:
        attributes = [("video", "video"), ("action", "float32", (robot["joints"],))]
        random = np.random.default_rng(robot["joints"])
        with DataSaver(config.replace(attributes=attributes)) as saver:
            for number in range(EPISODES):
                saver.append_log(f"episode-{number}", episode(random, **robot))
    camera = ImageDecoder(32, crop="random", scale=(0.9, 1))
    dataset = Dataset(config, as_dict=True, decode={"video": camera})
    return Windows(dataset, {"video": (-1, 1), "action": (0, HORIZON)}, per_log=8)


class Policy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.features = torch.nn.Conv2d(6, 8, 3)
        self.head = torch.nn.Sequential(
            torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Linear(64, HORIZON * 3)
        )

    def forward(self, clips):
        """From where in the picture each feature is strongest."""
        maps = (8 * self.features(clips.flatten(1, 2) / 255)).flatten(2).softmax(2)
        places = torch.cartesian_prod(*[torch.linspace(-1, 1, 30)] * 2)
        return self.head((maps @ places).flatten(1)).view(-1, HORIZON, 3)


def train(work, threads):
    mix = Mix({name: windows_of(name, work) for name in ROBOTS}, weights={"slider": 1, "arm": 1}, pad=True)
    loader = DataLoader(mix, 32, shuffle=True, num_threads=threads)

    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = Policy()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    parts, path, step = {"model": model, "optimizer": optimizer, "loader": loader}, work / "checkpoint.pt", 0
    if path.exists():
        saved = torch.load(path)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        step = saved["step"]
        print(f"resumed at step {step}")

    def error_of(predicted, batch):
        """The slider's missing joint is padding, which the mask leaves out."""
        return (predicted - batch["action"])[batch["action_mask"]].square().mean()

    while step < EPOCHS * len(loader):
        for batch in loader:
            optimizer.zero_grad()
            error_of(model(batch["video"]), batch).backward()
            optimizer.step()
            step += 1
            if step % SAVE_EVERY == 0:
                states = {name: part.state_dict() for name, part in parts.items()}
                torch.save({"step": step, **states}, f"{path}.new")
                os.replace(f"{path}.new", path)  # A kill leaves the old checkpoint or the new.
                print(f"saved step {step}", flush=True)

    batch = next(iter(DataLoader(mix, 256, shuffle=True, seed=1)))
    with torch.no_grad():
        errors = error_of(model(batch["video"]), batch), error_of(0, batch)
    weights = hashlib.sha256(b"".join(one.numpy().tobytes() for one in model.state_dict().values()))
    print(f"error {errors[0]:.4f}, of standing still {errors[1]:.4f}, weights {weights.hexdigest()}")


def demo(folder):
    from kill_and_resume import compare_runs

    compare_runs(__file__, folder, "saved step 70")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--demo", action="store_true")
    parser.add_argument("--work", type=Path, default=Path("run"), help="for the datasets and the checkpoint")
    parser.add_argument("--threads", type=int, help="by default, one for each core")
    options = parser.parse_args()
    if options.demo:
        with tempfile.TemporaryDirectory() as folder:
            demo(Path(folder))
    else:
        train(options.work, options.threads)
