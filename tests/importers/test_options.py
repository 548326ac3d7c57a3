import numpy as np
import pytest

from objds.errors import ConfigError


@pytest.mark.parametrize(
    ("option", "given"),
    [
        ("select", 0),
        ("skip", [1]),
        ("vary", True),
        ("mask", b"a"),
        ("types", "a=int8"),
        ("group", ["a", "b"]),
    ],
)
def test_options_of_the_wrong_kind(tmp_path, refused, option, given):
    np.save(tmp_path / "a.npy", np.arange(3))
    refused(ConfigError, f"^{option} is ", tmp_path / "a.npy", **{option: given})
