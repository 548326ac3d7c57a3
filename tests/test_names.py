import pytest

from objds import DataConfig, DataEditor, DataSaver, Reader
from objds.errors import UnknownNameError
from objds.names import assigned, chosen

NAMES = ["x0", "x[0]", "obs/a", "obs/deep/b", "caf\u00e9"]


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        (["x[0]"], ["x[0]"]),
        (["x[0-9]"], ["x0"]),
        (["obs"], ["obs/a", "obs/deep/b"]),
        (["obs/deep/b", "o*", "x0"], ["obs/deep/b", "obs/a", "x0"]),
        (["cafe\u0301"], ["caf\u00e9"]),
    ],
)
def test_chosen(patterns, expected):
    assert chosen("columns", patterns, NAMES) == expected


def test_the_closest_pattern_decides():
    given = {"x*": 0, "*": 1, "obs": 2, "obs/deep": 3, "x[0]": 4}
    assert assigned("decode", given, NAMES) == dict(zip(NAMES, [0, 4, 2, 3, 1], strict=True))


@pytest.mark.parametrize("pattern", ["ob", "y*", "", 3])
def test_a_pattern_that_matches_nothing(pattern):
    with pytest.raises(UnknownNameError, match="columns names"):
        chosen("columns", [pattern], NAMES)


def test_readers_and_editors_follow_the_rule(tmp_path):
    names = ["x0", "x[0]", "obs/a", "obs/b"]
    config = DataConfig(tmp_path, dataset_name="d", attributes=[(name, "json") for name in names])
    with DataSaver(config) as saver:
        saver({name: [[number]] for number, name in enumerate(names)})
    assert Reader(config, columns=["x[0]"])[0] == {"x[0]": [1]}
    reader = Reader(config, columns=["obs/b", "obs", "x?"], decode={"*": len, "obs": False, "obs/b": True})
    assert list(reader[0].items()) == [("obs/b", [3]), ("obs/a", b"[2]"), ("x0", 3)]
    assert reader.with_options(columns=["x*"])[0] == {"x0": 3, "x[0]": 3}
    with DataEditor(config) as editor:
        editor.add_column(("seen", "str"), lambda batch: [" ".join(batch)], columns=["obs"])
    assert Reader(config)[0]["seen"] == "obs/a obs/b"
