"""What a page can show of a value. An array of numbers or of strings stands for itself."""

from typing import NamedTuple

import numpy as np

SHOWN_LETTERS = 280
BRIEF_LETTERS = 48


class Prose(NamedTuple):
    text: str


class Code(NamedTuple):
    text: str
    note: str = ""


class Pixels(NamedTuple):
    pixels: np.ndarray
    """`(height, width)`, or with channels last."""
    shape: tuple[int, ...]
    """That of the whole value."""
    is_flat: bool = False
    """Areas of one colour, which must not be blended."""


class Sound(NamedTuple):
    samples: np.ndarray
    mp3: bytes
    note: str


Preview = Prose | Code | Pixels | Sound | np.ndarray


def briefly(text: str) -> str:
    """For a line in a terminal."""
    return text if len(text) <= BRIEF_LETTERS else f"{text[: BRIEF_LETTERS - 3]}..."


def listed_briefly(array: np.ndarray, most: int = 6) -> str:
    items = [briefly(repr(bytes(one)) if isinstance(one, bytes) else str(one)) for one in array.flat[:most]]
    if not array.ndim:
        return items[0]
    whole = array.size <= most
    shape = "" if whole and array.ndim == 1 else f" {array.shape}"
    return f"[{', '.join(items)}{'' if whole else ', ...'}]{shape}"
