"""Albumentations 2 has generators of its own, which `seed_transforms` must reach wherever a pipeline is kept."""

import types
from functools import partial

import albumentations
import numpy as np
import pytest

from objds.torch import DataLoader, Dataset
from tests.support.children import forked
from tests.support.numbered import save_numbered

IMAGE = np.arange(64 * 64, dtype=np.float32).reshape(64, 64, 1) / 4096


def pipeline():
    steps = [albumentations.RandomCrop(4, 4), albumentations.GaussNoise(p=0.5)]
    return albumentations.Compose(steps)


GLOBAL = pipeline()
settings = types.ModuleType("settings")
settings.pipelines = {"train": albumentations.RandomCrop(4, 4)}


def apply(augment, row):
    return augment(image=IMAGE)["image"].copy()


def through_a_helper(row):
    return (lambda: apply(GLOBAL, row))()


class Holder:
    def __init__(self):
        self.augment = pipeline()

    def __call__(self, row):
        return apply(self.augment, row)


class Subclass(Dataset):
    augment = pipeline()

    def __getitem__(self, index):
        return apply(self.augment, super().__getitem__(index))


def closure():
    augment = pipeline()
    return lambda row: apply(augment, row)


TRANSFORMS = {
    "global": through_a_helper,
    "module": lambda row: apply(settings.pipelines["train"], row),
    "partial": partial(apply, pipeline()),
    "attribute": Holder(),
    "closure": closure(),
}


@pytest.mark.parametrize("way", [*TRANSFORMS, "subclass"])
def test_crops_differ_by_row_and_epoch_and_not_by_workers(folder_location, way):
    config = save_numbered(folder_location, 8, 4)
    dataset = Subclass(config) if way == "subclass" else Dataset(config, transform=TRANSFORMS[way])

    def two_epochs(workers):
        loader = DataLoader(dataset, 2, seed_transforms=True, **forked(workers))
        return [crop.numpy().tobytes() for _ in range(2) for batch in loader for crop in batch]

    own = GLOBAL.py_random, GLOBAL.py_random.getstate()
    crops = two_epochs(0)
    assert len(set(crops)) == 16 and two_epochs(2 if way == "global" else 0) == crops
    assert (GLOBAL.py_random, GLOBAL.py_random.getstate()) == own
