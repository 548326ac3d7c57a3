"""The files in `released/e5f12ec`: a folder store, and what that release read from it."""

import json
import lzma
import tarfile
from functools import cache
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "released/e5f12ec"


def unpacked_store(folder):
    with tarfile.open(FOLDER / "store.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@cache
def recorded(part):
    return json.loads(lzma.decompress((FOLDER / "recorded.json.xz").read_bytes()))[part]


def plain(value):
    """Arrays, tensors and bytes as JSON."""
    if isinstance(value, dict):
        return {name: plain(one) for name, one in value.items()}
    if isinstance(value, list | tuple):
        return [plain(one) for one in value]
    if isinstance(value, bytes):
        return value.hex()
    return plain(value.tolist()) if hasattr(value, "tolist") else value
