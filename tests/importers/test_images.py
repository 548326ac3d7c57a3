import io
import struct
import zlib

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

from objds import DataSaver, Reader, import_data
from objds.errors import ConfigError, ConflictError, DataError, ObjdsWarning
from objds.importers.copying.rows import RowCopy
from tests.importers.helpers import assert_same, encoded_image, noted, stored_json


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


SPLITS = [
    "train/cat/a.png",
    "train/dog/a.png",
    "train/éland/a.png",
    "val/dog/a.png",
    "val/e\u0301land/a.png",
    "val/ant/a.png",
]


def test_all_splits_share_one_numbering(folder, values, config, refused):
    root = folder(SPLITS)
    refused(ConfigError, "splits 'train', 'val'.*--split NAME", root)
    for sources, split, labels in [
        (root, "train", [0, 1, 2]),
        (root, "validation", [3, 1, 2]),
        (root / "val", None, [3, 1, 2]),
        (root / "val" / "*" / "*.png", None, [3, 1, 2]),
        (root, "all", [0, 1, 2, 3, 1, 2]),
    ]:
        assert values(sources, split=split)["label"] == labels
        assert Reader(config).classes == ["cat", "dog", "éland", "ant"]
    assert noted(values.report, "--shuffle")


def test_other_layouts_of_splits(folder, values, config):
    assert values(folder(["train/a.png", "truck/a.png"], "vehicles"))["label"] == [0, 1]
    assert list(values(folder(["train/a.png", "test/a.png"], "flat"), split="test")) == ["image"]
    assert values(folder(["cat/train/a.png", "dog/train/a.png", "dog/test/a.png"], "inner"), split="test")[
        "label"
    ] == [1]
    values(folder(["train/cat/a.png", "train/dog/a.png", "test/unknown/a.png"], "contest") / "train")
    assert Reader(config).classes == ["cat", "dog"]


def test_train_and_test_may_be_words_among_many_classes(folder, values):
    words = ["apple", "bus", "test", "train", "zoo"]
    assert values(folder([f"{word}/a.png" for word in words]))["label"] == [0, 1, 2, 3, 4]
    assert noted(values.report, "'test', 'train' are taken for classes")


@pytest.mark.parametrize("words", ["bus car test train", "car test train", "bus car/old test train val"])
def test_one_other_name_makes_them_classes(folder, values, config, words):
    labels = values(folder([f"{word}/a.png" for word in words.split()]))["label"]
    assert [Reader(config).classes[label] for label in labels] == words.replace("/old", "").split()


@pytest.mark.parametrize("words", ["test train", "test train train_masks unlabeled", "test/a train/a plots"])
def test_splits_never_become_labels(folder, refused, words):
    refused(ConfigError, "--split NAME", folder([f"{word}/a.png" for word in words.split()]))


@pytest.mark.parametrize("tables", [1, 3])
def test_one_picture_beside_tables(folder, write, values, tables):
    for number in range(tables):
        write(f"in/{number}.csv", "x\n1")
    with pytest.warns(ObjdsWarning, match="stray"):
        assert list(values(root := folder(["a.png"]))) == ["image"]
    assert noted(values.report, "--from csv")
    with pytest.warns(ObjdsWarning, match="stray"):
        assert values(root, format="csv") == {"x": [1] * tables}


def test_pictures_with_a_file_of_labels_each(folder, write, values):
    write("in/a.csv", "x\n1"), write("in/b.csv", "x\n2")
    with pytest.warns(ObjdsWarning, match="2 stray"):
        assert len(values(folder(["a.png", "b.png"]))["image"]) == 2


def test_classes_fixes_the_numbering(folder, write, values, config, refused):
    source = folder(["cat/a.png", "dog/a.png"])
    for classes in (
        ["dog", "ant", "cat"],
        "dog, ant,cat",
        write("a.txt", "\ufeffdog\r\nant\r\ncat\r\n"),
        write("a.json", '["dog","ant","cat"]'),
    ):
        assert values(source, classes=classes)["label"] == [2, 0]
        assert Reader(config).classes == ["dog", "ant", "cat"]
    refused(ConfigError, "must start with.*'dog', 'ant', 'cat'", source, classes=["cat", "dog"])
    refused(DataError, "classes 'cat', which have no number", source, classes=["dog"], refresh=True)
    assert values(write("a.csv", "label\ncat\ndog\n"), classes="dog,cat") == {"label": [1, 0]}
    import_data(write("b.csv", "label\ndog\n"), config)
    assert Reader(config)[:]["label"].tolist() == [1, 0, 0]
    refused(DataError, "holds 2, but only 2 classes", pa.table({"label": [2]}), classes="dog,cat")


def test_after_the_names_are_dropped_no_number_is_given_twice(folder, config, refused):
    import_data(folder(["cat/a.png", "dog/a.png"]), config)
    rows = Reader(config)[:]
    with DataSaver(config, refresh=True) as saver:
        saver(rows)
    assert np.array_equal(Reader(config)[:]["image"], rows["image"])
    zebras = folder(["zebra/a.png"], "more")
    refused(DataError, "no names.*earlier version had 'cat', 'dog'.*--classes", zebras)
    import_data(zebras, config, classes="cat,dog,zebra")
    assert Reader(config)[:]["label"].tolist() == [0, 1, 2]


def test_an_import_that_ran_meanwhile_keeps_its_classes(folder, config, monkeypatch):
    run = RowCopy.run

    def overtaken(self, progress):
        monkeypatch.setattr(RowCopy, "run", run)
        import_data(folder(["ant/a.png"], "other"), config)
        run(self, progress)

    monkeypatch.setattr(RowCopy, "run", overtaken)
    with pytest.raises(ConflictError, match="Import again"):
        import_data(folder(["cat/a.png"]), config)
    assert Reader(config).classes == ["ant"]


NOISE = np.random.default_rng(0).integers(0, 256, (24, 32, 3), "uint8")


def encoded(kind, pixels=NOISE, **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def test_all_bad_images_are_named_at_once_or_skipped(write, tmp_path, refused, values, monkeypatch):
    monkeypatch.setattr("objds.importers.formats.images._BATCH_ROWS", 2)
    write("in/a/good.jpg", encoded("JPEG") + b"what a phone appends")
    write("in/c/good.png", encoded("PNG"))
    cut = [
        write(f"in/b/cut.{kind.lower()}", encoded(kind)[:-200])
        for kind in ("BMP", "GIF", "JPEG", "PNG", "WEBP")
    ]
    (gone := tmp_path / "in/b/gone.png").symlink_to("nowhere")
    refused(
        DataError,
        "(?s)6 images are bad" + "".join(f".*{path}" for path in [*cut, gone]) + ".*--on-error skip",
        tmp_path / "in",
    )
    with pytest.warns(ObjdsWarning, match="Left out 6 bad images"):
        assert values(tmp_path / "in", on_error="skip")["label"] == [0, 2]
    assert [line.split()[0] for line in values.report.left_out] == list(map(str, [*cut, gone]))
    assert values.report.rows == 2
    table = pa.table({"im": [b"no", encoded("PNG")], "s": ["a", "b"]})
    refused(
        DataError, "'im' in the Table, row 0, is not an image", table, types={"im": "image"}, refresh=True
    )
    with pytest.warns(ObjdsWarning, match="Left out 1"):
        assert values(table, types={"im": "image"}, on_error="skip")["s"] == ["b"]


def png(depth, compressed):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">2I5B", 1, 1, depth, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", compressed) + chunk(b"IEND", b"")


def test_check_decodes(write, config, refused):
    path = write("a.png", png(8, b"whole chunks, but no pixels"))
    assert import_data(path, config).rows == 1
    refused(DataError, "a.png is damaged", path, check=True)
    refused(DataError, "a.png is damaged", path, check=True, dry_run=True)


def test_what_reading_would_lose_is_said(write, imported):
    pages = {"save_all": True, "append_images": [Image.fromarray(NOISE[::-1])]}
    for name, contents, loss in [
        ("a.png", png(16, zlib.compress(bytes(7))), "16 bits"),
        ("a.ppm", b"P6 1 1 65535\n" + bytes(6), "16 bits"),
        ("deep.tif", encoded("TIFF").replace(b"\x08\0" * 3, b"\x10\0" * 3, 1) + bytes(NOISE.size), "16 bits"),
        ("a.tif", encoded("TIFF", **pages), "several pages"),
        ("a.gif", encoded("GIF", **pages), "several pages"),
    ]:
        imported(path := write(name, contents))
        assert noted(imported.report, loss) and noted(imported.report, "--type image=bytes")
        assert imported(path, types={"image": "bytes"}) == {"image": [contents]} and not noted(
            imported.report, loss
        )
    imported(write("gray.png", encoded("PNG", NOISE[..., 0] * np.uint16(257))))
    assert not noted(imported.report, "16 bits")


@pytest.mark.parametrize("kind", ["TIFF", "PNG"])
def test_exif_orientation_is_never_applied(write, tmp_path, values, kind):
    for orientation in range(1, 9):
        (exif := Image.Exif())[274] = orientation
        write(f"in/{orientation}.{kind}", encoded(kind, exif=exif))
    assert values(tmp_path / "in")["image"] == [NOISE.tolist()] * 8
    assert noted(values.report, "7 of the images have an EXIF orientation")


def test_what_reading_gives_can_be_saved(config):
    gray = NOISE[..., 0]
    images = [
        NOISE,
        NOISE[..., :2],
        np.dstack([NOISE, gray]),
        gray,
        gray.astype(np.uint16) * 257,
        gray.astype(np.int32) * -9,
        gray.astype(np.float32) / 7,
    ]
    with DataSaver(config.replace(attributes=("image", "image"))) as saver:
        saver({"image": images})
        with pytest.raises(DataError, match="height, width"):
            saver({"image": [NOISE.transpose(2, 0, 1)]})
    assert_same(Reader(config)[:], {"image": images})
