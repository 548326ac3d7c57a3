"""All data types, by their names."""

from objds.datatypes.audio import Audio
from objds.datatypes.base import DataType
from objds.datatypes.binary import Bytes
from objds.datatypes.datetimes import Datetimes
from objds.datatypes.image import Image
from objds.datatypes.json_values import Json
from objds.datatypes.mask import Mask
from objds.datatypes.numbers import Numbers
from objds.datatypes.sparse import Sparse
from objds.datatypes.string import String
from objds.datatypes.text import Text
from objds.datatypes.video import Video

KINDS: tuple[type[DataType], ...] = (
    Numbers,
    Datetimes,
    Sparse,
    String,
    Text,
    Bytes,
    Json,
    Image,
    Mask,
    Audio,
    Video,
)
TYPES = {name: kind for kind in KINDS for name in kind.names}
FEATURES = frozenset(kind.feature for kind in KINDS if kind.feature)


def kind_of(name: str | None) -> type[DataType]:
    """The class of a type, to ask for its traits. Any other name gives one that has none."""
    return TYPES.get(name or "", DataType)
