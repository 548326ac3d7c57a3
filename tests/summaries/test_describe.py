import io
import tracemalloc
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

from objds import Reader
from objds.errors import ConfigError, ObjdsWarning
from objds.schema import NUMBER_TYPES, DataAttribute
from objds.summaries.figures import Figures
from objds.summaries.quantiles import SHARES, Quantiles
from tests.support.command import objds, objds_json
from tests.support.looking import encoded, saved


def figures_of(values):
    values = np.asarray(values, float).reshape(-1)
    finite = values[np.isfinite(values)]
    return pytest.approx(
        {
            "count": len(values),
            **{name: getattr(finite, name)() for name in ("min", "max", "mean", "std")},
            **{f"q{share:02}": np.percentile(finite, share) for share in (1, 10, 50, 90, 99)},
            "nans": np.isnan(values).sum(),
            "infinities": np.isinf(values).sum(),
        },
        rel=1e-9,
    )


def own(found):
    return {name: found[name] for name in Figures().to_dict()}


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr("objds.summaries.figures._CHUNK_VALUES", 50)


def test_every_number_type_agrees_with_numpy(location, small_pieces):
    random = np.random.default_rng(0)
    attributes = [DataAttribute(name, name, (2, 3)) for name in NUMBER_TYPES]
    batch = {one.name: (random.random((40, 2, 3)) * 90).astype(int).astype(one.dtype) for one in attributes}
    batch["complex64"] *= 3 + 4j
    batch["float32"][::7, 0] = [np.nan, np.inf, -np.inf]
    config = saved(location, attributes, batch, max_object_size=4000)
    for index in (False, True):
        found = Reader(config, index=index).describe()
        assert (found["rows"], found["rows_read"]) == (40, 40)
        for name, values in batch.items():
            expected = figures_of(abs(values) if "complex" in name else values)
            assert own(found["attributes"][name]) == expected, name


@pytest.mark.parametrize("axis", [0, 1, 2, -1, -3])
def test_channels(folder_location, axis):
    random = np.random.default_rng(1)
    fixed = random.normal(size=(300, 2, 3, 4))
    varying = [random.normal(size=(2, n % 5, 4)) for n in range(300)]
    attributes = [("fixed", "float64", (2, 3, 4)), ("varying", "float64", (2, None, 4)), ("y", "int8")]
    config = saved(folder_location, attributes, {"fixed": fixed, "varying": varying, "y": [0] * 300})
    found = Reader(config).describe(channel_axis=axis)["attributes"]
    assert found["fixed"]["channels"] == list(map(figures_of, np.moveaxis(fixed, axis % 3 + 1, 0)))
    joined = np.concatenate(varying, axis=1)
    expected = None if axis == 1 else list(map(figures_of, np.moveaxis(joined, axis, 0)))
    assert found["varying"].get("channels") == expected
    assert own(found["varying"]) == figures_of(joined)
    assert found["varying"]["lengths"] == figures_of(np.arange(300) % 5)
    assert "channels" not in found["y"]


@pytest.mark.parametrize(
    ("values", "mean", "std"),
    [
        (1e12 + np.arange(200) % 2, 1e12 + 0.5, 0.5),
        (np.repeat([-1.7e308, 1.7e308], 100), 0, 1.7e308),
        (np.tile([-1.7e308, 1.7e308], 100), 0, 1.7e308),
        (np.tile([1e-300, 3e-300], 100), 2e-300, 1e-300),
        (np.full(170, 0.1), 0.1, 0),
        (np.zeros(170), 0, 0),
        (np.array([0, 2**64 - 1], "uint64"), 2.0**63, 2.0**63),
        (np.array([-(2**63), -(2**63) + 1]), -(2.0**63), 0),
    ],
)
def test_extremes_lose_no_digits(small_pieces, values, mean, std):
    (figures := Figures(histogram=True)).add(values)
    assert (figures.low, figures.high) == (values.min().item(), values.max().item())
    assert figures.std == pytest.approx(std, rel=1e-6, abs=0)
    assert figures.mean == pytest.approx(mean, rel=1e-12, abs=1e-12 * std)
    assert figures.histogram.counts.total() == len(values)


@pytest.mark.parametrize("dtype", ["float64", "int64"])
def test_a_histogram_stays_exact_as_its_range_grows(small_pieces, dtype):
    values = (np.random.default_rng(2).normal(size=1000) * np.geomspace(0.01, 1e4, 1000)).astype(dtype)
    (figures := Figures(histogram=True)).add(values)
    width = Fraction(2) ** figures.histogram.exponent
    assert figures.histogram.counts == Counter(Fraction(value) // width for value in values.tolist())
    assert 32 <= max(figures.histogram.counts) - min(figures.histogram.counts) <= 64


@pytest.mark.parametrize("order", ["random", "ascending", "periodic"])
@pytest.mark.parametrize(
    ("count", "step"), [(50_000, 7), pytest.param(9_000_000, 2**16, marks=pytest.mark.slow)]
)
def test_quantiles_of_many_values_are_near_in_rank(order, count, step):
    ranks = {
        "random": lambda: np.random.default_rng(3).permutation(count),
        "ascending": lambda: np.arange(count),
        "periodic": lambda: np.arange(count).reshape(4, -1).T.reshape(-1),
    }[order]()
    quantiles = Quantiles()
    for start in range(0, count, step):
        quantiles.add(ranks[start : start + step])
    assert {name: rank / count for name, rank in quantiles.to_dict().items()} == pytest.approx(
        SHARES, abs=0.002
    )


def test_lengths_and_classes(folder_location):
    attributes = [("label", "int8", (1,)), ("id", "int64"), ("code", "string", (), 3)]
    attributes += [("word", "str"), ("long", "str"), ("blob", "bytes"), ("gone", "float32")]
    batch = {
        "label": [0, 2, 2, -1] * 300,
        "id": np.arange(1200),
        "code": [b"a", b"\xffbc"] * 600,
        "word": ["é", "", "é"] * 400,
        "long": ["x"] * 1199 + ["x" * 257],
        "blob": [bytes(n % 7) for n in range(1200)],
        "gone": np.full(1200, np.nan),
    }
    config = saved(folder_location, attributes, batch, classes=["crane", "owl", "crane"])
    found = objds_json("describe", config)["attributes"]
    assert found == Reader(config).describe()["attributes"]
    classes = {
        name: [tuple(c.values()) for c in one["classes"]] for name, one in found.items() if "classes" in one
    }
    assert classes == {
        "label": [(-1, None, 300), (0, "crane", 300), (1, "owl", 0), (2, "crane", 600)],
        "code": [("a", None, 600), ("\\xffbc", None, 600)],
        "word": [("", None, 400), ("é", None, 800)],
    }
    for name, lengths in {"code": [1, 3] * 600, "word": [2, 0, 2] * 400, "blob": np.arange(1200) % 7}.items():
        assert (found[name]["count"], found[name]["lengths"]) == (1200, figures_of(lengths))
    assert (found["gone"]["mean"], found["gone"]["nans"]) == (None, 1200)
    lines = [line.split() for line in objds("describe", config).stdout.splitlines()]
    assert "id int64 1,200 0 1,199 599.5 346.4 11.99 119.9 599.5 1,079 1,187 0 0" in map(" ".join, lines)
    assert ["2", "crane", "600", "50.0%"] in lines


def test_images_are_decoded_and_bad_ones_named(folder_location):
    noise = np.random.default_rng(3).integers(0, 256, (64, 64, 3), "uint8")
    Image.fromarray(noise).save(jpeg := io.BytesIO(), "JPEG")
    colour, grey = np.full((2, 3, 4), [10, 20, 30, 255], "uint8"), np.full((6, 1), 40, "uint8")
    images = [encoded(colour), jpeg.getvalue()[:1500], encoded(grey)]
    config = saved(folder_location, [("image", "image")], {"image": images})
    found = Reader(config).describe(channel_axis=0)["attributes"]["image"]
    assert own(found) == figures_of([10, 20, 30, 40] * 6)
    assert [channel["mean"] for channel in found["channels"]] == [25, 30, 35]
    assert (found["heights"], found["widths"]) == (figures_of([2, 6]), figures_of([3, 1]))
    assert (found["unreadable"], found["unreadable_rows"]) == (1, [1])
    assert len(Reader(config).select([2]).describe(channel_axis=0)["attributes"]["image"]["channels"]) == 1
    assert "1 unreadable image, in rows 1" in objds("describe", config).stderr


def test_samples_and_views(folder_location):
    config = saved(folder_location, [("n", "int64"), ("m", "int8")], {"n": range(900), "m": [0] * 900})
    view = Reader(config, columns=["n"]).select(range(899, 0, -3))

    def values(**options):
        found = view.describe(**options)
        assert (found["rows"], list(found["attributes"])) == (300, ["n"])
        drawn = [one["value"] for one in found["attributes"]["n"]["classes"]]
        assert len(drawn) == found["rows_read"]
        return drawn

    assert values() == values(sample=10**6) == list(range(2, 900, 3))
    assert values(sample=100) == values(sample=100) != values(sample=100, seed=1)
    drawn = values(sample=100)
    assert len(drawn) == 100
    assert {n % 3 for n in drawn} == {2} and min(drawn) < 100 and max(drawn) > 800


def test_blobs_are_not_fetched(s3_location):
    config = saved(s3_location, [("blob", "bytes")], {"blob": [bytes(2**20)] * 4})
    reader = Reader(config)
    assert reader.describe()["attributes"]["blob"]["lengths"]["max"] == 2**20
    assert 0 < reader.stats["bytes_downloaded"] < 2**17


def test_no_rows_and_bad_arguments(folder_location):
    config = saved(folder_location, [("x", "float32", (None,)), ("label", "int64")], None)
    found = objds_json("describe", config, "--sample", "5")
    assert (found["rows_read"], found["attributes"]["x"]["max"]) == (0, None)
    assert "All 0 rows" in objds("describe", config).stdout
    for options, cause in [
        ({"sample": 0.1}, "sample is a whole number"),
        ({"sample": 1, "seed": -1}, "seed is a whole number"),
        ({"channel_axis": True}, "channel_axis is a whole number"),
        ({"channel_axis": 0}, r"along axis 0 .*'x': \(None,\)"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            Reader(config).describe(**options)


def test_a_foreign_classes_file_only_warns(folder_location):
    config = saved(folder_location, [("label", "int64")], {"label": [0]}, classes={"cat": 0})
    with pytest.warns(ObjdsWarning, match="by their numbers"):
        found = Reader(config).describe()
    assert found["attributes"]["label"]["classes"] == [{"value": 0, "name": None, "count": 1}]


def test_memory_stays_bounded_when_rows_grow(folder_location, monkeypatch):
    monkeypatch.setattr("objds.views.view._SCAN_BYTES", 2**20)
    values = [np.ones(1)] * 300 + [np.ones(2**17)] * 32
    reader = Reader(saved(folder_location, [("x", "float64", (None,))], {"x": values}), index=True)
    tracemalloc.start()
    try:
        assert reader.describe()["attributes"]["x"]["count"] == 300 + 2**22
        assert tracemalloc.get_traced_memory()[1] < 16 * 2**20
    finally:
        tracemalloc.stop()
