"""decode=, on_error= and with_options, on datasets, readers, windows and streams."""

import io
import pickle
import warnings

import numpy as np
import pytest
import torch
from PIL import Image

from objds import DataConfig, DataSaver, ImageDecoder, ObjdsWarning, Reader
from objds.errors import ConfigError, DataError, UnknownNameError
from objds.torch import DataLoader, Dataset, Windows, pad_collate
from tests.support.photos import save_photos, snapshot

CENTRE = ImageDecoder((16, 20), "center")
RANDOM = ImageDecoder(16, "random", flip=True)
BROKEN = (5, 6, 40)


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return save_photos({"endpoint": tmp_path_factory.mktemp("photos")})


@pytest.fixture(scope="module")
def damaged(tmp_path_factory):
    return save_photos({"endpoint": tmp_path_factory.mktemp("damaged")}, broken=BROKEN)


def assert_are_their_rows(images, numbers):
    assert np.array_equal(images, [CENTRE(snapshot(number)) for number in numbers.tolist()])


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("loader", [DataLoader, torch.utils.data.DataLoader])
def test_either_loader_gives_one_tensor_of_images(config, loader, workers):
    batches = list(loader(Dataset(config, decode={"image": CENTRE}), 48, True, num_workers=workers))
    assert len(batches) == 2
    for images, numbers in batches:
        assert (images.dtype, images.shape) == (torch.uint8, (48, 3, 16, 20)) and images.is_contiguous()
        assert_are_their_rows(images, numbers)


@pytest.mark.parametrize("index", [False, True])
def test_a_reader_and_its_stream_decode_too(config, index):
    reader = Reader(config, index=index, decode={"image": CENTRE})
    assert np.array_equal(reader[7]["image"], CENTRE(snapshot(7)))
    assert_are_their_rows(*reader[[9, 2]].values())
    assert reader[:0]["image"].shape == (0, 3, 16, 20)
    assert reader.take([3], decode=False)["image"] == [snapshot(3)]
    with reader.batches(4, superbatch=3) as stream:
        assert (stream.shapes["image"], stream.dtypes["image"]) == ((3, 16, 20), np.uint8)
        batch, _ = next(stream)
    assert_are_their_rows(batch["image"].reshape(12, 3, 16, 20), batch["number"].ravel())


@pytest.mark.slow
def test_jax_takes_decoded_images(config):
    import objds.jax

    with objds.jax.batches(Reader(config, decode={"image": CENTRE}), 4) as stream:
        init, step, release = stream.functional()
        for batch, _ in (next(stream), step(init(3))[1]):
            assert_are_their_rows(batch["image"], batch["number"])
        release()


def test_false_gives_bytes_and_no_decoder_gives_what_pillow_does(config):
    assert Dataset(config, decode={"image": False})[[1, 2]][0] == [snapshot(1), snapshot(2)]
    images, _ = next(iter(DataLoader(Dataset(config), 3)))
    assert all(np.array_equal(images[row], Image.open(io.BytesIO(snapshot(row)))) for row in range(3))


def test_images_without_a_size_are_listed_and_pad(config):
    dataset = Dataset(config, decode={"image": ImageDecoder(mode="L")})
    assert [tuple(image.shape) for image in dataset[:2][0]] == [(1, 48, 64), (1, 56, 72)]
    (values, sizes), _ = next(iter(DataLoader(dataset, 2, collate_fn=pad_collate)))
    assert values.shape == (2, 1, 56, 72) and sizes.tolist() == [[48, 64], [56, 72]]


def test_any_function_of_bytes_decodes(folder_location):
    config = DataConfig(**folder_location, dataset_name="clips", attributes=[("clip", "bytes", ())])
    with DataSaver(config) as saver:
        saver({"clip": [np.arange(count, dtype=">i2").tobytes() for count in (2, 4, 0)]})
    dataset = Dataset(config, decode={"clip": lambda data: np.frombuffer(data, ">i2")})
    ((values, lengths),) = next(iter(DataLoader(dataset, 3, collate_fn=pad_collate)))
    assert values.tolist() == [[0, 1, 0, 0], [0, 1, 2, 3], [0] * 4] and lengths.tolist() == [2, 4, 0]
    assert list(DataLoader(dataset.with_options(decode={"clip": len}), 3)) == [[[4, 8, 0]]]
    noisy = dataset.with_options(decode={"clip": lambda data, rng: rng.random()})
    first, again = (next(iter(DataLoader(noisy, 3)))[0] for _ in range(2))
    assert first == again and len(set(first)) == 3


def test_views_differ_by_their_options_alone(config):
    train, val, _ = Dataset(config, decode={"image": RANDOM}, as_dict=True).split(0.75, 0.25)
    val = val.with_options(decode={"image": CENTRE})
    assert_are_their_rows(*val[:].values())
    assert val[:]["number"].tolist() == list(range(72, 96)) and train[0]["image"].shape == (3, 16, 16)
    numbers = val.with_options(columns=["number"], transform=lambda row: row["number"] + 1)
    assert numbers[0] == 73 and list(numbers.with_options(transform=None)[0]) == ["number"]
    assert numbers.with_options(transform=None, columns=None, decode=None)[0]["image"].shape == (48, 80, 3)
    assert_are_their_rows(*pickle.loads(pickle.dumps(val))[:2].values())


@pytest.mark.slow
def test_the_frames_of_a_window_are_one_tensor_with_one_crop(folder_location):
    config = DataConfig(**folder_location, dataset_name="film", attributes=[("frame", "image", ())])
    with DataSaver(config) as saver:
        saver({"frame": [snapshot(1)] * 6})
    windows = Windows(Dataset(config), {"frame": (-2, 1)}, anchors=[0, 3, 4], edges="pad")
    frames, mask = next(iter(DataLoader(windows.with_options(decode={"frame": RANDOM}), 3)))
    assert frames.shape == (3, 3, 3, 16, 16) and not frames[~mask].any() and frames[0, 2].any()
    assert torch.equal(frames[1, 0], frames[1, 2]) and not torch.equal(frames[1], frames[2])
    assert windows[1][0][0].shape == (56, 72, 3)


@pytest.mark.parametrize("decode", [None, {"image": CENTRE}])
@pytest.mark.parametrize("options", [{}, {"num_workers": 1}])
def test_an_error_names_the_row_and_its_attribute(damaged, decode, options):
    with pytest.raises(DataError, match=r"Row 40 of attribute 'image'.*truncated"):
        list(DataLoader(Dataset(damaged, decode=decode).select(range(30, 60)), 8, **options))


@pytest.mark.filterwarnings("ignore::objds.ObjdsWarning")
def test_the_same_whole_row_stands_in_however_it_is_read(damaged):
    options = {"decode": {"image": CENTRE}, "on_error": "substitute", "with_index": True}
    dataset = Dataset(damaged, **options)
    with pytest.warns(ObjdsWarning, match=r"Row \d+ of attribute 'image'.*Row \d+ takes its place") as caught:
        images, numbers, indices = dataset[:]
    assert len(caught) == dataset.stats["substituted"] == 3
    assert_are_their_rows(images, numbers)
    assert torch.equal(numbers, indices) and (numbers != torch.arange(96)).nonzero().ravel().tolist() == [
        *BROKEN
    ]
    for loader in (DataLoader(dataset, 7), torch.utils.data.DataLoader(dataset, 5, num_workers=2)):
        assert torch.equal(torch.cat([batch[1] for batch in loader]), numbers)
    assert dataset.stats["substituted"] == 9
    with Reader(damaged, **options).batches(96, "ordered") as stream:
        assert next(stream)[0]["number"].tolist() == numbers.tolist()


@pytest.mark.filterwarnings("ignore::objds.ObjdsWarning")
def test_a_stand_in_comes_from_the_same_view(damaged):
    dataset = Dataset(damaged, on_error="substitute")
    assert dataset.select([40, 5, 77, 6])[:][1].tolist() == [77] * 4
    windows = Windows(dataset, {"image": (0, 2), "number": (0, 2)}, anchors=[39, 50, 4])
    assert windows[:][1].tolist() == [[50, 51]] * 3


def test_a_decoder_that_always_fails_ends_the_run(config):
    dataset = Dataset(config, decode={"image": lambda data: data.no_such_thing}, on_error="substitute")
    with (
        warnings.catch_warnings(action="error"),
        pytest.raises(DataError, match=r"no_such_thing.*failed too"),
    ):
        dataset[:4]
    assert dataset.stats["substituted"] == 0


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"decode": CENTRE}, ConfigError, "is a dict"),
        ({"decode": {"img": CENTRE}}, UnknownNameError, "img"),
        ({"decode": {"number": CENTRE}}, ConfigError, "int64"),
        ({"decode": {"image": "rgb"}}, ConfigError, "function of bytes"),
        ({"decode": {"image": ImageDecoder}}, ConfigError, "function of bytes"),
        ({"on_error": "skip"}, ConfigError, "substitute"),
        ({"transform": 3}, ConfigError, "transform"),
        ({"columns": ["img"]}, UnknownNameError, "img"),
    ],
)
def test_bad_options_are_refused(config, options, error, message):
    for make in (lambda: Dataset(config, **options), lambda: Reader(config).with_options(**options)):
        with pytest.raises(error, match=message):
            make()
