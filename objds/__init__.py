"""Train from shared buckets at memory speed, and never get a wrong row."""

import importlib
from typing import TYPE_CHECKING, Any

from objds.config import DataConfig, StorageConfig
from objds.datatypes.video import video_frames
from objds.errors import ObjdsError, ObjdsWarning
from objds.loading.stages.images import ImageDecoder
from objds.loading.stages.sounds import AudioDecoder
from objds.schema import DataAttribute
from objds.sources.crops import Crops
from objds.sources.mix.mix import Mix
from objds.sources.packs.packed import Packed
from objds.sources.reader import Reader
from objds.sources.windows.windows import Windows
from objds.write.saver import DataSaver

if TYPE_CHECKING:
    from objds.editing import DataEditor, compact, tag
    from objds.editing import map as map
    from objds.importers import import_data, link
    from objds.samplelog import SampleLog
    from objds.write.ingest import ingest

__version__ = "0.2.0"

# Imported on first use, to keep `import objds` quick.
_LAZY: dict[str, str] = {
    **dict.fromkeys(("DataEditor", "compact", "map", "tag"), "objds.editing"),
    "SampleLog": "objds.samplelog",
    "ingest": "objds.write.ingest",
    "import_data": "objds.importers",
    "link": "objds.importers",
}

# Without `map`, or `from objds import *` would hide the built-in one.
__all__ = [
    "AudioDecoder",
    "Crops",
    "DataAttribute",
    "DataConfig",
    "DataEditor",
    "DataSaver",
    "ImageDecoder",
    "Mix",
    "ObjdsError",
    "ObjdsWarning",
    "Packed",
    "Reader",
    "SampleLog",
    "StorageConfig",
    "Windows",
    "compact",
    "import_data",
    "ingest",
    "link",
    "tag",
    "video_frames",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'objds' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return [*globals(), *_LAZY]
