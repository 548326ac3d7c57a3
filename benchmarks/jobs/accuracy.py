"""Trains a small classifier in each contender's order, on rows that are stored sorted by class.

The proportions are ImageNet's: 1,000 classes of about a thousand rows, and 150 rows a shard.
"""

import time

import numpy as np
import torch

from benchmarks.contenders import module_of

FEATURES, BATCH, EPOCHS, SHARD_ROWS = 32, 256, 2, 150


def train(setting, classes, **options):
    """The test accuracy in percent."""
    start, random = time.perf_counter(), np.random.default_rng(0)
    centres = random.normal(size=(classes, FEATURES))

    def rows(labels):
        features = centres[labels] + 1.2 * random.normal(size=(len(labels), FEATURES))
        return torch.from_numpy(features.astype("f4")), torch.from_numpy(labels)

    features, labels = rows(np.repeat(np.arange(classes), random.integers(730, 1301, classes)))
    test_features, test_labels = rows(random.integers(classes, size=10_000))
    epochs = module_of(setting.contender).orders(setting, len(labels), SHARD_ROWS, BATCH, **options)

    torch.set_num_threads(1)
    torch.manual_seed(0)
    layers = torch.nn.Linear(FEATURES, 128), torch.nn.BatchNorm1d(128), torch.nn.ReLU()
    model = torch.nn.Sequential(*layers, torch.nn.Linear(128, classes))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for _ in range(EPOCHS):
        order = np.asarray(next(epochs))
        if not np.array_equal(np.sort(order), np.arange(len(labels))):
            raise ValueError("An epoch did not hold each row once.")
        for step in torch.from_numpy(order[: len(order) // BATCH * BATCH]).view(-1, BATCH):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(features[step]), labels[step]).backward()
            optimizer.step()
    right = model.eval()(test_features).argmax(1) == test_labels
    yield {"value": 100 * right.float().mean().item(), "seconds": time.perf_counter() - start}
