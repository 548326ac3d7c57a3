"""Values that differ in size, from the saver to the reader."""

import io
import sys

import ml_dtypes
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image

import objds
from objds.errors import ConfigError, DataError, IntegrityError, MissingExtraError
from objds.format.snapshot import snapshot_of
from objds.write import uploader

ZLIB = {"complib": "zlib", "complevel": 1}
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=5,
)
BLOBS = {"str": st.text(), "bytes": st.binary(max_size=300), "json": JSON}


def saved(location, attributes, batch, **options):
    config = objds.DataConfig(**location, dataset_name="d", attributes=attributes, **options)
    with objds.DataSaver(config, refresh=True) as saver:
        saver(batch)
    return config


def shards_of(config):
    return snapshot_of(config.history(10), None).shards


def exact(value):
    return (value.dtype, value.shape, value.tobytes()) if isinstance(value, np.ndarray) else repr(value)


@st.composite
def tables(draw):
    attributes, values = [], {}
    for name in ["b", "a", "group/c"][: draw(st.integers(1, 3))]:
        kind = draw(st.sampled_from([*BLOBS, "bool", "uint8", "int16", "uint64", "float32", "complex128"]))
        shape = () if kind in BLOBS else draw(st.lists(st.sampled_from([None, 1, 3]), min_size=1, max_size=3))
        sizes = st.tuples(*(st.integers(0, 6) if size is None else st.just(size) for size in shape))
        attributes.append((name, kind, tuple(shape)))
        values[name] = BLOBS[kind] if kind in BLOBS else arrays.arrays(kind, sizes)
    return attributes, draw(st.lists(st.fixed_dictionaries(values), min_size=1, max_size=12))


@pytest.mark.slow
@settings(
    max_examples=40, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(
    tables(),
    st.sampled_from([None, ZLIB, {"complib": "blosc"}]),
    st.sampled_from([200, 1000, 2**20]),
    st.data(),
)
def test_any_rows_come_back_exactly(tmp_path_factory, table, compressor, limit, data):
    attributes, rows = table
    config = objds.DataConfig(
        endpoint=tmp_path_factory.mktemp("store"),
        dataset_name="d",
        attributes=attributes,
        compressor=compressor,
        max_object_size=limit,
    )
    cut = data.draw(st.integers(0, len(rows)))
    with objds.DataSaver(config, inmemory=True) as saver:
        saver({name: [row[name] for row in rows[:cut]] for name in rows[0]})
        for row in rows[cut:]:
            saver.append(row)

    assert all(shard.values_size <= limit + 24 or shard.rows == 1 for shard in shards_of(config))
    chosen = data.draw(st.lists(st.integers(0, len(rows) - 1), max_size=10)) + list(range(len(rows)))
    for index in (False, True):
        with objds.Reader(config, index=index) as reader:
            for name, column in reader.take(chosen).items():
                assert list(map(exact, column)) == [exact(rows[row][name]) for row in chosen]
            assert {name: exact(value) for name, value in reader[-1].items()} == {
                name: exact(value) for name, value in rows[-1].items()
            }
            assert all(len(column) == 0 for column in reader.take([]).values())


@pytest.mark.parametrize("compressor", [None, ZLIB])
def test_empty_huge_and_nul_ended_values_survive(location, compressor):
    huge = np.random.default_rng(0).bytes(300_000)
    batch = {
        "text": ["", "a\0\0", "\0", "é🙂" * 50_000, "", "z"],
        "blob": [b"", b"a\0\0", b"\0", b"", huge, b""],
        "meta": [None, {}, [], "", {"a": [2**70, "\0"]}, 0.1],
        "points": [np.full((n, 3), n, ml_dtypes.bfloat16) for n in (0, 1, 30_000, 0, 2, 0)],
    }
    attributes = [
        ("text", "str", ()),
        ("blob", "bytes", ()),
        ("meta", "json", ()),
        ("points", "bfloat16", (None, 3)),
    ]
    config = saved(location, attributes, batch, compressor=compressor, max_object_size=2**16)

    assert [shard.rows for shard in shards_of(config)] == [2, 1, 1, 1, 1]
    for index in (False, True):
        with objds.Reader(config, index=index) as reader:
            for name, column in reader[::-1].items():
                assert type(column) is list
                assert list(map(exact, column)) == list(map(exact, batch[name][::-1]))
            assert reader.lengths("text").tolist() == [0, 3, 1, 300_000, 0, 1]
            assert reader.select([2, 1]).lengths("points").tolist() == [30_000, 1]


@pytest.mark.parametrize("compressor", [None, ZLIB])
@pytest.mark.parametrize("index", [False, True])
def test_a_column_of_nothing_but_empty_values(s3_location, compressor, index):
    attributes = [("text", "str", ()), ("grid", "int8", (None, None))]
    grids = [np.empty((0, 4), "int8"), np.empty((5, 0), "int8")]
    config = saved(s3_location, attributes, {"text": ["", ""], "grid": grids}, compressor=compressor)
    batch = objds.Reader(config, index=index)[:]
    assert (batch["text"], [grid.shape for grid in batch["grid"]]) == (["", ""], [(0, 4), (5, 0)])


def test_they_compress_and_fill_shards_to_their_size(folder_location):
    batch = {"text": ["word " * length for length in range(500)]}
    config = saved(folder_location, [("text", "str", ())], batch, compressor=ZLIB, max_object_size=100_000)
    *full, _ = shards_of(config)
    assert len(full) == 6
    assert all(97_000 < shard.values_size <= 100_008 and shard.size < 20_000 for shard in full)


@pytest.mark.parametrize("index", [False, True])
def test_a_damaged_value_is_refused(location, index):
    config = saved(location, [("blob", "bytes", ())], {"blob": [b"needle" * 10]})
    store, (shard,) = config.store(10), shards_of(config)
    store.put(shard.key, [store.get(shard.key, 2**20).replace(b"needle", b"noodle", 1)])
    with pytest.raises(IntegrityError, match="damaged"):
        objds.Reader(config, index=index, timeout=5)[0]


@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize(
    ("offsets", "shapes"),
    [
        ([-1, 1, 4], [2, 3]),
        ([0, 2, 5], [2, 3]),
        ([3, 2, 4], [-1, 2]),
        ([0, 2, 4], [3, 1]),
        ([1, -(2**63), 4], [0, 0]),
    ],
)
@pytest.mark.parametrize("shape", [(None,), (None, 1)])
def test_impossible_offsets_with_right_checksums_are_refused(folder_location, shape, offsets, shapes, index):
    config = objds.DataConfig(**folder_location, dataset_name="d", attributes=[("x", "int32", shape)])
    with objds.DataSaver(config, inmemory=True) as saver:
        saver({"x": np.zeros((2, 2, *shape[1:]), "int32")})
        stored = {array.role: entries for array, entries in saver._packer._entries.items()}
        stored["offsets"][:3], stored["shapes"][:2, 0] = offsets, shapes
    with pytest.raises(IntegrityError, match="impossible place or shape"):
        objds.Reader(config, index=index)[:]


@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize("compressor", [None, ZLIB])
def test_lengths_fetches_no_values(s3_location, compressor, index):
    random = np.random.default_rng(0)
    rows = [random.integers(256, size=(2, length), dtype="uint8") for length in range(5000, 5300)]
    attributes = [("x", "uint8", (2, None)), ("y", "int8", ())]
    config = saved(
        s3_location, attributes, {"x": rows, "y": [0] * 300}, compressor=compressor, max_object_size=2**20
    )
    with objds.Reader(config, index=index) as reader:
        assert reader.lengths("x").tolist() == list(range(5000, 5300))
        assert 0 < reader.stats["bytes_downloaded"] < 50_000
        with pytest.raises(ConfigError, match="is fixed"):
            reader.lengths("y")


def test_append_costs_nothing_in_hdf5_for_a_row(folder_location, monkeypatch):
    shards, encode = [], uploader.encode_shard
    monkeypatch.setattr(uploader, "encode_shard", lambda *given: shards.append(given[1]) or encode(*given))
    config = objds.DataConfig(**folder_location, dataset_name="d", attributes=[("x", "int32", (None,))])
    buffer = np.zeros(5, "int32")
    with objds.DataSaver(config) as saver:
        for number in range(500):
            buffer[:] = number
            saver.append({"x": buffer[: number % 6]})
        assert not shards
    assert shards == [500]
    assert [row.tolist() for row in objds.Reader(config)[:]["x"]] == [[n] * (n % 6) for n in range(500)]


def _nested(depth):
    return [_nested(depth - 1)] if depth else 0


@pytest.mark.parametrize(
    ("kind", "shape", "good", "bad", "message"),
    [
        ("float32", (None, 3), [[1, 2, 3]], [[1, 2]], "declared shape"),
        ("int8", (None,), [1], [1, 300], "300"),
        ("int8", (None,), [1], 5, "declared shape"),
        ("int8", (None,), [1], None, "declared shape"),
        ("int8", (None, None), [[1]], [[1], [1, 2]], "differ in shape"),
        ("str", (), "a", "\ud800", "UTF-8"),
        ("str", (), "a", b"\xff", "UTF-8"),
        ("str", (), "a", None, "expected text"),
        ("bytes", (), b"a", "a", "expected bytes"),
        ("json", (), 1, {1: 2}, "not text"),
        ("json", (), 1, {"a": {1}}, "holds a set"),
        ("json", (), 1, _nested(101), "nested"),
    ],
)
def test_a_value_that_would_change_is_refused_with_its_row(folder_location, kind, shape, good, bad, message):
    config = objds.DataConfig(**folder_location, dataset_name="d", attributes=[("x", kind, shape)])
    with (
        objds.DataSaver(config, inmemory=True) as saver,
        pytest.raises(DataError, match=f"'x', row 1.*{message}"),
    ):
        saver({"x": [good, bad]})
    assert len(objds.Reader(config)) == 0


def encoded(image, kind, **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("index", [False, True])
def test_images_keep_their_bytes_and_decode_on_reading(location, tmp_path, index):
    pixels = np.random.default_rng(0).integers(256, size=(5, 7, 3), dtype="uint8")
    deep, real = pixels[..., 0].astype("uint16") * 257, pixels[..., 0].astype("float32") / 7
    jpeg, palette = encoded(Image.fromarray(pixels), "JPEG"), Image.fromarray(pixels).quantize(4)
    (tmp_path / "a.jpg").write_bytes(jpeg)
    lossy = np.array(Image.open(tmp_path / "a.jpg"))
    cases = [
        (tmp_path / "a.jpg", lossy),
        (str(tmp_path / "a.jpg"), lossy),
        (jpeg, lossy),
        (palette, np.array(palette.convert("RGB"))),
        *((Image.fromarray(one), one) for one in (pixels, pixels[..., 0], deep, real)),
    ]
    config = saved(location, [("image", "image", ())], {"image": [source for source, _ in cases]})
    with objds.Reader(config, index=index) as reader:
        assert list(map(exact, reader[:]["image"])) == [exact(expected) for _, expected in cases]
        assert reader.take([0, 1, 2], decode=False)["image"] == [jpeg] * 3


@pytest.mark.slow
def test_bad_images(folder_location, tmp_path, monkeypatch):
    png = encoded(Image.effect_noise((64, 64), 50), "PNG")
    attributes = [("image", "image", ())]
    for bad, message in [
        (b"text", "not an image"),
        (tmp_path / "no.png", "can't be read"),
        (5, "expected a path"),
    ]:
        with pytest.raises(DataError, match=f"row 1.*{message}"):
            saved(folder_location, attributes, {"image": [png, bad]})
    reader = objds.Reader(saved(folder_location, attributes, {"image": [png, png[:200]]}))
    with pytest.raises(DataError, match="Row 1 of attribute 'image'"):
        reader[:]
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(MissingExtraError, match=r"\[image\]"):
        reader[0]
    assert reader.take([0], decode=False)["image"] == [png]
