"""Where an exported file keeps what plain arrays can't say."""

from objds.schema import DataAttribute

VERSION = 1
RESERVED = "__objds__"
MANIFEST = f"{RESERVED}/manifest"


def shapes_name(attribute: DataAttribute) -> str | None:
    """Each row's shape, where its number of values doesn't tell it."""
    return f"{RESERVED}/shapes/{attribute.name}" if attribute.varies and len(attribute.shape) > 1 else None


def offsets_name(attribute: DataAttribute) -> str:
    return f"{RESERVED}/offsets/{attribute.name}"


def anchors_name(index: int) -> str:
    return f"{RESERVED}/anchors/{index}"


def file_name(index: int) -> str:
    return f"{RESERVED}/files/{index}"
