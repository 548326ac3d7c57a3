"""Accelerate on two ranks. The script is the same as with torch's loader.

torchrun --nproc-per-node 2 examples/ddp_accelerate.py [URL]
"""

import sys
import tempfile

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import broadcast_object_list
from ddp import CLASSES, FEATURES, ROWS, URL, points_at, report_counts

from objds.torch import DataLoader


def main(accelerator, url, checkpoint):
    loader = DataLoader(points_at(url), batch_size=16, shuffle=True)
    model = torch.nn.Linear(FEATURES, CLASSES)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    times_seen = torch.zeros(ROWS, dtype=torch.int64)

    def train_on(batch):
        numbers, features, labels = batch
        times_seen.add_(torch.bincount(accelerator.gather_for_metrics(numbers), minlength=ROWS))
        optimizer.zero_grad()
        accelerator.backward(torch.nn.functional.cross_entropy(model(features), labels))
        optimizer.step()

    for step, batch in enumerate(loader):
        train_on(batch)
        if step == 20:
            accelerator.save_state(checkpoint)
            break

    # As a restarted job would: the first pass is the rest of the saved epoch.
    accelerator.wait_for_everyone()
    accelerator.load_state(checkpoint)
    for _ in range(2):
        for batch in loader:
            train_on(batch)
    report_counts(times_seen)


if __name__ == "__main__":
    accelerator = Accelerator(
        cpu=True, dataloader_config=DataLoaderConfiguration(use_stateful_dataloader=True)
    )
    with tempfile.TemporaryDirectory() as folder:
        main(accelerator, sys.argv[1] if len(sys.argv) > 1 else URL, *broadcast_object_list([folder]))
    accelerator.end_training()
