"""Divides an amount, such as a cache, among the sources of a mix."""

import numpy as np
from numpy.typing import ArrayLike

from objds.sampling.permutation import Ints

_HALVINGS = 50


def share_out(total: int, shares: ArrayLike, least: ArrayLike, most: ArrayLike) -> Ints:
    """Divide `total` in proportion to `shares`, within `least` and `most`. What one can't use goes to the others.

    The parts come to more than the total only where the lower bounds do.
    """
    weights, least = np.asarray(shares, np.float64), np.minimum(least, most)

    def parts(scale: float) -> Ints:
        whole: Ints = np.clip(weights * scale, least, most).astype(np.int64)
        return whole

    low, high = 0.0, float(max(total, 1))
    for _ in range(_HALVINGS):
        if parts(high).sum() <= total:
            low, high = high, 2 * high
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        low, high = (middle, high) if parts(middle).sum() <= total else (low, middle)
    return parts(low)
