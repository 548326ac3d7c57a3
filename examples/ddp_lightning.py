"""Lightning on two ranks. Return the loader as it is: Lightning sees that it is already split.

python examples/ddp_lightning.py [URL]
"""

import sys

import lightning
import torch
from ddp import CLASSES, FEATURES, ROWS, URL, points_at, report_counts

from objds.torch import DataLoader


class Classifier(lightning.LightningModule):
    def __init__(self, url):
        super().__init__()
        self.url = url
        self.linear = torch.nn.Linear(FEATURES, CLASSES)
        self.times_seen = torch.zeros(ROWS, dtype=torch.int64)

    def train_dataloader(self):
        return DataLoader(points_at(self.url), batch_size=16, shuffle=True)

    def training_step(self, batch):
        numbers, features, labels = batch
        self.times_seen += torch.bincount(numbers, minlength=ROWS)
        return torch.nn.functional.cross_entropy(self.linear(features), labels)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)

    def on_train_end(self):
        report_counts(self.all_gather(self.times_seen).sum(0))


if __name__ == "__main__":
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, **quiet)
    trainer.fit(Classifier(sys.argv[1] if len(sys.argv) > 1 else URL))
