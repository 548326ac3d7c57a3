"""Stand-ins for the types that both Parquet and JSON lack."""

from typing import Any

import numpy as np

from objds.sources.reader import Reader

Batch = dict[str, Any]
BATCH_BYTES = 8 * 2**20


def portable_numbers(values: np.ndarray) -> np.ndarray:
    """bfloat16 as float32, which holds it exactly, and complex numbers as a last dimension of two."""
    if values.dtype.kind == "c":
        return np.stack([values.real, values.imag], axis=-1)
    return values.astype(np.float32) if values.dtype.name == "bfloat16" else values


def binary_strings(reader: Reader) -> set[str]:
    """The `string` attributes with a value that is not UTF-8. A column has one type, so this comes first."""
    names = [attribute.name for attribute in reader.attributes if attribute.type == "string"]
    binary = set()
    for _, columns in reader.view.scan(reader.plan_for(names)) if names else ():
        for name, column in zip(names, columns, strict=True):
            try:
                b"\n".join(column.reshape(-1).tolist()).decode()
            except UnicodeDecodeError:
                binary.add(name)
    return binary
