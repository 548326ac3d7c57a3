"""Pytrees to attributes and back. A leaf's attribute is named by its path, joined with `/`."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from objds.config import DataConfig
from objds.errors import DataError, ObjdsWarning, SchemaError
from objds.schema import NUMBER_TYPES, DataAttribute
from objds.write.saver import DataSaver

_LONE_LEAF = "value"


def flatten(tree: Any) -> dict[str, Any]:
    """A pytree's leaves by name, as a saver takes them."""
    leaves: dict[str, Any] = {}
    for path, leaf in jax.tree_util.tree_flatten_with_path(tree)[0]:
        name = "/".join(map(_step_name, path)) or _LONE_LEAF
        if name in leaves:
            raise SchemaError(f"Two leaves of the pytree would both be named {name!r}. Rename one.")
        leaves[name] = leaf
    return leaves


def attributes_of(tree: Any) -> list[DataAttribute]:
    """The attributes for a pytree of arrays whose first axis counts the rows."""
    leaves = flatten(tree)
    if not leaves:
        raise DataError("The pytree holds no arrays.")
    for name, leaf in leaves.items():
        if not getattr(leaf, "shape", ()):
            raise DataError(
                f"Leaf {name!r} is {leaf!r:.80}, and every leaf must be an array with one entry a row. JAX takes "
                "a list of numbers for as many leaves: convert it with numpy.asarray."
            )
    return [DataAttribute(name, leaf.dtype, leaf.shape[1:]) for name, leaf in leaves.items()]


def save(config: DataConfig, tree: Any, **options: Any) -> None:
    """Publish a pytree's rows. Attributes that are neither declared nor stored are taken from its leaves."""
    attributes = attributes_of(tree)
    undeclared = isinstance(config, DataConfig) and config.attributes is None
    if undeclared and (options.get("refresh") or not config.get_length):
        config = config.replace(attributes=attributes)
    with DataSaver(config, **options) as saver:
        saver(flatten(tree))


def nested(names: Sequence[str]) -> dict[str, Any]:
    """A nested dict with a leaf for each name, split at `/`."""
    tree: dict[str, Any] = {}
    for name in names:
        *groups, last = name.split("/")
        node = tree
        for group in groups:
            node = node.setdefault(group, {})
        node[last] = 0
    return tree


def jax_dtypes(attributes: Sequence[DataAttribute]) -> dict[str, np.dtype[Any]]:
    """Each attribute's dtype in JAX, which narrows 64 bits to 32 unless x64 is enabled."""
    for one in attributes:
        if one.varies or one.type not in NUMBER_TYPES:
            raise SchemaError(f"JAX has no array for {one!r}. Leave it out, with columns= or like=.")
    dtypes = {one.name: np.dtype(jax.dtypes.canonicalize_dtype(one.dtype)) for one in attributes}
    if rounded := [
        one.name for one in attributes if one.dtype.kind in "fc" and dtypes[one.name] != one.dtype
    ]:
        message = f"JAX will round {rounded} to single precision. Set jax_enable_x64 to keep them as stored."
        warnings.warn(message, ObjdsWarning, stacklevel=4)
    return dtypes


def narrowed(batch: Mapping[str, np.ndarray], name: str, dtype: np.dtype[Any]) -> np.ndarray:
    """A column cast to JAX's dtype. Integers that don't fit are refused, where JAX would let them wrap around."""
    stored = batch[name]
    if isinstance(stored, list):
        raise DataError(
            f"The rows of a batch have {name!r} in differing shapes. Give them one in the transform."
        )
    values = stored.astype(dtype, copy=False)
    if values is not stored and dtype.kind in "iu" and (lost := values != stored).any():
        raise DataError(
            f"Attribute {name!r} holds {stored[lost][0]}, which doesn't fit JAX's {dtype}. Set jax_enable_x64."
        )
    return values


def _step_name(step: Any) -> str:
    return str(next((getattr(step, field) for field in ("key", "name", "idx") if hasattr(step, field)), step))
