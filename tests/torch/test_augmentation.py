"""Randomness that belongs to a row's place in the run, whoever reads it."""

import random
from functools import partial

import numpy as np
import pytest
import torch

from objds import ImageDecoder, Reader
from objds.torch import BatchSampler, DataLoader, Dataset
from tests.support.photos import save_photos

RANDOM = {"image": ImageDecoder(8, "random", flip=True)}


def by_rng(row, rng):
    return row[0], row[1], rng.random()


def by_globals(row):
    return row[0], row[1], torch.rand(()).item() + 10 * np.random.rand() + 100 * random.random()


class ByModule(torch.nn.Module):
    def forward(self, row, *, rng):
        return by_rng(row, rng)


class BySubclass(Dataset):
    def __getitem__(self, index):
        return by_globals(super().__getitem__(index))


WAYS = {
    "rng": lambda config: Dataset(config, decode=RANDOM, transform=by_rng),
    "module": lambda config: Dataset(config, decode=RANDOM, transform=ByModule()),
    "globals": lambda config: Dataset(config, decode=RANDOM, transform=by_globals, seed_transforms=True),
    "subclass": lambda config: BySubclass(config, decode=RANDOM, seed_transforms=True),
}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return save_photos({"endpoint": tmp_path_factory.mktemp("photos")}, 48)


def drawn(*loaders):
    """Each row's pixels and noise, by its number."""
    return {
        int(number): (image.numpy().tobytes(), float(noise))
        for loader in loaders
        for batch in loader
        for image, number, noise in zip(*batch, strict=True)
    }


@pytest.mark.parametrize("way", WAYS)
def test_rows_get_the_same_pixels_on_any_cluster_and_new_ones_each_epoch(config, way):
    dataset = WAYS[way](config)
    loader = DataLoader(dataset, 12, True, seed=3, num_threads=0)
    first, second = drawn(loader), drawn(loader)
    other_seed = drawn(DataLoader(dataset, 12, True, seed=4))
    for part in (0, 1):
        assert len({one[row][part] for one in (first, second, other_seed) for row in range(48)}) == 3 * 48
    assert drawn(DataLoader(dataset, 5, True, seed=3, num_threads=3)) == first
    assert (
        drawn(*(DataLoader(dataset, 4, True, seed=3, rank=rank, world_size=3) for rank in range(3))) == first
    )
    workers = DataLoader(dataset, 12, True, seed=3, num_workers=2, persistent_workers=True)
    assert (drawn(workers), drawn(workers)) == (first, second)
    sampler = BatchSampler(dataset, 12, True, seed=3)
    assert drawn(torch.utils.data.DataLoader(dataset, batch_sampler=sampler)) == first

    loader.set_epoch(1)
    before = drawn([next(iter(loader))])
    ranks = [DataLoader(dataset, 3, True, seed=3, rank=rank, world_size=2) for rank in range(2)]
    for rank in ranks:
        rank.load_state_dict(loader.state_dict())
    assert before | drawn(*ranks) == second


def test_an_unshuffled_loader_augments_anew_each_epoch_too(config):
    loader = DataLoader(WAYS["rng"](config), 48)
    assert not set(drawn(loader).values()) & set(drawn(loader).values())


@pytest.mark.parametrize(
    "options",
    [
        {"batch_transform": lambda batch, rng: rng.random()},
        {"batch_transform": lambda batch: torch.rand(()).item() + random.random(), "seed_transforms": True},
    ],
)
def test_a_batch_transform_repeats_after_a_resume_and_differs_between_ranks(config, options):
    def make(**more):
        return DataLoader(Dataset(config, columns=["number"]), 8, True, **options, **more)

    loader = make()
    first, second = list(loader), list(loader)
    assert len({*first, *second}) == 12
    for resumed in (make(num_threads=3), make(num_workers=2)):
        resumed.skip(8)
        assert list(resumed) == second[2:]
    assert not set(make(rank=0, world_size=2)) & set(make(rank=1, world_size=2))


@pytest.mark.parametrize("threads", [None, 3])
def test_seeded_transforms_leave_the_models_numbers_alone(config, threads):
    def numbers(transform):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        dataset = Dataset(config, decode=RANDOM, transform=transform)
        loader = DataLoader(dataset, 4, True, seed_transforms=True, num_threads=threads)
        return [by_globals([0, 0])[2] + np.random.randn() for _ in loader for _ in range(49)]

    assert numbers(by_globals) == numbers(None)


def test_a_transform_of_plain_images_draws_in_step_with_the_loop_as_under_torchs_loader(config):
    def numbers(kind):
        torch.manual_seed(0)
        loader = kind(Dataset(config, transform=lambda row: torch.rand(())), 4)
        return [(batch.tolist(), torch.rand(()).item()) for batch in loader]

    assert numbers(DataLoader) == numbers(torch.utils.data.DataLoader)


@pytest.mark.parametrize("workers", [0, 2])
def test_torchs_own_sampler_augments_by_torchs_seed(config, workers):
    loader = torch.utils.data.DataLoader(WAYS["rng"](config), 12, num_workers=workers)
    torch.manual_seed(0)
    first, second = drawn(loader), drawn(loader)
    torch.manual_seed(0)
    assert drawn(loader) == first and len({*first.values(), *second.values()}) == 96


def test_a_generator_that_the_user_bound_is_kept(config):
    dataset = Dataset(config, decode=RANDOM, transform=partial(by_rng, rng=np.random.default_rng(5)))
    assert dataset[0][2] == np.random.default_rng(5).random()


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["shuffle", "random", "epochs"])
def test_a_stream_gives_the_same_pixels_after_a_resume_and_on_two_ranks(config, mode):
    def images(count, size, state=None, **options):
        with Reader(config, decode=RANDOM).batches(size, mode, **options) as stream:
            if state:
                stream.load_state_dict(state)
            batches = [next(stream) for _ in range(count)]
            return [
                one.tobytes() for batch, mask in batches for one in batch["image"][mask]
            ], stream.state_dict()

    whole, _ = images(12, 10)
    assert len(set(whole)) == len(whole)
    start, state = images(4, 10, num_threads=1)
    assert start + images(4, 10, state, superbatch=2, num_threads=3)[0] == whole
    assert {one for rank in range(2) for one in images(12, 5, rank=rank, world_size=2)[0]} == set(whole)


@pytest.mark.parametrize("seeded", [False, True])
def test_a_streams_batch_transform_resumes(config, seeded):
    transform = (lambda batch: np.random.rand()) if seeded else lambda batch, rng: rng.random()
    reader = Reader(config, columns=["number"], seed_transforms=seeded)
    with reader.batches(20, batch_transform=transform) as stream:
        state = stream.state_dict()
        first = [next(stream)[0] for _ in range(6)]
        stream.load_state_dict(state)
        assert [next(stream)[0] for _ in range(6)] == first and len(set(first)) == 6
