import numpy as np
import pytest

from objds.sampling.arrays import Bins


@pytest.mark.parametrize("largest", [1, 3, 1000, 2**50])
@pytest.mark.parametrize("count", [0, 1, 2, 50, 4000])
def test_bins_agree_with_a_binary_search(count, largest):
    random = np.random.default_rng(0)
    ends = (random.integers(largest, size=count) >> random.integers(12, size=count)).cumsum()
    values = np.concatenate([ends - 1, ends, ends + 1, random.integers(-5, ends.max(initial=0) + 5, 2000)])
    for some in (values, values[:2000].reshape(-1, 4), values[:10]):
        assert np.array_equal(Bins(ends).of(some), ends.searchsorted(some, "right"))
