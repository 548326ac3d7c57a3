"""Python values to and from a manifest's trees. Only the types named here are ever made."""

import base64
import math
from argparse import Namespace
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from objds.errors import DataError, FormatError
from objds.format.runs.trees import MAX_DEPTH, Node, joined
from objds.torch.checkpoints.stateful import stateful
from objds.torch.checkpoints.tensors import bytes_of, dtype_name, is_dense, is_partial, is_sharded

_MAPPINGS: dict[str, Any] = {"OrderedDict": OrderedDict, "Counter": Counter}
_SEQUENCES: dict[str, Any] = {"Size": torch.Size, "set": set, "frozenset": frozenset}
_COMPRESSED_ROWS = (torch.sparse_csr, torch.sparse_bsr)


class Encoder:
    """Turns values into trees, and collects their tensors."""

    def __init__(self) -> None:
        self.tensors: list[tuple[str, torch.Tensor]] = []

    def encode(self, value: Any, name: str = "", depth: int = 0) -> Node:
        if depth > MAX_DEPTH:
            raise DataError(f"{name[:200]!r} is nested more than {MAX_DEPTH} deep, or contains itself.")
        kind = type(value)

        def below(values: Any) -> list[Node]:
            return [self.encode(one, joined(name, place), depth + 1) for place, one in enumerate(values)]

        if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
            return value
        if isinstance(value, torch.Tensor):
            return self._tensor(value, name, below)
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
            if kind is not np.ma.MaskedArray and value.dtype.char not in "gG":
                array = np.require(value, value.dtype.newbyteorder("="), ["C", "W"])
                form = "array" if isinstance(value, np.ndarray) else "scalar"
                return {**self._tensor(torch.from_numpy(array), name, below), "as": form}
        elif holder := stateful(value):
            node = self.encode(holder.get(), name, depth + 1)
            return {**node, "about": holder.about} if holder.about else node
        elif isinstance(value, Mapping | Namespace):
            return self._mapping(value, name, depth + 1)
        elif kind is list:
            return below(value)
        elif kind is tuple:
            return {"tuple": below(value)}
        elif kind in _SEQUENCES.values():
            items = below(value)  # A set's order differs between processes, whose states are compared.
            return {"tuple": items if kind is torch.Size else sorted(items, key=repr), "type": kind.__name__}
        elif kind is deque:
            return {"tuple": below(value), "type": "deque", "maxlen": value.maxlen}
        elif kind in (float, complex, torch.device):
            return {kind.__name__: str(value)}
        elif kind is torch.dtype:
            return {"dtype": dtype_name(value)}
        elif kind is bytes:
            return {"bytes": base64.b64encode(value).decode()}
        elif isinstance(value, Path):
            return {"path": str(value)}
        raise DataError(
            f"{name!r} is a {kind.__name__}, which only pickle could store. Give it state_dict() and "
            "load_state_dict(), or turn it into tensors, numbers, text, lists and dicts."
        )

    def _mapping(self, value: Any, name: str, depth: int) -> Node:
        items = vars(value).items() if isinstance(value, Namespace) else value.items()
        node: Node = {
            "dict": [[self.encode(k, name, depth), self.encode(v, joined(name, k), depth)] for k, v in items]
        }
        if type(value) in (*_MAPPINGS.values(), Namespace):
            node["type"] = type(value).__name__
        if type(value) is OrderedDict and hasattr(value, "_metadata"):  # the modules' versions
            node["metadata"] = self.encode(value._metadata, name, depth)
        return node

    def _tensor(self, tensor: Any, name: str, below: Callable[[Any], list[Node]]) -> Node:
        if problem := _unstorable(tensor):
            raise DataError(f"{name!r} can't be saved: it {problem}.")
        tensor = tensor.detach()
        if tensor.is_quantized:
            return {"quantized": below(_quantized_parts(tensor))}
        if not is_dense(tensor):
            return {"sparse": below(_sparse_parts(tensor))}
        self.tensors.append((name, tensor))
        return {"tensor": len(self.tensors) - 1}


def _unstorable(tensor: Any) -> str | None:
    if hasattr(type(tensor), "local_shards"):
        return "is a ShardedTensor, and only DTensors can be sharded"
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return "has no values yet"
    if is_sharded(tensor):
        return "is a partial sum" if is_partial(tensor) else None
    if hasattr(tensor, "__tensor_flatten__") or tensor.is_nested or tensor.is_mkldnn:
        return f"is a {type(tensor).__name__} that is made of other tensors"
    return None


def _sparse_parts(tensor: torch.Tensor) -> list[Any]:
    if tensor.layout == torch.sparse_coo:
        parts = [tensor._indices(), tensor._values(), tensor.is_coalesced()]
    elif tensor.layout in _COMPRESSED_ROWS:
        parts = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    else:
        parts = [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return [str(tensor.layout).removeprefix("torch."), tensor.shape, *parts]


def _sparse(layout: str, shape: torch.Size, *parts: Any) -> torch.Tensor:
    if layout == "sparse_coo":
        indices, values, is_coalesced = parts
        return torch.sparse_coo_tensor(
            indices, values, shape, is_coalesced=is_coalesced, check_invariants=True
        )
    first, second, values = parts
    return torch.sparse_compressed_tensor(
        first, second, values, shape, layout=_named(layout, torch.layout), check_invariants=True
    )


def _quantized_parts(tensor: torch.Tensor) -> list[Any]:
    parts = [tensor.dtype, tensor.shape, tensor.int_repr()]
    if tensor.qscheme() == torch.per_tensor_affine:
        return [*parts, tensor.q_scale(), tensor.q_zero_point(), None]
    scales, zeros = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return [*parts, scales, zeros, tensor.q_per_channel_axis()]


def _quantized(
    dtype: torch.dtype, shape: torch.Size, integers: torch.Tensor, scale: Any, zero: Any, axis: int | None
) -> torch.Tensor:
    if axis is None:
        tensor = torch._empty_affine_quantized(shape, scale=scale, zero_point=zero, dtype=dtype)
    else:
        tensor = torch._empty_per_channel_affine_quantized(
            shape, scales=scale, zero_points=zero, axis=axis, dtype=dtype
        )
    memory = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    # Types of 2 and 4 bits get room for padded rows, but are packed end to end.
    memory.numpy()[: integers.nbytes] = np.frombuffer(bytes_of(integers), np.uint8)
    return tensor


def _named(name: str, kind: type) -> Any:
    if not isinstance(found := vars(torch).get(name), kind):
        raise FormatError(f"The checkpoint has the {kind.__name__} {name!r:.50}, which this torch lacks.")
    return found


def dtype_named(name: str) -> torch.dtype:
    dtype: torch.dtype = _named(name, torch.dtype)
    return dtype


_SCALARS: dict[str, Callable[[str], Any]] = {
    "float": float,
    "complex": complex,
    "device": torch.device,
    "dtype": dtype_named,
    "bytes": base64.b64decode,
    "path": Path,
}


def decode(node: Node, tensor_at: Callable[[Node], torch.Tensor]) -> Any:
    """`tensor_at` gives the loaded tensor for a tensor's node."""

    def value_of(child: Node) -> Any:
        return decode(child, tensor_at)

    if isinstance(node, list):
        return list(map(value_of, node))
    if not isinstance(node, dict):
        return node
    if "tensor" in node:
        tensor = tensor_at(node)
        return tensor if "as" not in node else tensor.numpy() if node["as"] == "array" else tensor.numpy()[()]
    kind = node.get("type")
    if "dict" in node:
        items = {value_of(key): value_of(child) for key, child in node["dict"]}
        mapping = Namespace(**items) if kind == "Namespace" else _MAPPINGS.get(kind or "", dict)(items)
        if "metadata" in node:
            mapping._metadata = value_of(node["metadata"])
        return mapping
    if "tuple" in node:
        values = value_of(node["tuple"])
        return deque(values, node["maxlen"]) if kind == "deque" else _SEQUENCES.get(kind or "", tuple)(values)
    for tag, content in node.items():
        if tag in ("sparse", "quantized"):
            return (_sparse if tag == "sparse" else _quantized)(*value_of(content))
        if tag in _SCALARS:
            return _SCALARS[tag](content)
    raise FormatError(
        f"The checkpoint holds a {list(node)!r:.60}, which this objds doesn't know. Upgrade it."
    )
