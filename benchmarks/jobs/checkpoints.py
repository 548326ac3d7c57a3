"""Saving and loading a model with its optimizer: by objds, by torch.save with boto3, and as bare objects."""

import resource
import time

import torch
from torch import nn

from benchmarks import bare
from benchmarks.workloads import WrongRows

_WIDTH = 1024


def training(layers, seed):
    """A transformer and AdamW, every value of them random."""
    torch.manual_seed(seed)
    model = nn.Sequential(*(nn.TransformerEncoderLayer(_WIDTH, 8, 4 * _WIDTH) for _ in range(layers)))
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.data.uniform_()
        moments = {name: torch.rand_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[parameter] = {"step": torch.tensor(1.0), **moments}
    return {"model": model, "optimizer": optimizer}


def _tensors(state):
    moments = (one for entry in state["optimizer"].state.values() for one in entry.values())
    return [*state["model"].state_dict().values(), *moments]


def _sums(state):
    return [one.view(torch.int32).numpy().sum(dtype="int32") for one in _tensors(state)]


def _peak_memory():
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


class _Ours:
    def __init__(self, setting, bucket):
        import objds.torch.checkpoints.loading
        import objds.torch.checkpoints.saving

        self._checkpoints = objds.torch.Checkpoints(objds.DataConfig(**setting.location(bucket)))

    def save(self, state):
        self._checkpoints.save(1, state)

    def load(self, state):
        self._checkpoints.load(state)


class _TorchSave:
    """Through a file, which boto3 moves in parallel parts."""

    def __init__(self, setting, bucket):
        import boto3

        self._client = boto3.client("s3", endpoint_url=f"http://{setting.endpoint}")
        self._bucket, self._path = bucket, setting.new_folder() / "state.pt"

    def save(self, state):
        torch.save({name: one.state_dict() for name, one in state.items()}, self._path)
        self._client.upload_file(self._path, self._bucket, "state.pt")
        self._path.unlink()

    def load(self, state):
        self._client.download_file(self._bucket, "state.pt", self._path)
        for name, saved in torch.load(self._path, mmap=True, weights_only=True).items():
            state[name].load_state_dict(saved)
        self._path.unlink()


WAYS = {"objds": _Ours, "torch.save": _TorchSave}


def save(setting, way, layers, buckets):
    state = training(layers, 0)
    savers = [WAYS[way](setting, bucket) for bucket in buckets]
    size, before = sum(one.nbytes for one in _tensors(state)), _peak_memory()
    for saver in savers:
        start = time.perf_counter()
        saver.save(state)
        seconds = time.perf_counter() - start
        yield {"value": seconds, "seconds": seconds, "extra": (_peak_memory() - before) / size}


def load(setting, way, layers, bucket):
    """As after a restart: into a model that has its memory, and an optimizer that has none yet."""
    state = training(layers, 0)
    expected = _sums(state)
    while True:
        state["optimizer"] = torch.optim.AdamW(state["model"].parameters())
        for parameter in state["model"].parameters():
            parameter.data.zero_()
        loader = WAYS[way](setting, bucket)
        start = time.perf_counter()
        loader.load(state)
        seconds = time.perf_counter() - start
        if _sums(state) != expected:
            raise WrongRows("The state that was loaded is not the one that was saved.")
        yield {"value": seconds, "seconds": seconds}


def bare_save(setting, url_lists):
    data = torch.rand(len(url_lists[0]) * bare.OBJECT_BYTES // 4).numpy().data.cast("B")
    bodies = [data[start : start + bare.OBJECT_BYTES] for start in range(0, len(data), bare.OBJECT_BYTES)]
    for urls in url_lists:
        start = time.perf_counter()
        bare.upload(urls, bodies)
        seconds = time.perf_counter() - start
        yield {"value": seconds, "seconds": seconds}


def bare_load(setting, objects):
    """Into memory that is mapped already, so with no page faults."""
    buffers = [torch.ones(one.size, dtype=torch.uint8).numpy().data for one in objects]
    while True:
        start = time.perf_counter()
        bare.fetch(objects, buffers)
        seconds = time.perf_counter() - start
        yield {"value": seconds, "seconds": seconds}
