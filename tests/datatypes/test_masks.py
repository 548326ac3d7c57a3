import numpy as np
import pytest
from PIL import Image

import objds
from objds import DataConfig, DataSaver, ImageDecoder, Reader
from objds.errors import ConfigError, DataError
from objds.torch import DataLoader, Dataset, pad_collate
from tests.support.photos import encoded

BOX = (60, 50, 200, 150)
RANDOM = {"crop": "random", "flip": True, "scale": (0.3, 1)}


def classes(scale=1):
    ids = np.zeros((300 // scale, 400 // scale), np.uint8)
    left, top, right, bottom = (side // scale for side in BOX)
    ids[top:bottom, left:right], ids[-20:, :20] = 3, 15
    return ids


def with_palette(ids):
    image = Image.fromarray(ids)
    image.putpalette([i * k % 256 for i in range(256) for k in (37, 91, 53)])
    return image


def save(location, attributes, **columns):
    config = DataConfig(**location, dataset_name="d", attributes=attributes)
    with DataSaver(config) as saver:
        saver.append_log("all", columns)
    return config


@pytest.fixture
def scenes(folder_location):
    """A white box, with its mask at half the resolution, and its corners."""
    image = encoded(Image.fromarray((classes() == 3).astype(np.uint8) * 255), quality=100)
    attributes = [
        ("mask", "mask"),
        ("boxes", "float32", (None, 4)),
        ("image", "image"),
        ("coco", "int32", (1, 4)),
    ]
    columns = {"mask": classes(2), "boxes": [BOX], "image": image, "coco": [(60, 50, 140, 100)]}
    return save(folder_location, attributes, **{name: [value] * 16 for name, value in columns.items()})


def test_a_mask_reads_as_its_numbers(folder_location):
    ids = classes()
    wide = ids.astype(np.int64) * 1000
    given = [
        encoded(with_palette(ids), "PNG"),
        encoded(with_palette(ids), "PNG", bits=4, transparency=0),
        ids,
    ]
    config = save(
        folder_location, [("mask", "mask")], mask=[*given, with_palette(ids), wide, wide - 1, ids > 0]
    )
    for got, expected in zip(Reader(config)[:]["mask"], [*[ids] * 4, wide, wide - 1, ids > 0], strict=True):
        assert np.array_equal(got, expected) and got.dtype.kind in "iu"


@pytest.mark.parametrize(
    "wrong",
    [
        encoded(Image.new("RGB", (4, 4)), "PNG"),
        encoded(Image.new("L", (4, 4))),
        np.ones((4, 4)),
        np.ones((4, 4, 3), "u1"),
    ],
)
def test_colours_and_lossy_files_are_no_masks(folder_location, wrong):
    with pytest.raises(DataError, match="'mask', row 0"):
        save(folder_location, [("mask", "mask")], mask=[wrong])


def test_resizing_is_by_nearest_neighbour(folder_location):
    ids = np.random.default_rng(0).integers(0, 20, (61, 83), np.uint8)
    config = save(folder_location, [("mask", "mask")], mask=[ids])
    got = Reader(config, decode={"mask": ImageDecoder((32, 128))})[0]["mask"]
    assert got.dtype == np.int64 and np.array_equal(
        got, Image.fromarray(ids).resize((128, 32), Image.NEAREST)
    )


@pytest.mark.parametrize("views", [1, 2])
def test_masks_and_boxes_follow_their_image(scenes, views):
    decode = {
        "mask": ImageDecoder(96, views=views, **RANDOM),
        "image": ImageDecoder(96, views=views, boxes="boxes", **RANDOM),
    }
    (batch,) = DataLoader(Dataset(scenes, decode=decode, as_dict=True), 16, collate_fn=pad_collate)
    assert batch["image"].shape == (16, *[2] * (views - 1), 3, 96, 96)
    images, masks = batch["image"].reshape(-1, 3, 96, 96).numpy(), batch["mask"].reshape(-1, 96, 96).numpy()
    assert set(np.unique(masks)) == {0, 3, 15} and len(np.unique(masks, axis=0)) == 16 * views
    centres = np.arange(96) + 0.5
    for image, mask, (left, top, right, bottom) in zip(
        images, masks, batch["boxes"].values.reshape(-1, 4).numpy(), strict=True
    ):
        assert (image[0][mask == 3] > 50).all() and (image[0][mask != 3] < 205).all()
        inside = np.outer((top <= centres) & (centres <= bottom), (left <= centres) & (centres <= right))
        assert (inside != (mask == 3)).sum() <= 96


def test_fixed_boxes_in_windows(scenes):
    decode = {"image": ImageDecoder((30, 80), flip=True, boxes="coco", box_format="xywh")}
    reader = Reader(scenes, decode=decode)
    batch = objds.Windows(reader, {"coco": (0, 2), "image": 0}, edges="pad", all_rows=True)[:]
    flipped = batch["image"][:, 0, 10, 20] < 128
    assert 0 < flipped.sum() < 16
    assert np.allclose(batch["coco"][:, 0, 0], np.where(flipped[:, None], [40, 5, 28, 10], [12, 5, 28, 10]))
    assert not batch["coco"][-1, 1].any()
    with pytest.raises(ConfigError, match="move with 'image'"):
        objds.Windows(reader, {"coco": 0})


def test_decoders_that_would_part_a_mask_from_its_image_are_refused(scenes):
    with pytest.raises(ConfigError, match="cut elsewhere"):
        Reader(scenes, decode={"image": ImageDecoder(96, **RANDOM), "mask": ImageDecoder(96)})
    with pytest.raises(ConfigError, match="shaped like"):
        Reader(scenes, decode={"image": ImageDecoder(96, boxes="mask")})


def test_describe_counts_the_pixels_of_each_class(scenes):
    found = Reader(scenes).describe()["attributes"]["mask"]["classes"]
    assert {one["value"]: one["count"] for one in found} == {0: 16 * 26_100, 3: 16 * 3500, 15: 16 * 400}
