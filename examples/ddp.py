"""Train on several ranks, get killed, and resume on another number of ranks without losing or repeating a row.

With MinIO running, and AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY set:

    torchrun --nproc-per-node 2 examples/ddp.py --kill-at-step 45
    torchrun --nproc-per-node 3 examples/ddp.py
"""

import argparse
import os
import signal
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from objds import DataConfig, DataSaver
from objds.torch import DataLoader, Dataset

URL = "s3://objds/examples/points"
ROWS, FEATURES, CLASSES = 2000, 16, 10
ATTRIBUTES = [("number", "int64", ()), ("features", "float32", (FEATURES,)), ("label", "int64", ())]


def points_at(url):
    """Points around ten centres, sorted by class: the worst order to train in. Saved unless they exist."""
    config = DataConfig.from_url(url, attributes=ATTRIBUTES, max_object_size="4kB")
    if dist.get_rank() == 0 and not config.get_length:
        save_points(config)
    dist.barrier()
    return Dataset(config)


def save_points(config):
    random = np.random.default_rng(0)
    labels = np.arange(ROWS) * CLASSES // ROWS
    points = random.normal(size=(CLASSES, FEATURES))[labels] + random.normal(size=(ROWS, FEATURES))
    with DataSaver(config) as saver:
        saver({"number": np.arange(ROWS), "features": points.astype(np.float32), "label": labels})


def train(dataset, options):
    loader = DataLoader(dataset, batch_size=16, shuffle=True, with_mask=True)
    model = torch.nn.Linear(FEATURES, CLASSES)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    step, times_seen = 0, torch.zeros(len(dataset), dtype=torch.int64)

    if options.checkpoint.exists():
        saved = torch.load(options.checkpoint, weights_only=True)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        step, times_seen = saved["step"], saved["times_seen"]
        report(f"Resuming after step {step} on {dist.get_world_size()} ranks")

    parallel = DistributedDataParallel(model)
    for epoch in range(loader.state_dict()["epoch"], options.epochs):
        for (numbers, features, labels), real in loader:
            losses = torch.nn.functional.cross_entropy(parallel(features), labels, reduction="none")
            optimizer.zero_grad()
            (losses * real).mean().backward()
            optimizer.step()
            step += 1

            # Only to prove the point: count how often each row was trained on.
            counts = torch.bincount(numbers[real], minlength=len(dataset))
            dist.all_reduce(counts)
            times_seen += counts

            if dist.get_rank() == 0 and step % 10 == 0:
                saved = {name: part.state_dict() for name, part in parts.items()}
                unfinished = options.checkpoint.with_suffix(".partial")
                torch.save(saved | {"step": step, "times_seen": times_seen}, unfinished)
                unfinished.replace(options.checkpoint)
            if step == options.kill_at_step:
                os.kill(os.getpid(), signal.SIGKILL)
        report(f"Epoch {epoch} ended at step {step}")

    _, features, labels = dataset[:]
    report(f"Accuracy on the training rows: {(model(features).argmax(1) == labels).float().mean():.2f}")
    report_counts(times_seen)


def report_counts(times_seen):
    report(f"Each row was trained on between {times_seen.min()} and {times_seen.max()} times")


def report(line):
    if dist.get_rank() == 0:
        print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--url", default=URL)
    parser.add_argument("--checkpoint", type=Path, default=Path("ddp-checkpoint.pt"))
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--kill-at-step", type=int, help="send every rank SIGKILL after this step")
    options = parser.parse_args()

    dist.init_process_group("gloo")
    train(points_at(options.url), options)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
