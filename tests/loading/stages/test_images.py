"""ImageDecoder against Pillow. The tolerances are those that docs/images.md states."""

import io
import pickle
from itertools import product

import numpy as np
import pytest
from PIL import Image, ImageOps

from objds import ImageDecoder
from objds.errors import ConfigError, DataError
from objds.loading.stages import pixels
from objds.loading.stages.jpeg import top_of
from tests.support.photos import encoded, photo

MEAN, NEARLY_ALL = 2.5, 16  # Of 255: the mean difference, and the one that 99% of the values stay within.


def by_pillow(data, size=None, box=None, mode="RGB"):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert(mode)
    image = image.resize(size[::-1], Image.BILINEAR, box) if size else image
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def assert_close(ours, theirs):
    assert (ours.shape, ours.dtype) == (theirs.shape, np.uint8)
    difference = np.abs(ours.astype(int) - theirs)
    assert difference.mean() <= MEAN and np.percentile(difference, 99) <= NEARLY_ALL


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def ramps(width, height):
    """A PNG whose red is a pixel's column, and whose green is its line."""
    columns, lines = np.meshgrid(np.arange(width), np.arange(height))
    return encoded(Image.fromarray(np.dstack([columns, lines, lines]).astype(np.uint8)), "PNG")


@pytest.mark.parametrize("format", ["JPEG", "BMP"])
@pytest.mark.parametrize("stored", [(120, 90), (333, 251), (500, 375), (641, 483), (1203, 905), (2501, 1877)])
def test_resized_photographs_match_pillow(stored, format):
    data, (width, height) = encoded(photo("china", stored), format), stored
    assert_close(ImageDecoder((224, 200))(data), by_pillow(data, (224, 200)))
    side = height * 0.875
    box = ((width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2)
    assert_close(ImageDecoder(224, "center", scale=0.875**2)(data), by_pillow(data, (224, 224), box))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"progressive": True},
        {"subsampling": 0},
        {"subsampling": 1},
        {"keep_rgb": True},
        {"format": "PNG"},
    ],
    ids=str,
)
def test_without_a_size_the_pixels_are_exactly_pillows(options):
    data = encoded(photo(), **options)
    assert np.array_equal(ImageDecoder()(data), by_pillow(data))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_turns_the_image_upright(orientation, format):
    data = encoded(photo("flower", (251, 187)), format, exif=turned(orientation))
    upright = by_pillow(data)
    assert upright.shape[1:] == ((251, 187) if orientation > 4 else (187, 251))
    assert np.array_equal(ImageDecoder()(data), upright)
    lossless = encoded(Image.fromarray(upright.transpose(1, 2, 0)), "BMP")
    decoder = ImageDecoder((60, 80), "random", flip=True, scale=(0.5, 1))
    assert_close(
        decoder(data, np.random.default_rng(orientation)),
        decoder(lossless, np.random.default_rng(orientation)),
    )


@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA"])
@pytest.mark.parametrize(
    "stored",
    ["L JPEG", "CMYK JPEG", "RGB JPEG", "P PNG", "P GIF", "RGBA PNG", "LA PNG", "1 PNG", "CMYK TIFF"],
)
def test_every_stored_mode_converts(stored, mode):
    its_mode, format = stored.split()
    image = photo("flower", (200, 150)).convert(its_mode)
    if "A" in its_mode:
        image.putalpha(Image.linear_gradient("L").resize(image.size).point(lambda value: 128 + value // 2))
    data = encoded(image, format)
    assert_close(ImageDecoder(mode=mode)(data), by_pillow(data, mode=mode))
    assert_close(ImageDecoder((40, 60), mode=mode)(data), by_pillow(data, (40, 60), mode=mode))


def test_lab_turns_grey():
    data = encoded(photo().convert("LAB"), "TIFF")
    assert_close(ImageDecoder(mode="L")(data), np.asarray(photo().convert("L"))[None])


def test_sixteen_bits_are_scaled_and_floats_refused():
    grey = np.asarray(photo().convert("L"))
    deep = encoded(Image.fromarray(grey.astype(np.uint16) * 257), "PNG")
    assert np.array_equal(ImageDecoder(mode="L")(deep)[0], grey)
    with pytest.raises(DataError, match="32-bit"):
        ImageDecoder()(encoded(Image.fromarray(grey / np.float32(255)), "TIFF"))


def test_fine_stripes_turn_grey_only_with_antialiasing():
    stripes = encoded(Image.fromarray(np.tile(np.uint8([0, 255]), (300, 150))), "PNG")
    assert ImageDecoder(110)(stripes)[:, :, 1:-1].std() < 10
    assert ImageDecoder(110, antialias=False)(stripes).std() > 50


def test_random_boxes_have_the_areas_shapes_and_flips_asked_for():
    decoder, data = ImageDecoder(64, "random", True, scale=(0.2, 0.5), ratio=(0.8, 1.5)), ramps(240, 200)
    rng = np.random.default_rng(0)
    crops = np.array([decoder(data, rng) for _ in range(300)], float)
    across, down = (crops[:, 0, 0, -1] - crops[:, 0, 0, 0]) * 64 / 63, np.ptp(crops[:, 1], (1, 2)) * 64 / 63
    areas, ratios = abs(across) * down / (240 * 200), abs(across) / down
    assert 0.19 < areas.min() < 0.22 and 0.48 < areas.max() < 0.51
    assert 0.78 < ratios.min() < 0.84 and 1.44 < ratios.max() < 1.53
    assert 0.4 < (across < 0).mean() < 0.6
    assert crops[:, :2].min() <= 1 and crops[:, 0].max() >= 238 and crops[:, 1].max() >= 198


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize("stored", [(1, 1), (2, 3), (3000, 2), (1, 900)])
def test_slivers_and_specks_decode(stored, format):
    data = encoded(Image.new("RGB", stored, (200, 100, 50)), format)
    for crop in ("random", "center", None):
        for size in (1, 32):
            assert np.abs(ImageDecoder(size, crop)(data).T - np.array([200, 100, 50])).max() <= 3


def test_blemishes_that_viewers_ignore_are_ignored():
    data = encoded(photo())
    scan = data.index(b"\xff\xda")
    broken_exif = b"\xff\xe1\x00\x10Exif\0\0nonsense"
    for odd in (
        data + b"trailer",
        data[:scan] + b"\0\0" + data[scan:],
        data[:-2] + bytes(9) + data[-2:],
        data[:2] + broken_exif + data[2:],
    ):
        assert np.array_equal(ImageDecoder()(odd), by_pillow(data))


def test_what_is_no_whole_image_is_refused():
    data = encoded(photo())
    size = data.index(b"\xff\xc0") + 5
    huge = data[:size] + b"\xf0\x00\xf0\x00" + data[size + 4 :]
    for bad, cause in (
        (b"", "no format"),
        (b"<html>", "no format"),
        (data[:9000], "truncated"),
        (huge, "bomb"),
    ):
        with pytest.raises(DataError, match=cause):
            ImageDecoder(32)(bad)


@pytest.mark.parametrize(
    "options",
    [
        {"size": 0},
        {"size": (3, 224, 224)},
        {"size": 2.5},
        {"size": 10**6},
        {"crop": "random"},
        {"size": 8, "crop": "centre"},
        {"size": 8, "flip": 0.3},
        {"size": 8, "scale": 0.5},
        {"size": 8, "crop": "center", "ratio": 1},
        {"size": 8, "crop": "center", "scale": (0.5, 1)},
        {"size": 8, "crop": "random", "scale": (1, 0.5)},
        {"size": 8, "crop": "random", "scale": (0.5, 2)},
        {"size": 8, "crop": "random", "ratio": (float("nan"), 1)},
        {"mode": "rgb"},
    ],
    ids=str,
)
def test_bad_options_are_refused_by_name(options):
    with pytest.raises(ConfigError, match=list(options)[-1]):
        ImageDecoder(**options)


def test_a_decoder_pickles_and_shows_its_options():
    decoder = ImageDecoder(8, "random", scale=0.5, mode="L")
    assert repr(pickle.loads(pickle.dumps(decoder))) == repr(eval(repr(decoder))) == repr(decoder)


@pytest.mark.parametrize(
    "options",
    [{}, {"progressive": True}, {"subsampling": 0}, {"restart_marker_rows": 1}, {"exif": turned(6)}],
    ids=lambda options: "".join(options),
)
def test_stopping_below_the_crop_changes_no_pixel(options, monkeypatch):
    data, stops = encoded(photo("china", (643, 483)), **options), []
    monkeypatch.setattr(pixels, "top_of", lambda *given: stops.append(top_of(*given)) or stops[-1])
    for seed, (size, mode) in enumerate(product((20, 50, 100, 300), ("RGB", "L", "RGBA"))):
        decoder = ImageDecoder(size, "random", True, scale=(0.1, 0.3), mode=mode)
        # A file with a trailer is decoded whole.
        assert np.array_equal(*(decoder(one, np.random.default_rng(seed)) for one in (data, data + b"\0")))
    assert sum(top is not None for top in stops) >= 6


def test_damage_is_refused_or_decoded_as_in_the_whole_image_wherever_the_crop_is():
    data, chance = encoded(photo(), progressive=True), np.random.default_rng(0)
    decoder = ImageDecoder(64, "center", scale=0.1)

    def outcome(file):
        try:
            return decoder(file).tobytes()
        except DataError:
            return None

    assert outcome(data[:-2000]) is None
    second_scan = data.index(b"\xff\xda", data.index(b"\xff\xda") + 2)
    for at in (second_scan + 3, second_scan + 4, second_scan + 5, *chance.integers(700, len(data) - 2, 20)):
        damaged = data[:at] + b"\x77" + data[at + 1 :]
        assert outcome(damaged) == outcome(damaged + b"\0")
