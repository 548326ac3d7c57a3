"""Tensors as bytes, whatever their dtype, layout or device."""

import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from objds.store.transfers import Transfers

T = TypeVar("T")
R = TypeVar("R")

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_sharded(tensor: object) -> bool:
    """Whether it is a DTensor, whose module has moved between releases of torch."""
    return isinstance(tensor, torch.Tensor) and hasattr(tensor, "device_mesh")


def local_part(tensor: Any) -> torch.Tensor:
    """The plain tensor that holds this rank's values, if `obstacle` finds nothing."""
    local = _shard_of(tensor)
    while _is_wrapper(local):
        (inner,) = local.__tensor_flatten__()[0]
        local = getattr(local, inner)
    plain: torch.Tensor = local.as_subclass(torch.Tensor)
    return plain


def obstacle(tensor: Any) -> str | None:
    """Why a tensor can't be read or written as one box of memory, as text to follow its name; or None."""
    if hasattr(type(tensor), "local_shards"):
        return "is a ShardedTensor, and only DTensors can be sharded"
    if is_sharded(tensor) and any(one.is_partial() for one in tensor.placements):
        return "is a partial sum"
    if is_sharded(tensor) and _is_interleaved(tensor):
        return "has interleaved shards (redistribute it to Shard or Replicate)"
    local = _shard_of(tensor)
    if local.is_nested or local.is_mkldnn or (_is_wrapper(local) and not _shows_inner_values(local)):
        return (
            f"is a {type(local).__name__} that is made of other tensors (put its parts or its dequantized "
            "values into the state, or leave it out)"
        )
    return None


def _shard_of(tensor: Any) -> Any:
    tensor = tensor.detach()
    return tensor.to_local() if is_sharded(tensor) else tensor


def _is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether its class decides what its values are. Such a tensor has, as a rule, no memory of its own."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _shows_inner_values(wrapper: Any) -> bool:
    """Whether a wrapper's values are those of its inner tensor: true of float8 training, not of quantized weights."""
    try:
        inner = local_part(wrapper)
        if (inner.shape, inner.dtype) != (wrapper.shape, wrapper.dtype):
            return False
        shown = torch.empty_like(inner)
        shown.copy_(wrapper)
        return torch.equal(bits(shown), bits(inner))
    except Exception:  # It has several tensors, or doesn't tell, or can't be copied; each in its own way.
        return False


def _is_interleaved(tensor: Any) -> bool:
    """A strided shard is one box only where later dimensions of the mesh split it again, as in FSDP over TP."""
    axes = [getattr(one, "dim", None) for one in tensor.placements]
    for place, placement in enumerate(tensor.placements):
        later = (tensor.device_mesh.size(i) for i in range(place + 1, len(axes)) if axes[i] == axes[place])
        if getattr(placement, "split_factor", 1) not in (1, math.prod(later)):
            return True
    return False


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
    """A contiguous copy on the CPU."""
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    bits(copy).copy_(bits(tensor.resolve_conj().resolve_neg()))
    return copy


def bytes_of(tensor: torch.Tensor) -> memoryview:
    return memory_of(tensor) or memory_of(copied(tensor)) or memoryview(b"")


def identity(tensor: torch.Tensor) -> tuple[Any, ...]:
    """A key that is equal for tied weights, while they live. On a device without addresses nothing is tied."""
    local = local_part(tensor)
    layout = local.shape, local.stride(), local.dtype, local.is_conj(), local.is_neg()
    return local.device, local.data_ptr() or object(), *layout


def finish_kernels(tensors: Iterable[torch.Tensor]) -> None:
    """Wait for the tensors' devices, since our threads' CUDA streams don't wait for the caller's."""
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.synchronize(device)


def on_threads(
    task: Callable[[T], R], items: Iterable[T], queue: Transfers, memory: Callable[[T], int] = lambda _: 0
) -> list[R]:
    """Run a task for each item. Errors are raised only once none is running, since they use the caller's tensors."""
    in_inference = torch.is_inference_mode_enabled()

    def in_callers_mode(item: T) -> R:
        with torch.inference_mode(in_inference), torch.no_grad():
            return task(item)

    return list(queue.each(in_callers_mode, items, memory))
