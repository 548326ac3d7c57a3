"""Tensors as bytes, whatever their dtype, layout or device."""

import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from objds.threads import each

T = TypeVar("T")
R = TypeVar("R")

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_sharded(tensor: object) -> bool:
    """Whether it is a DTensor, whose module has moved between releases of torch."""
    return isinstance(tensor, torch.Tensor) and hasattr(tensor, "device_mesh")


def is_partial(tensor: Any) -> bool:
    return is_sharded(tensor) and any(one.is_partial() for one in tensor.placements)


def local_part(tensor: Any) -> torch.Tensor:
    local: torch.Tensor = tensor.to_local() if is_sharded(tensor) else tensor
    return local


def is_dense(value: object) -> bool:
    """Whether it is a tensor with one stored value for each index."""
    return (
        isinstance(value, torch.Tensor)
        and value.layout == torch.strided
        and not (value.is_quantized or value.is_nested or torch.nn.parameter.is_lazy(value))
    )


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as integers, which every kernel can copy. Many small dtypes can't be."""
    return tensor.view(_INTEGERS.get(tensor.element_size(), tensor.dtype))


def memory_of(tensor: torch.Tensor) -> memoryview | None:
    """The tensor's own bytes, if they lie in order in this process's memory."""
    if tensor.device.type != "cpu" or not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        return None
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


def copied(tensor: torch.Tensor) -> torch.Tensor:
    """In order, on the CPU."""
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    bits(copy).copy_(bits(tensor.resolve_conj().resolve_neg()))
    return copy


def bytes_of(tensor: torch.Tensor) -> memoryview:
    return memory_of(tensor) or memory_of(copied(tensor)) or memoryview(b"")


def identity(tensor: torch.Tensor) -> tuple[Any, ...]:
    """The same for tied weights."""
    local = local_part(tensor)
    layout = local.shape, local.stride(), local.dtype, local.is_conj(), local.is_neg()
    return local.device, local.data_ptr(), *layout


def finish_kernels(tensors: Iterable[torch.Tensor]) -> None:
    """Worker threads have CUDA streams of their own, which don't wait for the caller's."""
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.synchronize(device)


def on_threads(task: Callable[[T], R], items: Iterable[T], threads: int) -> list[R]:
    """An error is raised only once no task is running, since tasks read and write the caller's tensors."""
    failures: list[Exception] = []
    failed, in_inference = threading.Event(), torch.is_inference_mode_enabled()

    def guarded(item: T) -> Any:
        try:
            with torch.inference_mode(in_inference), torch.no_grad():
                return None if failed.is_set() else task(item)
        except Exception as error:
            failures.append(error)
            failed.set()

    results = list(each(guarded, items, threads))
    if failures:
        raise failures[0]
    return results
