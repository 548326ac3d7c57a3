"""Crops: one box for all attributes of a grid, in rows of one shape or of many."""

from collections import Counter

import h5py
import numpy as np
import pytest

import objds
import objds.torch
from objds import Crops, DataEditor, Mix, Reader, Windows
from objds.errors import ConfigError, DataError, UnknownNameError
from tests.support.command import objds as command
from tests.support.saving import epoch_of, one_epoch, save_columns

SHAPES = [(5, 9, 7), (4, 5, 6), (12, 6, 20), (6, 7, 8), (9, 9, 9)]
ANY = (None, None, None)
ATTRIBUTES = [
    ("ct", "int32", ANY),
    ("number", "int64", ()),
    ("fields", "float32", (2, *ANY)),
    ("id", "str", ()),
]


def volume(number, shape):
    """Each value tells its row and its place."""
    return (number * 10**6 + np.tensordot([10**4, 100, 1], np.indices(shape), 1)).astype("int32")


def columns_of(numbers, shapes):
    volumes = list(map(volume, numbers, shapes))
    fields = [np.stack([one, -one]).astype("float32") for one in volumes]
    return {"ct": volumes, "number": np.array(numbers), "fields": fields, "id": list(map(str, numbers))}


def saved(location, shapes=SHAPES, **options):
    return save_columns(location, columns_of(range(len(shapes)), shapes), attributes=ATTRIBUTES, **options)


def corners_in(batch, size):
    """Checks each box against its first value."""
    for ct, number, fields, name in zip(*(batch[one[0]] for one in ATTRIBUTES), strict=True):
        first = int(ct[0, 0, 0])
        assert ct.tolist() == (volume(0, size) + first).tolist() and fields.tolist() == [
            ct.tolist(),
            (-ct).tolist(),
        ]
        assert first // 10**6 == number == int(name)
        yield int(number), (first // 10**4 % 100, first // 100 % 100, first % 100)


@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize("edited", [False, True])
def test_every_place_of_every_row_comes_with_one_box_for_all(folder_location, index, edited):
    config, shapes = saved(folder_location, max_object_size=2**13), dict(enumerate(SHAPES))
    if edited:
        with DataEditor(config) as edit:
            edit.update([1], columns_of([1], [(8, 8, 8)]))
            edit.delete([3])
        shapes[1] = (8, 8, 8)
        del shapes[3]
    crops = Crops(Reader(config, index=index), (4, 5, 6), per_row=40)
    with crops.batches(16, "epochs") as stream:
        epochs = [
            [one for batch in epoch_of(stream) for one in corners_in(batch, (4, 5, 6))] for _ in range(3)
        ]
    assert Counter(number for number, _ in epochs[0]) == dict.fromkeys(shapes, 40)
    assert sorted(epochs[0]) != sorted(epochs[1])
    for number, shape in shapes.items():
        corners = np.array([corner for epoch in epochs for row, corner in epoch if row == number])
        assert not corners.min(axis=0).any() and tuple(np.add(corners.max(axis=0), (4, 5, 6))) == shape


def test_crops_in_a_mix_resume_on_other_ranks(folder_location):
    dataset = objds.torch.Dataset(saved(folder_location), as_dict=True)
    parts = {"a": dataset.select([4, 0]), "b": dataset.select([2])}
    mix = objds.torch.Mix({name: objds.torch.Crops(one, (..., 3, 3, 3), 8) for name, one in parts.items()})
    steps = iter(whole := objds.torch.DataLoader(mix, 4, shuffle=True))
    next(steps)
    state, rest = whole.state_dict(), [sorted(corners_in(batch, (3, 3, 3))) for batch in steps]
    ranks = [objds.torch.DataLoader(mix, 2, shuffle=True, rank=rank, world_size=2) for rank in range(2)]
    for loader in ranks:
        loader.load_state_dict(state)
    resumed = [
        sorted(one for its in step for one in corners_in(its, (3, 3, 3))) for step in zip(*ranks, strict=True)
    ]
    assert resumed == rest and len(rest) == 5


@pytest.mark.parametrize("complevel", [0, 1])
@pytest.mark.parametrize("shape", [ANY, (96, 99, 99)])
def test_index_mode_fetches_only_the_blocks_of_a_box(s3_location, shape, complevel):
    rows = [volume(number, (96, 99, 99)) for number in range(2)]
    options = {"attributes": [("ct", "int32", shape)], "compressor": {"complevel": complevel}}
    config = save_columns(s3_location, {"ct": rows}, **options)
    reader = Reader(config, index=True)
    boxes = Crops(reader, (8, 8, 8))[:]["ct"]
    assert (boxes == volume(0, (8, 8, 8)) + boxes[:, :1, :1, :1]).all()
    assert (boxes[:, 0, 0, 0] // 10**6).tolist() == [0, 1]
    fetched, whole = reader.stats["bytes_downloaded"], Reader(config, index=True)
    assert (np.stack(whole[:]["ct"]) == rows).all()
    assert fetched < whole.stats["bytes_downloaded"] / 4


@pytest.mark.parametrize("complevel", [0, 1])
@pytest.mark.parametrize("shape", [(150_001,), (3, 50_000), (2, 181, 401)])
def test_rows_of_several_blocks_are_whole_in_every_reader(folder_location, tmp_path, shape, complevel):
    rows = np.random.default_rng(0).integers(99, size=(3, *shape), dtype="int32")
    config = save_columns(folder_location, {"x": rows}, compressor={"complevel": complevel})
    (path,) = tmp_path.glob("**/shards/*.h5")
    with h5py.File(path) as file:
        assert (file["x"][:] == rows).all()
    command("verify", config)
    for index in (False, True):
        reader = Reader(config, index=index)
        assert (reader[:]["x"] == rows).all()
        assert (Crops(reader, shape)[:]["x"] == rows).all()
        box = Crops(reader, (*shape[:-1], shape[-1] - 1))[1]["x"]
        assert (box == rows[1, ..., 1:]).all() or (box == rows[1, ..., :-1]).all()


@pytest.mark.parametrize(("per_row", "names"), [(1, "01234"), (6, "01234"), (6, "124")])
def test_a_takedown_leaves_out_all_crops_of_a_row(folder_location, per_row, names):
    config = saved(folder_location)

    def loader():
        rows = objds.torch.Dataset(config, as_dict=True)
        rows = rows.select([name in names for name in objds.Reader(config)[:]["id"]])
        return objds.torch.DataLoader(objds.torch.Crops(rows, (3, 3, 3), per_row), 1, shuffle=True)

    steps = iter(whole := loader())
    next(steps)
    state, rest = whole.state_dict(), [one for batch in steps for one in corners_in(batch, (3, 3, 3))]
    with DataEditor(config) as edit:
        edit.delete([1, 3])
    (resumed := loader()).load_state_dict(state)
    found = [one for batch in resumed for one in corners_in(batch, (3, 3, 3))]
    assert [row for row, _ in found] == [row for row, _ in rest if row not in (1, 3)]


@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize("size", [(3,), (3, 4)])
def test_boxes_of_fewer_dimensions(folder_location, index, size):
    shapes = [(5 + row, 6 + row if size[1:] else 6, 3) for row in range(4)]
    attribute = ("ct", "int32", (None, None if size[1:] else 6, 3))
    config = save_columns(
        folder_location, {"ct": list(map(volume, range(4), shapes))}, attributes=[attribute]
    )
    batch = Crops(Reader(config, index=index, with_index=True), size, per_row=3)[:]
    assert batch["dataset_sample_index"].tolist() == np.arange(4).repeat(3).tolist()
    assert (batch["ct"] == volume(0, (3, 4 if size[1:] else 6, 3)) + batch["ct"][:, :1, :1, :1]).all()
    assert (batch["ct"][:, 0, 0, 0] // 10**6 == batch["dataset_sample_index"]).all()


def test_rows_that_have_no_one_box_are_refused_by_name(folder_location):
    config = saved(folder_location)
    with pytest.raises(DataError, match=r"'ct' in row 1, \(4, 5, 6\), can't hold a box of \(5, 5, 5\)"):
        Crops(Reader(config), (5, 5, 5))[:]
    with DataEditor(config) as edit:
        edit.update([2], {"ct": [volume(2, (7, 7, 7))]})
    with pytest.raises(DataError, match=r"'fields' in row 2, .* is not that of its other arrays"):
        Crops(Reader(config), (3, 3, 3))[:]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda rows: Crops(rows, (3, 3)), "the only ones that vary"),
        (lambda rows: Crops(rows, 3), "size has a size for each"),
        (lambda rows: Crops(rows, (3, 3, 0)), "size has a size for each"),
        (lambda rows: Crops(rows, (3, 3, 3), per_row=0), "per_row"),
        (lambda rows: Crops(rows.with_options(transform=dict), (3, 3, 3)), "pass Crops a transform"),
        (lambda rows: Crops(rows.with_options(on_error="substitute"), (3, 3, 3)), "another row's values"),
        (lambda rows: Crops(Mix({"a": rows}), (3, 3, 3)), "not a Mix"),
        (lambda rows: Crops(rows, (3, 3, 3)).batches(max_tokens=99, length="ct"), "take a batch_size"),
        (lambda rows: Windows(rows, {"ct": (0, 2)}, crop=(3, 3, 3)), "Use Crops"),
    ],
)
def test_bad_arguments_are_refused(folder_location, make, cause):
    with pytest.raises(ConfigError, match=cause):
        make(Reader(saved(folder_location)))


def cut(kind, reader, size):
    """Rows, also where they come as windows of one step."""
    if kind is Crops:
        return Crops(reader, size)
    return Windows(reader, dict.fromkeys(reader.column_names, 0), crop=size)


@pytest.mark.parametrize("kind", [Crops, Windows])
@pytest.mark.parametrize("size", [(8, 8), (..., np.int64(8), 8)])
def test_a_field_with_levels_gets_the_box_of_the_surface(folder_location, kind, size):
    grid = volume(0, (6, 10, 16))
    columns = {"t": np.stack([grid] * 5, axis=1), "sst": grid, "pose": np.ones((6, 3, 3))}
    (batch,) = one_epoch(cut(kind, Reader(save_columns(folder_location, columns)), size), 6)
    assert [one.shape[1:] for one in batch.values()] == [(5, 8, 8), (8, 8), (3, 3)]
    assert (batch["t"] == batch["sst"][:, None]).all()


@pytest.mark.parametrize("kind", [Crops, Windows])
@pytest.mark.parametrize("other", [(9, 10, 16), (12, 16)])
def test_fields_that_could_hold_the_box_on_other_grids_are_refused(folder_location, kind, other):
    reader = Reader(save_columns(folder_location, {"sst": np.ones((2, 10, 16)), "t": np.ones((2, *other))}))
    with pytest.raises(ConfigError, match="the same in all that could hold the box"):
        cut(kind, reader, (8, 8))


@pytest.mark.parametrize("kind", [Crops, Windows])
@pytest.mark.parametrize("index", [False, True])
def test_dimensions_are_found_by_name_in_any_order(folder_location, tmp_path, kind, index):
    import xarray

    grid = volume(0, (6, 10, 16))
    variables = {
        "t": (("time", "level", "lat", "lon"), np.stack([grid] * 12, axis=1)),
        "turned": (("time", "lon", "lat"), grid.transpose(0, 2, 1)),
        "zonal": (("time", "lat"), grid[:, :, 0]),
        "profile": (("time", "level"), np.ones((6, 12))),
    }
    xarray.Dataset(variables).to_netcdf(tmp_path / "weather.nc")
    config = objds.DataConfig(**folder_location, dataset_name="weather", allow_sources=[str(tmp_path)])
    objds.link(tmp_path / "weather.nc", config, workers=1)
    reader = Reader(config, columns=list(variables), index=index)
    batch = cut(kind, reader, {"lon": 5, "lat": 4})[:]
    assert [one.shape[1:] for one in batch.values()] == [(12, 4, 5), (5, 4), (4,), (12,)]
    assert (batch["t"][:, 0] == volume(0, (1, 4, 5)) + batch["t"][:, 0, :1, :1]).all()
    assert (batch["turned"].transpose(0, 2, 1) == batch["t"][:, 0]).all()
    assert (batch["zonal"] == batch["t"][:, 0, :, 0] // 100 * 100).all()
    with pytest.raises(UnknownNameError, match=r"a dimension 'x', only \['level', 'lat', 'lon'\]"):
        cut(kind, reader, {"x": 4})
