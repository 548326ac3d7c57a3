import numpy as np
import pytest

from objds import Reader, import_data
from objds.errors import DataError, ObjdsWarning
from tests.importers.helpers import assert_same, encoded_image, stored_json


@pytest.fixture
def folder(tmp_path):
    def make(names, root="in"):
        for shade, name in enumerate(names):
            (tmp_path / root / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / root / name).write_bytes(encoded_image(shade))
        return tmp_path / root

    return make


def test_classes_and_stray_files(folder, imported, config):
    images = ["2/a.JPG", "10/1.png", "10/2.Jpeg", "10/10.PNG", "chat é/deep/x.webp"]
    stray = [
        ".DS_Store",
        "2/._a.JPG",
        "2/Thumbs.db",
        "__MACOSX/2/a.jpg",
        ".ipynb_checkpoints/a.png",
        "README",
    ]
    source = folder(images + stray)
    (source / "5").mkdir()
    with pytest.warns(ObjdsWarning, match="Skipped 6 stray files"):
        found = imported(source)
    assert_same(found, {"image": list(map(encoded_image, range(5))), "label": np.array([0, 2, 2, 2, 3])})
    assert stored_json(config, "classes.json") == ["2", "5", "10", "chat é"]
    assert sorted(imported.report.skipped) == sorted(str(source / name) for name in stray)
    assert np.asarray(Reader(config)[3]["image"])[0, 0].tolist() == [3, 0, 0]


def test_appending_keeps_the_stored_labels(folder, config):
    import_data(folder(["cat/a.png", "dog/a.png"]), config)
    import_data(folder(["ant/a.png", "dog/b.png"], "more"), config)
    assert stored_json(config, "classes.json") == ["cat", "dog", "ant"]
    assert Reader(config)[:]["label"].tolist() == [0, 1, 2, 1]


def test_without_classes_and_with_paths(folder, imported):
    source = folder(["a.png", "b.png"])
    assert list(imported(source)) == ["image"]
    assert imported(source, select=["image", "path"])["path"] == ["a.png", "b.png"]


def test_an_image_without_a_class_is_refused(folder, refused, imported):
    source = folder(["cat/a.png", "logo.png"])
    refused(DataError, "no class.*--skip logo.png", source)
    assert len(imported(source, skip="logo.png")["image"]) == 1


@pytest.mark.parametrize("contents", [b"", b"<html>", encoded_image(0)[:-20]])
def test_a_damaged_image_is_named(folder, refused, contents):
    source = folder(["cat/a.png"])
    (source / "cat" / "b.png").write_bytes(contents)
    refused(DataError, "--skip cat/b.png", source)
