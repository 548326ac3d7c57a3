"""Saving and loading a model with its optimizer: by objds, and by torch.save with boto3."""

import time

import torch
from minio import Minio
from torch import nn

from benchmarks.workloads import WrongRows

_WIDTH = 1024


def training(layers):
    """A transformer and AdamW, every value of them random."""
    torch.manual_seed(0)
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


def _seconds(work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def _empty(setting, bucket):
    """Or the server would slow down as its page cache grows, which in a VM costs more than the upload."""
    client = Minio(
        setting.direct_endpoint, access_key=setting.access_key, secret_key=setting.secret_key, secure=False
    )
    for item in client.list_objects(bucket_name=bucket, recursive=True):
        client.remove_object(bucket_name=bucket, object_name=item.object_name)


def save(setting, way, layers, bucket):
    state = training(layers)
    while True:
        _empty(setting, bucket)
        seconds = _seconds(WAYS[way](setting, bucket).save, state)
        yield {"value": seconds, "seconds": seconds}


def load(setting, way, layers, bucket):
    """As after a restart, when the optimizer has no memory yet."""
    state = training(layers)
    expected = _sums(state)
    while True:
        state["optimizer"].state.clear()
        for tensor in _tensors(state):
            tensor.zero_()
        seconds = _seconds(WAYS[way](setting, bucket).load, state)
        if _sums(state) != expected:
            raise WrongRows("The state that was loaded is not the one that was saved.")
        yield {"value": seconds, "seconds": seconds}
