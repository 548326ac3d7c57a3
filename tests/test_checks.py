import numpy as np
import pytest

from objds.checks import whole_number
from objds.errors import ConfigError


@pytest.mark.parametrize("value", [3, np.uint8(3), np.array(3)])
def test_integers_of_any_type_become_plain(value):
    number = whole_number("epoch", value)
    assert (type(number), number) == (int, 3)


@pytest.mark.parametrize("value", [0, 2**63, True, 3.0, "3", None, np.array(1.5), np.array([1, 2])])
def test_anything_else_is_refused_by_name(value):
    with pytest.raises(ConfigError, match="epoch is a whole number"):
        whole_number("epoch", value)
