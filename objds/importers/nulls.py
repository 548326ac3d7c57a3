"""Rows that lack a value."""

import base64

from objds.errors import DataError
from objds.importers.options import flags

MASK_ENDING = "_valid"
BLACK_PIXEL = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGNgYGAAAAAEAAH2FzhVAAAAAElFTkSuQmCC"
)
"""A PNG, in place of a masked image."""


def nulls_refused(
    origin: str, names: list[str], where: str, with_mask: str = "", or_json: bool = False
) -> DataError:
    return DataError(
        f"{origin} has nulls in {names}{where}. Pass {flags('--mask', names, 200)}{with_mask} to store zeros or "
        f"empty values there, with a bool attribute NAME{MASK_ENDING}; {'or --type NAME=json; ' * or_json}or leave "
        "them out with --skip."
    )
