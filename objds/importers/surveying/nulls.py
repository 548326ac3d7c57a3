"""Rows that lack a value."""

from typing import Any

from objds.datatypes.binary import MediaFile
from objds.errors import DataError
from objds.importers.options import flags
from objds.schema import DataAttribute

MASK_ENDING = "_valid"


def filler_of(attribute: DataAttribute) -> Any:
    """What is stored in place of a masked value."""
    datatype = attribute.datatype
    if isinstance(datatype, MediaFile):
        return datatype.filler()
    return None if datatype.takes_lists else datatype.savable(b"") if datatype.is_blob else 0


def nulls_refused(origin: str, names: list[str], where: str, or_json: bool = False) -> DataError:
    return DataError(
        f"{origin} has nulls in {names}{where}. Pass {flags('--mask', names, 200)} to store zeros or "
        f"empty values there, with a bool attribute NAME{MASK_ENDING}; {'or --type NAME=json; ' * or_json}or leave "
        "them out with --skip."
    )
