"""From whatever users hold their numbers in to NumPy arrays."""

import sys
from collections import deque
from typing import Any

import numpy as np

from objds.datatypes.casts import Refused
from objds.datatypes.shapes import MAX_DIMENSIONS

LISTS = (list, tuple, deque)
_EXACT_IN_FLOAT64 = 2**53


def to_array(value: Any) -> np.ndarray:
    """A value as an array with the same numbers, without a copy if possible."""
    if type(value) is np.ndarray:
        return value
    if _is_tensor(value):
        return _from_tensor(value)
    if not isinstance(value, LISTS):
        require_no_gaps(value)
        try:
            return np.asarray(value)
        except (ValueError, TypeError, RuntimeError) as error:
            raise Refused(f"NumPy can't read this {type(value).__name__}: {error!s:.200}") from None
    items = _without_tensors(value, MAX_DIMENSIONS + 1)
    try:
        array = np.asarray(items)
    except (ValueError, TypeError, RuntimeError):
        raise Refused("its parts differ in shape") from None
    # NumPy turns integers into floats to put them beside floats, or beside integers of the other sign.
    if (
        array.dtype.kind in "fc"
        and array.size
        and (np.abs(array.astype(np.complex128)) >= _EXACT_IN_FLOAT64).any()
    ):
        return np.array(items, dtype=object)
    return np.array(items, dtype=object) if array.dtype.kind in "SU" else array


def require_no_gaps(value: Any) -> None:
    """Refuse masked values and Arrow's nulls, which NumPy would turn into the hidden value or NaN."""
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise Refused(
            "a masked value has nothing to store; fill it first",
            int(np.atleast_1d(value.mask).nonzero()[0][0]),
        )
    if type(value).__module__.startswith("pyarrow") and hasattr(value, "null_count") and value.null_count:
        raise Refused("a null has nothing to store; fill it first", value.is_null().to_pylist().index(True))


def _is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _without_tensors(items: Any, depth: int) -> Any:
    if not depth:
        raise Refused(f"it is nested more than {MAX_DIMENSIONS} deep")
    if set(map(type, items)) <= {int, float, bool, np.ndarray}:
        return items
    return [
        _without_tensors(item, depth - 1)
        if isinstance(item, LISTS)
        else to_array(item)
        if _is_tensor(item) or isinstance(item, np.ma.MaskedArray)
        else item
        for item in items
    ]


def _from_tensor(tensor: Any) -> np.ndarray:
    torch = sys.modules["torch"]
    if tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        raise Refused("a meta, nested or quantized tensor can't be stored; pass an ordinary one")
    tensor = tensor.detach().cpu().to_dense()
    if tensor.dtype == torch.bfloat16:
        import ml_dtypes

        return np.asarray(tensor.resolve_neg().view(torch.int16).numpy().view(ml_dtypes.bfloat16))
    if tensor.dtype == torch.complex32:
        tensor = tensor.to(torch.complex64)
    elif tensor.is_floating_point() and tensor.element_size() == 1:
        tensor = tensor.float()
    try:
        return np.asarray(tensor.numpy(force=True))
    except TypeError:
        raise Refused(f"a tensor of {tensor.dtype} can't be stored; convert it first") from None
