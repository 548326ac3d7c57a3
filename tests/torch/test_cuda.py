"""The CUDA path. These tests need a GPU."""

import threading

import pytest
import torch

from objds.torch import DataLoader, Dataset
from tests.support.children import forked
from tests.support.numbered import numbers_in, save_numbered

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def dataset(folder_location):
    return Dataset(save_numbered(folder_location, 400, 100, width=4096))


def numbers_on_gpu(batches):
    batches = list(batches)
    assert all(tensor.is_cuda for batch in batches for tensor in batch)
    return numbers_in([tensor.cpu() for tensor in batch] for batch in batches)


@pytest.mark.parametrize(
    "options",
    [{}, {"num_threads": 0}, {"num_threads": 4}, {"reuse_buffers": True}, forked(2) | {"pin_memory": True}],
    ids=str,
)
def test_batches_on_a_gpu_are_those_on_the_cpu(dataset, options):
    loader = DataLoader(dataset, 8, True, device="cuda", **options)
    assert numbers_on_gpu(loader) == numbers_in(DataLoader(dataset, 8, True))


def test_values_and_layouts_arrive(dataset):
    images = torch.rand(2, 3, 4, 5)
    dense = [
        images,
        images.to(memory_format=torch.channels_last),
        images.bfloat16(),
        images.sum(),
        images > 0.5,
    ]
    others = [images[:, ::2], images[:1].expand(2, -1, -1, -1), images[:0]]
    batch = next(iter(DataLoader(dataset, device="cuda", batch_transform=lambda _: dense + others)))
    assert all(
        got.is_cuda and torch.equal(got.cpu(), sent) for got, sent in zip(batch, dense + others, strict=True)
    )
    assert [one.stride() for one in batch[: len(dense)]] == [one.stride() for one in dense]


def test_a_batch_is_not_overwritten_while_the_gpu_lags_behind_the_loop(dataset):
    sums = []
    for _, values in DataLoader(dataset, 8, device="cuda", num_threads=4):
        torch.cuda._sleep(20_000_000)
        sums.append(values[:, :100].sum(dim=1))
    assert torch.equal(torch.cat(sums).cpu(), dataset[:][1][:, :100].sum(dim=1))


@pytest.mark.parametrize("kind", [DataLoader, torch.utils.data.DataLoader], ids=["ours", "torch"])
@pytest.mark.parametrize("options", [{}, {"num_threads": 0}, {"num_threads": 4}, forked(1)], ids=str)
def test_workers_can_be_forked_in_the_middle_of_a_pass(dataset, kind, options):
    expected = numbers_in(DataLoader(dataset, 8))
    training = iter(DataLoader(dataset, 8, device="cuda", **options))
    first = [next(training) for _ in range(5)]
    assert numbers_in(kind(dataset, 8, **forked(2))) == expected
    assert numbers_on_gpu([*first, *training]) == expected


def test_passes_and_threads_take_no_more_streams_from_the_pool(dataset):
    next(iter(DataLoader(dataset, 8, device="cuda")))
    pool = [torch.cuda.Stream() for _ in range(32)]
    for _ in range(3):
        list(DataLoader(dataset, 8, device="cuda", num_threads=3))
    assert pool.index(torch.cuda.Stream()) == 0


@pytest.mark.parametrize("device", [None, "cuda"])
def test_a_batch_transform_has_the_gpu_and_the_stream_of_the_loop(dataset, device):
    seen = set()

    def to_gpu(batch):
        assert threading.current_thread() is not threading.main_thread()
        seen.add((torch.cuda.current_device(), torch.cuda.current_stream()))
        return [tensor.cuda() for tensor in batch]

    last = torch.cuda.device_count() - 1
    with torch.cuda.device(last), torch.cuda.stream(stream := torch.cuda.Stream()):
        batches = DataLoader(dataset, 8, batch_transform=to_gpu, device=device)
        assert numbers_on_gpu(batches) == numbers_in(DataLoader(dataset, 8))
    assert seen == {(last, stream)}
