"""Moves batches to a device."""

import copy
import dataclasses
import threading
from collections.abc import Callable, MutableMapping
from typing import Any

import torch

from objds.errors import ConfigError
from objds.loading.stages.buffers import Reused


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


class Transfer:
    """Made on the loop's thread, which also calls `receive`. Any number of threads may `send`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._own = threading.local()
        if device.type == "cuda":
            # The current device and stream are per thread, so settle here which are meant.
            index = torch.cuda.current_device() if device.index is None else device.index
            self._device = torch.device("cuda", index)
            self._loop_stream = torch.cuda.current_stream(self._device)

    def send(self, batch: Any) -> tuple[Any, list[torch.Tensor]]:
        """The batch, all on the device by now, and those of its tensors that a side stream made."""
        if self._device.type != "cuda":
            return map_movable(self._moved, batch), []
        own, copies = self._own, list[torch.Tensor]()
        if not hasattr(own, "stream"):
            own.stream = torch.cuda.Stream(self._device)  # type: ignore[no-untyped-call]
            own.pinned = Reused(
                lambda size: torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()
            )

        def move(value: Any) -> Any:
            if not _is_dense(value):  # Its tensors are out of reach of record_stream.
                with torch.cuda.stream(self._loop_stream):
                    return self._moved(value)
            with torch.cuda.stream(own.stream):
                copies.append(staged(value, own.pinned, len(copies)).to(self._device, non_blocking=True))
            return copies[-1]

        try:
            with torch.cuda.device(self._device):
                return map_movable(move, batch), copies
        finally:
            own.stream.synchronize()  # The next batch overwrites the pinned buffers.

    def receive(self, sent: tuple[Any, list[torch.Tensor]]) -> Any:
        batch, copies = sent
        # Else the side stream could reuse the memory while the loop's kernels still read it.
        for tensor in copies:
            tensor.record_stream(torch.cuda.current_stream(self._device))
        return batch

    def _moved(self, value: Any) -> Any:
        moved = value.to(self._device)
        return value if moved is None else moved  # Some move in place.


def staged(tensor: torch.Tensor, buffers: Reused, name: object) -> torch.Tensor:
    """A copy in one of the buffers. It keeps its layout, such as channels-last."""
    memory = torch.from_numpy(buffers.empty(name, (tensor.nbytes,))).view(tensor.dtype)
    return memory.as_strided(tensor.shape, torch.empty_like(tensor, device="meta").stride()).copy_(tensor)


def _is_dense(value: Any) -> bool:
    plain = type(value) is torch.Tensor and value.is_cpu and value.layout is torch.strided
    return plain and not (value.is_nested or value.is_quantized or value.requires_grad) and value.nbytes > 0
