"""Each loser is held at its commit until the winner has published."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import objds
from objds import DataEditor
from objds.errors import ConflictError
from tests.support.editing import ROWS, append, column, edited, saved


def remake_labels(edit):
    edit.drop_column("label")
    edit.add_column(("label", "uint8"), [1] * len(edit))


WRITES = {
    "delete 3": lambda c: edited(c, lambda e: e.delete([3])),
    "delete 3, 4": lambda c: edited(c, lambda e: e.delete([3, 4])),
    "update 3": lambda c: edited(c, lambda e: e.update(3, {"number": -3})),
    "update 3 again": lambda c: edited(c, lambda e: e.update(3, {"number": -33})),
    "update 4": lambda c: edited(c, lambda e: e.update(4, {"number": -4})),
    "add": lambda c: edited(c, lambda e: e.add_column(("x", "int8"), range(len(e)))),
    "remake": lambda c: edited(c, remake_labels),
    "append": lambda c: append(c, [100]),
    "compact": lambda c: objds.compact(c),
    "shuffle": lambda c: objds.compact(c, shuffle=True),
}
START = set(range(ROWS - 1))


@pytest.mark.parametrize(
    ("winner", "loser", "numbers"),
    [
        ("delete 3", "delete 3, 4", START - {3, 4}),
        ("update 3", "update 4", START - {3, 4} | {-3, -4}),
        ("delete 3", "update 4", START - {3, 4} | {-4}),
        ("append", "update 3", START - {3} | {-3, 100}),
        ("delete 3", "append", START - {3} | {100}),
        ("shuffle", "delete 3", START - {3}),
        ("shuffle", "update 3", START - {3} | {-3}),
        ("append", "shuffle", START | {100}),
        ("update 3", "update 3 again", None),
        ("delete 3", "update 3", None),
        ("update 3", "delete 3", None),
        ("append", "add", None),
        ("add", "append", None),
        ("remake", "append", None),
        ("update 3", "append", START - {3} | {-3, 100}),
        ("delete 3", "compact", None),
        ("update 3", "shuffle", None),
    ],
)
def test_independent_writes_merge_and_others_publish_nothing(s3_location, proxy, winner, loser, numbers):
    direct = saved(s3_location, rows_per_shard=20)
    edited(direct, lambda edit: edit.delete(len(edit) - 1))
    held = direct.replace(endpoint=proxy.location["endpoint"])
    proxy.hook(lambda _: WRITES[winner](direct), method="PUT", path="/commits/")
    if numbers is None:
        with pytest.raises(ConflictError, match="nothing"):
            WRITES[loser](held)
        assert direct.history().version == 3
    else:
        WRITES[loser](held)
        assert sorted(column(direct)) == sorted(numbers)


def test_many_editors_at_once(location):
    config = saved(location)

    def change(row):
        with DataEditor(config, version=1) as edit:
            edit.update(row, {"label": 99})
            edit.delete(20 + row)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(change, range(6)))
    assert column(config) == [*range(20), *range(26, ROWS)]
    assert column(config, "label")[:7] == [99] * 6 + [6]
