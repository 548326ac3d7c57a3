"""Linked WebDataset tars, compared with webdataset's reading and with an import."""

import json

import numpy as np
import pytest
import webdataset

from objds import DataConfig, Reader, import_data, link
from objds.errors import DataError, FormatError, IntegrityError
from tests.importers.helpers import assert_same, encoded_image, write_tar
from tests.importers.test_webdataset import npy
from tests.support.command import objds
from tests.support.linking import upload


@pytest.fixture
def config(tmp_path):
    return DataConfig(tmp_path, dataset_name="d", max_object_size=60_000)


def rows_of(config, order=slice(None), **options):
    with Reader(config, **options) as reader:
        return reader[order]


def copied(report):
    return {note.split("'")[1] for note in report.notes if "are copied" in note}


def assert_as_imported(sources, config, **options):
    other = config.replace(dataset_name="imported")
    report = link(sources, config, refresh=True, workers=1, quick=options.pop("quick", False), **options)
    assert report.attributes == import_data(sources, other, refresh=True, **options).attributes
    for order in (slice(None), np.random.default_rng(0).permutation(report.rows)[:9]):
        for index in (False, True):
            assert_same(rows_of(config, order, index=index), rows_of(other, order))
    return report


@pytest.mark.parametrize("quick", [False, True])
def test_rows_are_those_that_webdataset_reads(tmp_path, config, quick):
    generator, folder = np.random.default_rng(0), tmp_path / "in"
    folder.mkdir()
    with webdataset.ShardWriter(str(folder / "%d.tar"), maxcount=10, verbose=0) as writer:
        for number in range(25):
            writer.write(
                {
                    "__key__": f"{'long/' * 30}é{number}",
                    "png": encoded_image(number),
                    "bin": generator.bytes([0, 7, 9000, 2**21 + 1][number % 3 + (number == 5)]),
                    "cls": number,
                    "txt": "é" * 3000 + str(number),
                    "json": {"n": number},
                    "same.npy": generator.random((2, 3)),
                    "grid.npy": generator.integers(0, 9, (number % 4, number % 3 + 1), "int8"),
                }
            )
    assert copied(assert_as_imported(folder, config, quick=quick)) == {"cls", "json", "__key__"}
    theirs = list(
        webdataset.WebDataset(sorted(map(str, folder.iterdir())), shardshuffle=False).decode("rgb8")
    )
    ours = rows_of(config)
    assert_same(
        {name: [row[name] for row in theirs] for name in ours},
        {name: list(column) if name != "cls" else column.tolist() for name, column in ours.items()},
    )
    assert config.history().commits[-1].change.reader_features == ["linked_ranges", "links"]
    assert len(list((tmp_path / "d" / "files").iterdir())) == len(config.history().commits[-1].change.tables)
    objds("verify", config)


def test_files_that_are_missing_or_need_converting(tmp_path, config):
    long = "x" * 5000
    first = [
        *(
            ("a.png", encoded_image(1)),
            ("a.npy", npy(np.int16([1, 2]))),
            ("a.json", json.dumps([long]).encode()),
        ),
        *(("a.txt", long.encode()), ("b.txt", b"short"), ("c.txt", b""), ("c.png", encoded_image(2))),
    ]
    second = [("d.txt", long.encode("utf-8-sig")), ("d.npy", npy(np.array([3, 4], ">i2")))]
    paths = [write_tar(tmp_path / f"in{number}.tar", some) for number, some in enumerate([first, second, []])]
    with pytest.raises(DataError, match=r"first at the key 'b'.*--mask"):
        link(paths, config)
    masks = ["png", "npy", "json"]
    assert not copied(assert_as_imported(paths[0], config, mask=masks)) & {*masks, "txt"}
    assert_as_imported(paths, config, mask=masks)
    assert_as_imported(paths, config, mask=masks[:2], types={"npy": "float32", "png": "bytes"}, skip="json")
    assert_as_imported(paths, config, mask=masks, raw=True)
    assert link(paths, config, mask=masks, dry_run=True).rows == 4


def test_what_cant_be_linked_is_refused(tmp_path, config, write):
    whole = write_tar(tmp_path / "a.tar", [("a.bin", bytes(2000)), ("b.bin", bytes(2000))]).read_bytes()
    for path, cause in [
        (write_tar(tmp_path / "a.tar.gz", [("a.bin", b"")], "w:gz"), "is compressed"),
        (write("cut.tar", whole[:4000]), r"Can't read .*cut\.tar"),
        (write("twice.tar", whole * 2), "more follows"),
        (write_tar(tmp_path / "b.tar", [("a.txt", b"\xff" * 5000)]), "a.txt is no valid str"),
        (write_tar(tmp_path / "c.tar", [("a.npy", npy([1])[:-1])]), "a.npy is no valid array"),
        (
            write_tar(tmp_path / "d.tar", [(name, b"1") for name in ("a.txt", "b.txt", "a.cls")]),
            "is apart from",
        ),
    ]:
        for quick in (False, True):
            with pytest.raises(DataError, match=cause):
                link(path, config, quick=quick, workers=1)


def test_a_changed_byte_is_found_and_older_releases_refuse(tmp_path, config, monkeypatch):
    path = write_tar(tmp_path / "a.tar", [("a.bin", b"first"), ("b.bin", b"second")])
    link(path, config)
    path.write_bytes(path.read_bytes().replace(b"second", b"Second"))
    assert rows_of(config, 0, index=True)["bin"] == b"first"
    for index in (False, True):
        with pytest.raises(IntegrityError, match=r"a\.tar has changed"):
            rows_of(config, 1, index=index)
    monkeypatch.setattr("objds.format.commit.READER_FEATURES", frozenset({"links"}))
    with pytest.raises(FormatError, match="linked_ranges"):
        Reader(config)


def test_a_tar_is_downloaded_once_even_over_two_tries(tmp_path, proxy):
    config = DataConfig(**proxy.location, dataset_name="d")
    data = np.random.default_rng(0).bytes(100_000)
    members = [*((f"{number}.bin", data) for number in range(60)), ("59.txt", b"x")]
    url = upload(path := write_tar(tmp_path / "a.tar", members), config)
    proxy.hook((asked := []).append, method="GET", path="a.tar", times=None)
    with pytest.raises(DataError, match="--mask txt"):
        link(url, config)
    link(url, config, mask="txt")
    assert 0.95 < sum(request.received for request in asked) / path.stat().st_size < 1.2
    assert rows_of(config)["bin"] == [data] * 60
