"""Moves batches to a device."""

import copy
from collections.abc import Callable, MutableMapping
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


def map_tensors(function: Callable[[torch.Tensor], Any], batch: Any) -> Any:
    """`batch` with `function` applied to each tensor in its lists, tuples and mappings."""
    if isinstance(batch, torch.Tensor):
        return function(batch)
    if isinstance(batch, MutableMapping):
        mapped = copy.copy(batch)
        mapped.update({key: map_tensors(function, value) for key, value in batch.items()})
        return mapped
    if isinstance(batch, list | tuple):
        parts = [map_tensors(function, part) for part in batch]
        return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
    return batch


class Transfer:
    """`send` runs on a thread that reads ahead, and `receive` on the loop's."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = None
        if device.type == "cuda":
            # The current device is per thread, so settle here which one "cuda" means.
            index = torch.cuda.current_device() if device.index is None else device.index
            self._device = torch.device("cuda", index)
            self._stream = torch.cuda.Stream(self._device)  # type: ignore[no-untyped-call]

    def send(self, read: Callable[[], Any]) -> tuple[Any, Any]:
        """The batch on the device, and the event that marks the end of its copy."""
        if self._stream is None:
            return map_tensors(lambda tensor: tensor.to(self._device), read()), None
        torch.cuda.set_device(self._device)
        batch = read()
        with torch.cuda.stream(self._stream):
            return map_tensors(self._copy, batch), self._stream.record_event()

    def receive(self, sent: tuple[Any, Any]) -> Any:
        batch, copied = sent
        if copied is not None:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(copied)
            # Else the side stream could reuse the memory while the loop's kernels still read it.
            map_tensors(lambda tensor: tensor.record_stream(stream), batch)
        return batch

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        source = tensor.pin_memory() if tensor.device.type == "cpu" else tensor
        return source.to(self._device, non_blocking=True)
