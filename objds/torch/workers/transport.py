"""How a batch leaves a loader's worker.

torch sends each tensor through new shared memory of its own, at the price of a handshake. Small ones are quicker
through the pipe, and large ones through the worker's ring.
"""

from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from objds.torch.workers import ring


def piped(value: Any) -> Any:
    """A stand-in that crosses to the parent process quickly, and unpickles as `value`."""
    plain = type(value) is torch.Tensor and value.is_cpu and value.layout is torch.strided
    if plain and not (value.requires_grad or value.is_nested or value.is_quantized or value.is_shared()):
        return _Bytes(value) if value.nbytes else value
    return value


class _Bytes:
    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def __reduce__(self) -> tuple[Any, ...]:
        tensor = self._tensor.resolve_conj().resolve_neg().contiguous()
        data = tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy()
        return _from_bytes, (data, tensor.dtype, tuple(tensor.shape))

    def _reduce_for_queue(self) -> tuple[Any, ...]:
        """Only what goes to another process may use the ring: a deep copy, say, would never give its slot back."""
        _, (data, *form) = plain = self.__reduce__()
        if len(data) <= ring.LEAST_BYTES or get_worker_info() is None:
            return plain
        loan = ring.lend(data)
        return (_same, (self._tensor,)) if loan is None else (_from_loan, (loan, *form))


ForkingPickler.register(_Bytes, _Bytes._reduce_for_queue)


def _from_bytes(data: np.ndarray, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.from_numpy(data).view(dtype).view(shape)


def _from_loan(loan: ring.Loan, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return _from_bytes(ring.take(loan), dtype, shape)


def _same(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


class PipedList(list[Any]):
    __copy__ = list.copy  # Else copy.copy would go by __reduce__, and keep the stand-ins.

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(map(piped, self)),)


class PipedDict(dict[Any, Any]):
    __copy__ = dict.copy

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ({key: piped(value) for key, value in self.items()},)
