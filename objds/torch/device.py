"""Moves batches to a device, and gives our threads the GPU of the loop that they work for."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

import torch

from objds.errors import ConfigError


def checked_device(device: torch.device | str | int) -> torch.device:
    try:
        checked = torch.device(device)
        torch.empty(0, device=checked)
    except (RuntimeError, TypeError, AssertionError, ImportError) as error:
        raise ConfigError(f"device={device!r} can't be used here: {error}") from error
    return checked


def map_movable(function: Callable[[Any], Any], batch: Any) -> Any:
    """`batch` with `function` applied to all that has a `to` method, in its lists, tuples, mappings and dataclasses."""
    # First, because a PackedSequence is a tuple too, and one of its tensors must stay on the CPU.
    if callable(getattr(batch, "to", None)):
        return function(batch)
    if isinstance(batch, MutableMapping):
        mapped = copy.copy(batch)
        mapped.update({key: map_movable(function, value) for key, value in batch.items()})
        return mapped
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        moved = copy.copy(batch)  # Not made anew, which would run its __post_init__ twice.
        for field in dataclasses.fields(batch):
            if hasattr(batch, field.name):
                object.__setattr__(moved, field.name, map_movable(function, getattr(batch, field.name)))
        return moved
    if isinstance(batch, list | tuple):
        parts = [map_movable(function, part) for part in batch]
        return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
    return batch


def callers_gpu() -> Callable[[], AbstractContextManager[Any]]:
    """Makes contexts in which another thread has the caller's CUDA device and stream, which are per thread."""
    if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return nullcontext
    return partial(torch.cuda.stream, torch.cuda.current_stream())


@cache
def _copy_stream(index: int) -> torch.cuda.Stream:
    """The copy stream of a GPU.

    There is only one: torch deals streams from a pool of 32, so more would share NCCL's.
    """
    return torch.cuda.Stream(index)  # type: ignore[no-untyped-call]


class Transfer:
    """Copies batches to a device.

    The loop's thread creates it and calls `receive`; any number of threads may `send`.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        if device.type == "cuda":
            # The current device and stream are per thread, so settle here which are meant.
            index = torch.cuda.current_device() if device.index is None else device.index
            self._device = torch.device("cuda", index)
            self._loop_stream, self._copy_stream = torch.cuda.current_stream(index), _copy_stream(index)

    def send(self, batch: Any) -> tuple[Any, list[torch.Tensor]]:
        """Copy a batch to the device. Returns it, and those of its tensors that were allocated on the copy stream."""
        if self._device.type != "cuda":
            return map_movable(self._moved, batch), []
        copies: list[torch.Tensor] = []

        def move(value: Any) -> Any:
            if not _is_dense(value):  # Its tensors are out of reach of record_stream.
                with torch.cuda.stream(self._loop_stream):
                    return self._moved(value)
            with torch.cuda.stream(self._copy_stream):
                copies.append(_pinned(value).to(self._device, non_blocking=True))
            return copies[-1]

        with torch.cuda.device(self._device):
            moved = map_movable(move, batch)
            self._copy_stream.synchronize()
        return moved, copies

    def receive(self, sent: tuple[Any, list[torch.Tensor]]) -> Any:
        batch, copies = sent
        # Else the side stream could reuse the memory while the loop's kernels still read it.
        for tensor in copies:
            tensor.record_stream(torch.cuda.current_stream(self._device))
        return batch

    def _moved(self, value: Any) -> Any:
        moved = value.to(self._device)
        return value if moved is None else moved  # Some move in place.


def _pinned(tensor: torch.Tensor) -> torch.Tensor:
    """A pinned copy that keeps the layout, such as channels-last. torch's allocator reuses the memory.

    Keep none of it here: a forked worker that freed it would call CUDA, and die.
    """
    return tensor if tensor.is_pinned() else torch.empty_like(tensor, pin_memory=True).copy_(tensor)


def _is_dense(value: Any) -> bool:
    plain = type(value) is torch.Tensor and value.is_cpu and value.layout is torch.strided
    return plain and not (value.is_nested or value.is_quantized or value.requires_grad) and value.nbytes > 0
