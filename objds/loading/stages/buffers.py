"""Memory that is used again. Fresh pages cost more than the copy that fills them."""

import math
from typing import Protocol

import numpy as np


class Memory(Protocol):
    def empty(self, name: object, shape: tuple[int, ...]) -> np.ndarray:
        """An uninitialized uint8 array for the column of this name."""


class Reused:
    """One buffer for each name. It grows when it must, and asking again overwrites what it held."""

    def __init__(self) -> None:
        self._held: dict[object, np.ndarray] = {}

    def empty(self, name: object, shape: tuple[int, ...]) -> np.ndarray:
        size, held = math.prod(shape), self._held.get(name)
        if held is None or len(held) < size:
            held = self._held[name] = np.empty(size, np.uint8)
        return held[:size].reshape(shape)
