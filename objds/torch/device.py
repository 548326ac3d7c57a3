"""Reads batches ahead on a thread, and moves them to a device."""

import copy
import queue
import threading
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch

from objds.errors import ConfigError

BATCHES_AHEAD = 2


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


class ReadAhead:
    """An iterator over `batches` on `device`. An error in reading is raised in the place of its batch."""

    def __init__(self, batches: Iterator[Any], device: torch.device) -> None:
        self._device = device
        self._stream = None
        if device.type == "cuda":
            # The current device is per thread, so settle here which one "cuda" means.
            index = torch.cuda.current_device() if device.index is None else device.index
            self._device = torch.device("cuda", index)
            self._stream = torch.cuda.Stream(self._device)  # type: ignore[no-untyped-call]
        self._ready: queue.SimpleQueue[tuple[Any, Any, BaseException | None]] = queue.SimpleQueue()
        self._permits: queue.SimpleQueue[None] = queue.SimpleQueue()
        for _ in range(BATCHES_AHEAD):
            self._permits.put(None)
        self._stopped = False
        self._thread = threading.Thread(target=self._work, args=(batches,), name="objds-device", daemon=True)
        self._thread.start()

    def __iter__(self) -> "ReadAhead":
        return self

    def __next__(self) -> Any:
        batch, copied, error = self._ready.get()
        self._permits.put(None)
        if error is not None:
            raise error
        if copied is not None:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(copied)
            # Else the side stream could reuse the memory while the loop's kernels still read it.
            map_tensors(lambda tensor: tensor.record_stream(stream), batch)
        return batch

    def stop(self, wait: float | None) -> None:
        """End the thread after the read that it is in, waiting up to `wait` seconds for that."""
        self._stopped = True
        self._permits.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join(wait)

    def _work(self, batches: Iterator[Any]) -> None:
        if self._stream is not None:
            torch.cuda.set_device(self._device)
        while self._permits.get() is None and not self._stopped:
            try:
                self._ready.put((*self._move(next(batches)), None))
            except BaseException as error:
                self._ready.put((None, None, error))

    def _move(self, batch: Any) -> tuple[Any, Any]:
        if self._stream is None:
            return map_tensors(lambda tensor: tensor.to(self._device), batch), None
        with torch.cuda.stream(self._stream):
            return map_tensors(self._copy, batch), self._stream.record_event()

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        source = tensor.pin_memory() if tensor.device.type == "cpu" else tensor
        return source.to(self._device, non_blocking=True)
