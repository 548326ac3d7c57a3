import numpy as np
import pytest

from objds.errors import IntegrityError
from objds.format.entries import StoredFile
from objds.format.logs import encode_logs, read_anchors, read_logs
from objds.store.folder import FolderStore

GOOD = encode_logs([("a", 0, 4), ("é", 6, 10)])


def numbers(*values):
    return np.array(values, "<i8").tobytes()


@pytest.fixture
def read(tmp_path):
    def read(*logs, anchors=b"", size=None):
        contents = dict(enumerate([*logs, anchors]))
        names = ["logs"] * len(logs) + ["anchors/x"]
        tables = [
            (range(100, 110), StoredFile(name, f"files/{at}", size or len(contents[at]), ""))
            for at, name in enumerate(names)
        ]
        access = FolderStore(tmp_path), lambda file: contents[int(file.key[6:])]
        found = read_logs(tables, *access)
        return found, read_anchors("x", tables, found, *access)

    return read


def test_the_bytes_stay_as_they_are(read):
    assert numbers(2, 0, 4, 1, 6, 10, 2) + b"a\xc3\xa9" == GOOD
    (names, starts, stops), anchors = read(GOOD, anchors=numbers(9, 0))
    assert (names, starts.tolist(), stops.tolist()) == (["a", "é"], [100, 106], [104, 110])
    assert anchors.tolist() == [109, 100]


@pytest.mark.parametrize(
    "tables",
    [
        [GOOD + b"x"],
        [numbers(0)],
        [numbers(2**62, 0, 4, 0)],
        [numbers(1, -1, 4, 0)],
        [numbers(1, 5, 4, 0)],
        [numbers(1, 0, 11, 0)],
        [numbers(2, 0, 4, -1, 4, 5, 2) + b"a"],
        [numbers(1, 0, 4, 1) + b"\xff"],
        [encode_logs([("a", 0, 5), ("b", 4, 9)])],
        [encode_logs([("a", 0, 4), ("a", 4, 9)])],
        [encode_logs([("a", 0, 5)]), encode_logs([("b", 4, 9)])],
        [encode_logs([("a", 0, 4)]), encode_logs([("a", 4, 9)])],
    ],
)
def test_malformed_logs_are_refused(read, tables):
    with pytest.raises(IntegrityError, match=r"files/\d is damaged"):
        read(*tables)


def test_every_cut_and_a_false_size_are_refused(read):
    for size in range(len(GOOD)):
        with pytest.raises(IntegrityError):
            read(GOOD[:size])
    with pytest.raises(IntegrityError, match="claims"):
        read(GOOD, size=2**40)


@pytest.mark.parametrize("anchors", [b"123", numbers(-1), numbers(10), numbers(4), numbers(2**63 - 1)])
def test_malformed_anchors_are_refused(read, anchors):
    with pytest.raises(IntegrityError, match="anchor"):
        read(GOOD, anchors=anchors)
