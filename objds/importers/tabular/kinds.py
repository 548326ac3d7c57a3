"""The families of Arrow's types."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def is_list(kind: Any) -> bool:
    return _is_any(kind, "list", "large_list", "fixed_size_list", "list_view", "large_list_view")


def is_text(kind: Any) -> bool:
    return _is_any(kind, "string", "large_string", "string_view")


def is_binary(kind: Any) -> bool:
    return _is_any(kind, "binary", "large_binary", "fixed_size_binary", "binary_view")


def is_time(kind: Any) -> bool:
    return _is_any(kind, "timestamp", "date", "time", "duration")


def is_number(kind: Any) -> bool:
    return _is_any(kind, "boolean", "integer", "floating") or is_time(kind)


def is_file(kind: Any) -> bool:
    """Whether this is the struct in which Hugging Face stores a file."""
    return pa.types.is_struct(kind) and {child.name for child in kind} == {"bytes", "path"}


def storage_type(kind: Any) -> Any:
    """An Arrow type without the extension or encoding around it."""
    if isinstance(kind, pa.BaseExtensionType):
        return storage_type(kind.storage_type)
    return storage_type(kind.value_type) if _is_any(kind, "dictionary", "run_end_encoded") else kind


def storage(array: Any) -> Any:
    if isinstance(array, pa.ExtensionArray):
        return storage(array.storage)
    if pa.types.is_run_end_encoded(array.type):
        return storage(pc.run_end_decode(array))
    return storage(array.dictionary_decode()) if pa.types.is_dictionary(array.type) else array


def list_lengths(lists: Any) -> np.ndarray:
    """0 for a null, which `flatten` passes over."""
    return np.asarray(pc.list_value_length(lists).fill_null(0), "int64")


def _is_any(kind: Any, *names: str) -> bool:
    return any(getattr(pa.types, f"is_{name}")(kind) for name in names)
