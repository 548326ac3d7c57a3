import io
import pickle

import numpy as np

from objds import DataAttribute
from objds.errors import DataError
from tests.importers.helpers import assert_same, encoded_image, write_tar
from tests.importers.test_hdf5 import MakesAFolder


def npy(array):
    np.save(saved := io.BytesIO(), array)
    return saved.getvalue()


def test_each_extension_is_an_attribute(tmp_path, imported):
    pickled, grid = pickle.dumps(MakesAFolder(tmp_path / "ran")), np.asfortranarray([[1, 2], [3, 4]], ">i2")

    def members(key, number):
        contents = {
            "PNG": encoded_image(number),
            "cls": b"%d\n" % number,
            "txt": "é".encode(),
            "json": b'{"a": 1}',
        }
        contents |= {"depth.npy": npy(grid), "pyd": pickled}
        return [(f"./{key}.{ending}", data) for ending, data in contents.items()]

    write_tar(tmp_path / "0.tar", [*members("v1.0/a", 0), ("._a.png", b""), *members("v1.0/b", 1)])
    write_tar(tmp_path / "1.tar.gz", members("c", 2)[::-1], "w:gz")
    expected = {
        "png": list(map(encoded_image, range(3))),
        "cls": np.arange(3),
        "txt": ["é"] * 3,
        "json": [b'{"a":1}'] * 3,
        "depth.npy": np.stack([grid] * 3),
        "pyd": [pickled] * 3,
        "__key__": ["v1.0/a", "v1.0/b", "c"],
    }
    assert_same(imported(tmp_path), expected)
    assert imported.report.attributes[0] == DataAttribute("png", "image") and not (tmp_path / "ran").exists()


def test_what_only_a_later_row_shows(tmp_path, advised):
    paths = [
        write_tar(tmp_path / "0.tar", [("a.npy", npy([1]))]),
        write_tar(tmp_path / "1.tar", [("b.npy", npy([2, 3])), ("b.txt", b"x")]),
    ]
    found = advised("--mask txt", *paths, "--skip", "__key__")
    assert found == {"npy": [[1], [2, 3]], "txt": ["", "x"], "txt_valid": [False, True]}


def test_damage_is_refused(tmp_path, write, refused):
    whole = write_tar(tmp_path / "a.tar", [("a.cls", b"1"), ("b.cls", b"2")]).read_bytes()
    for damaged in (whole[:1024], whole[:1100], whole[:1536], whole[:1030] + b"x" + whole[1031:], whole * 2):
        refused(DataError, "Can't read .*b.tar", write("b.tar", damaged))
    refused(DataError, "a.cls is no valid int64", write_tar(tmp_path / "a.tar", [("a.cls", b"cat")]))
    refused(DataError, "'a.cls' twice", write_tar(tmp_path / "a.tar", [("a.cls", b"1")] * 2))
    refused(DataError, "pickled", write_tar(tmp_path / "a.tar", [("a.npy", npy(np.array([{}])))]))


def test_files_of_one_row_that_are_apart_are_never_two_rows(tmp_path, refused, advised):
    texts, classes = ([(f"{n}.{ending}", b"%d" % n) for n in range(70)] for ending in ("txt", "cls"))
    one = write_tar(tmp_path / "a.tar", texts + classes)
    two = [write_tar(tmp_path / "txt.tar", texts), write_tar(tmp_path / "cls.tar", classes)]
    for sources in (one, two):
        for options in ({}, {"mask": "*"}, {"mask": "txt", "skip": "cls"}):
            refused(DataError, r"0.cls is apart from 0.txt((?!--mask).)*$", sources, **options)
    either = write_tar(tmp_path / "b.tar", [("a.txt", b"x"), ("b.cls", b"1")])
    assert advised("--mask cls", either, "--mask", "txt")["cls_valid"] == [False, True]
