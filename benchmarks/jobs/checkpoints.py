"""Saving and loading a model with its optimizer: by objds, by torch.save with boto3, and as bare objects."""

import resource
import time

import torch
from minio import Minio
from torch import nn

from benchmarks import bare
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
    saver = WAYS[way](setting, bucket)  # Its imports are no part of the extra memory.
    size, before = sum(one.nbytes for one in _tensors(state)), _peak_memory()
    while True:
        _empty(setting, bucket)
        seconds = _seconds(saver.save, state)
        yield {"value": seconds, "seconds": seconds, "extra": (_peak_memory() - before) / size}
        saver = WAYS[way](setting, bucket)


def load(setting, way, layers, bucket, again):
    """As after a restart, when the optimizer has no memory yet; and `again`, when it has."""
    state = training(layers)
    expected = _sums(state)

    def checked_load():
        for tensor in _tensors(state):
            tensor.zero_()
        seconds = _seconds(WAYS[way](setting, bucket).load, state)
        if _sums(state) != expected:
            raise WrongRows("The state that was loaded is not the one that was saved.")
        return seconds

    while True:
        state["optimizer"].state.clear()
        seconds = checked_load()
        yield {"value": seconds, "seconds": seconds} | ({"again": checked_load()} if again else {})


def bare_save(setting, bucket, urls):
    bodies = [torch.rand(bare.OBJECT_BYTES // 4).numpy().data.cast("B") for _ in urls]
    while True:
        _empty(setting, bucket)
        seconds = _seconds(bare.upload, urls, bodies)
        yield {"value": seconds, "seconds": seconds}


def bare_load(setting, objects):
    """Into memory that is mapped already, so with no page faults."""
    buffers = [torch.ones(one.size, dtype=torch.uint8).numpy().data for one in objects]
    while True:
        seconds = _seconds(bare.fetch, objects, buffers)
        yield {"value": seconds, "seconds": seconds}
