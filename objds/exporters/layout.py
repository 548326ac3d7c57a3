"""The names under which an exported file keeps its metadata: what plain arrays can't express."""

from typing import Any

import numpy as np

from objds.format.breaks import Breaks
from objds.schema import DataAttribute

VERSION = 1
RESERVED = "__objds__"
MANIFEST = f"{RESERVED}/manifest"
PARQUET_KEY = b"objds"
"""In a Parquet file's metadata: its number of rows, and its breaks."""


def listed(breaks: Breaks) -> list[list[int]]:
    return list(np.stack(breaks, 1).tolist())


def breaks_in(manifest: Any) -> Breaks:
    """The breaks that an exported file's manifest lists. Files of earlier releases have none."""
    ranges = np.array(manifest.get("breaks", ()), np.int64).reshape(-1, 2)
    return Breaks.of(*ranges.T).within(0, manifest["rows"])


def shapes_name(attribute: DataAttribute) -> str | None:
    """The name of the array that holds each row's shape, or None if a row's number of values gives its shape."""
    return f"{RESERVED}/shapes/{attribute.name}" if attribute.varies and len(attribute.shape) > 1 else None


def offsets_name(attribute: DataAttribute) -> str:
    return f"{RESERVED}/offsets/{attribute.name}"


def anchors_name(index: int) -> str:
    return f"{RESERVED}/anchors/{index}"


def file_name(index: int) -> str:
    return f"{RESERVED}/files/{index}"
