"""The same source, twice."""

import os

import numpy as np
import pytest
from click.testing import CliRunner

import objds
from objds import Reader, import_data, link
from objds.cli import main
from objds.errors import ConflictError, DataError, ObjdsWarning
from objds.format.imported import Imported
from objds.importers.copying.neighbours import Neighbours
from tests.importers.helpers import encoded_image, noted, values_of, write_hdf5
from tests.importers.netcdf_files import both_ways


@pytest.fixture
def config(config, tmp_path):
    return config.replace(allow_sources=[tmp_path])


@pytest.fixture
def source(tmp_path):
    return lambda name, *values: write_hdf5(tmp_path / "in" / name, {"x": list(values)})


@both_ways
def test_known_files_are_skipped_however_they_are_named(tmp_path, config, source, take, monkeypatch):
    take(source("a.h5", 1), config)
    source("b.h5", 2)
    report = take(tmp_path / "in", config)
    assert (report.rows, report.published) == (1, True) and noted(
        report, "were skipped (--again adds them): 'a.h5'"
    )
    objds.compact(config)
    monkeypatch.chdir(tmp_path)
    os.symlink("in", "other")
    version = config.history().version
    assert not import_data("other/*.h5", config).published and config.history().version == version
    take("in/b.h5", config, again=True)
    assert values_of(config) == {"x": [1, 2, 2]}
    take("in", config, refresh=True)
    assert values_of(config) == {"x": [1, 2]}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["in", "--refresh"], [7, 8, 2]),
        (["in/a.h5", "--again"], [1, 7, 8]),
        (["in", "--skip", "a.h5"], [1, 2]),
    ],
)
def test_a_changed_file_is_refused_and_each_advice_holds(
    tmp_path, config, source, monkeypatch, arguments, expected
):
    def run(*given):
        return CliRunner().invoke(main, ["import", *given, config.url], catch_exceptions=False).output

    monkeypatch.chdir(tmp_path)
    import_data(source("a.h5", 1), config)
    assert "has these sources already" in run("in")
    source("a.h5", 7, 8), source("b.h5", 2)
    assert " ".join(arguments[1:]) in run("in") and values_of(config) == {"x": [1]}
    run(*arguments)
    assert values_of(config) == {"x": expected}


def test_each_group_of_a_file_is_a_source(tmp_path, config):
    path = write_hdf5(tmp_path / "a.h5", {"train/x": [1], "test/x": [2]})
    for group in ("train", "test", "train"):
        import_data(path, config, group=group)
    assert values_of(config) == {"x": [1, 2]}


def test_logs_are_named_as_if_no_file_had_been_skipped(tmp_path, config):
    for names in ("ab", "c"):
        for name in names:
            write_hdf5(tmp_path / f"in/{name}.h5", {"demo/x": [1]})
        import_data(tmp_path / "in", config, logs="group")
    assert list(Reader(config).logs) == ["a/demo", "b/demo", "c/demo"]


def test_only_new_and_mended_images_are_added(tmp_path, config, write):
    (
        write("in/cat/1.png", encoded_image(1)),
        write("in/dog/1.png", encoded_image(2)),
        write("in/dog/2.png", b"bad"),
    )
    with pytest.warns(ObjdsWarning, match="bad images"):
        import_data(tmp_path / "in", config, select="*", on_error="skip")
    write("in/dog/2.png", encoded_image(3)), write("in/dog/3.png", encoded_image(4))
    assert import_data(tmp_path / "in", config, select="*").rows == 2
    assert not import_data(tmp_path / "in", config, select="*").published
    rows = Reader(config)[:]
    assert list(rows["path"]) == ["cat/1.png", "dog/1.png", "dog/2.png", "dog/3.png"]
    assert rows["label"].tolist() == [0, 1, 1, 1] and [image[0, 0, 0] for image in rows["image"]] == [
        1,
        2,
        3,
        4,
    ]


def test_of_two_racing_imports_only_one_adds_a_file(config, source, monkeypatch):
    finish, rivals = Neighbours.finish, []

    def after_a_rival(self):
        while rivals:
            import_data(rivals.pop(), config)
        finish(self)

    monkeypatch.setattr(Neighbours, "finish", after_a_rival)
    rivals.append(source("a.h5", 1))
    with pytest.raises(ConflictError, match="some of the same sources"):
        import_data(rivals[0], config)
    rivals.append(source("b.h5", 2))
    import_data(source("c.h5", 3), config)
    assert values_of(config) == {"x": [1, 2, 3]}


def test_a_link_that_listed_no_sources_is_known_by_its_index(tmp_path, config, source, monkeypatch):
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(Imported, "tables", lambda self: ())
        link([source("a.h5", 1), source("b.h5", 2)], config, workers=1)
    assert "sources" not in config.history().writer_features
    for name, value in (("c.h5", 3), ("d.h5", 4)):
        source(name, value)
        link(tmp_path / "in", config, workers=1)
    assert values_of(config) == {"x": [1, 2, 3, 4]}
    source("a.h5", *np.arange(9))
    with pytest.raises(DataError, match=r"a\.h5' changed after"):
        link(tmp_path / "in", config, workers=1)


def test_numbered_arrays_keep_their_names_when_only_one_is_new(tmp_path, config):
    def save(number, names="xy"):
        for name in names:
            np.save(tmp_path / f"{name}_{number}.npy", [number])

    save(0), save(1)
    import_data(tmp_path / "*.npy", config)
    save(2)
    import_data(tmp_path / "*.npy", config)
    assert values_of(config) == {"x": [0, 1, 2], "y": [0, 1, 2]}
    save(0, "z")
    with pytest.raises(DataError, match="has only some of"):
        import_data(tmp_path / "*_0.npy", config)
