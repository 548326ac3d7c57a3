"""Trains a small classifier in each contender's order, on rows that are stored sorted by class.

The proportions are ImageNet's: 1,000 classes of about a thousand rows, and 150 rows a shard.
"""

import time

import numpy as np
import torch

from benchmarks.contenders import module_of

FEATURES, BATCH, EPOCHS, SHARD_ROWS = 32, 256, 2, 150
SOURCE_SHARE, SOURCE_STEP = 0.015, 64


def train(setting, classes, nodes=1, **options):
    """The test accuracy, and for how many steps the rows that were stored last are ever absent."""
    start, random = time.perf_counter(), np.random.default_rng(0)
    centres = random.normal(size=(classes, FEATURES))

    def rows(labels):
        features = centres[labels] + 1.2 * random.normal(size=(len(labels), FEATURES))
        return torch.from_numpy(features.astype("f4")), torch.from_numpy(labels)

    features, labels = rows(np.repeat(np.arange(classes), random.integers(730, 1301, classes)))
    test_features, test_labels = rows(random.integers(classes, size=10_000))
    if nodes > 1:
        options["nodes"] = nodes
    epochs = module_of(setting.contender).orders(setting, len(labels), SHARD_ROWS, BATCH, **options)

    torch.set_num_threads(1)
    torch.manual_seed(0)
    layers = torch.nn.Linear(FEATURES, 128), torch.nn.BatchNorm1d(128), torch.nn.ReLU()
    body, head = torch.nn.Sequential(*layers), torch.nn.Linear(128, classes)
    optimizer, gap = torch.optim.SGD([*body.parameters(), *head.parameters()], 0.1, momentum=0.9), 0
    for _ in range(EPOCHS):
        order = np.asarray(next(epochs))
        if not np.array_equal(np.sort(order), np.arange(len(labels))):
            raise ValueError("An epoch did not hold each row once.")
        present = np.flatnonzero(order >= (1 - SOURCE_SHARE) * len(order)) // SOURCE_STEP
        gap = max(gap, int(np.diff(present, prepend=-1, append=len(order) // SOURCE_STEP).max()) - 1)
        for step in torch.from_numpy(order[: len(order) // BATCH * BATCH]).view(-1, BATCH):
            optimizer.zero_grad()
            # Each node normalises its own share, as under DistributedDataParallel.
            hidden = torch.cat([body(share) for share in features[step].chunk(nodes)])
            torch.nn.functional.cross_entropy(head(hidden), labels[step]).backward()
            optimizer.step()
    right = head(body.eval()(test_features)).argmax(1) == test_labels
    yield {"value": 100 * right.float().mean().item(), "gap": gap, "seconds": time.perf_counter() - start}
