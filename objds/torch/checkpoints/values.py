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
from objds.format.checkpoints.trees import MAX_DEPTH, Node, fields, joined
from objds.torch.checkpoints.optimizers import Names, is_by_position
from objds.torch.checkpoints.stateful import Stateful, partitioned, stateful
from objds.torch.checkpoints.tensors import bytes_of, dtype_name, is_dense, obstacle

SHARED_BY = "shared_by"
"""Tags a dict of which each of these ranks has some items. They are put together before it is stored."""

_MAPPINGS: dict[str, Any] = {"OrderedDict": OrderedDict, "Counter": Counter}
_SEQUENCES: dict[str, Any] = {"Size": torch.Size, "set": set, "frozenset": frozenset}
_COMPRESSED_ROWS = (torch.sparse_csr, torch.sparse_bsr)


class Encoder:
    """Turns values into trees, and collects their tensors."""

    def __init__(self, models: Mapping[str, torch.nn.Module], is_alone: bool) -> None:
        self.tensors: list[tuple[str, torch.Tensor]] = []
        self._owners: dict[str, torch.nn.Module | torch.Tensor] = dict(models)
        self._optimizers: list[tuple[Any, dict[str, Any]]] = []
        self._is_alone = is_alone

    def encode_state(self, state: Mapping[str, Any]) -> Node:
        tree = self.encode(state)
        for optimizer, about in self._optimizers:  # Its model may come after it.
            about["names"] = Names.of(optimizer, self._owners).to_save()
        return tree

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
            return self._object(value, holder, name, depth + 1)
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

    def _object(self, value: Any, holder: Stateful, name: str, depth: int) -> Node:
        zero = partitioned(value)
        is_part = zero is not None and zero.world_size > 1
        # A process that saves alone has the whole only after the caller's `consolidate_state_dict()`.
        state = value.state_dict() if is_part and self._is_alone else holder.get()
        node = self.encode(state, name, depth)
        if holder.about is None:
            return node
        if is_part and not self._is_alone:
            fields(node)["state"][SHARED_BY] = torch.distributed.get_process_group_ranks(zero.process_group)
        if isinstance(value, torch.nn.Module):
            self._owners[name] = value
        elif isinstance(value, torch.optim.Optimizer) and is_by_position(state):
            self._optimizers.append((value, holder.about))
        return {**node, "about": holder.about}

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
        is_empty = torch.nn.parameter.is_lazy(tensor) or tensor.is_meta
        if problem := "has no values yet" if is_empty else obstacle(tensor):
            raise DataError(f"{name!r} can't be saved: it {problem}.")
        if tensor.requires_grad:
            self._owners[name] = tensor
        tensor = tensor.detach()
        if tensor.is_quantized:
            return {"quantized": below(_quantized_parts(tensor))}
        if not is_dense(tensor):
            return {"sparse": below(_sparse_parts(tensor))}
        self.tensors.append((name, tensor))
        return {"tensor": len(self.tensors) - 1}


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
    """The Python value of a node. `tensor_at` gives the loaded tensor for a tensor's node."""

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
