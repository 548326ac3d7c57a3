"""Windows with steps, globs, repeated edges and crops."""

import h5py
import numpy as np
import pytest
import torch

from objds import DataConfig, DataSaver, import_data, link
from objds.errors import ConfigError, UnknownNameError
from objds.torch import DataLoader, Dataset, Windows
from tests.support.linking import upload, write_simulations


@pytest.fixture
def dataset(tmp_path):
    attributes = [("obs/a", "int64", ()), ("obs/b", "int64", ()), ("text", "str", ()), ("ok", "bool", ())]
    config = DataConfig(tmp_path, dataset_name="d", attributes=attributes, max_object_size=100)
    with DataSaver(config) as saver:
        for name, rows in (("one", np.arange(1, 11)), ("two", np.arange(11, 14))):
            saver.append_log(
                name, {"obs/a": rows, "obs/b": -rows, "text": list(map(str, rows)), "ok": rows != 4}
            )
    with Dataset(config, as_dict=True) as opened:
        yield opened


def lists(windows, name="obs/a"):
    return [item[name].tolist() for item in windows]


def test_steps_and_globs(dataset):
    windows = Windows(dataset, {"obs/*": (-8, 1, 2), "obs/b": 0, "text": range(-4, 0, 3)})
    assert list(windows[0]) == ["obs/a", "obs/b", "text"] and windows[0]["text"] == ["5", "8"]
    assert lists(windows) == [[1, 3, 5, 7, 9], [2, 4, 6, 8, 10]] and lists(windows, "obs/b") == [-9, -10]
    assert lists(Windows(dataset, {"obs/a": (-8, 1, 2)}, valid="ok")) == [[1, 3, 5, 7, 9]]
    with pytest.raises(UnknownNameError, match="act"):
        Windows(dataset, {"act/*": 0})
    with pytest.raises(ConfigError, match="step"):
        Windows(dataset, {"obs/a": (0, 4, 0)})


def test_padding_at_every_row(dataset):
    spans = {"obs/a": (-1, 3), "text": (0, 2)}
    repeated, padded = (
        Windows(dataset, spans, edges="repeat"),
        Windows(dataset, spans, edges="pad", all_rows=True),
    )
    assert len(repeated) == len(padded) == 13 and len(Windows(dataset, spans, edges="pad")) == 7
    assert lists(repeated)[9:11] == [[9, 10, 10, 10], [11, 11, 12, 13]] and repeated[9]["text"] == [
        "10",
        "10",
    ]
    assert lists(padded)[9:11] == [[9, 10, 0, 0], [0, 11, 12, 13]]
    assert lists(repeated, "window_mask") == lists(padded, "window_mask")
    assert Windows(dataset, spans, edges="repeat", valid="ok", stride=2).anchors.tolist() == [0, 6, 8, 10, 12]
    with pytest.raises(ConfigError, match="all_rows"):
        Windows(dataset, spans, all_rows=True)


@pytest.mark.parametrize("add", [import_data, link])
def test_a_crop_has_one_seeded_place_for_all_fields(tmp_path, add):
    arrays = write_simulations(tmp_path / "a.hdf5", chunks=(1, 2, 5, 4))
    add(
        tmp_path / "a.hdf5",
        config := DataConfig(tmp_path, dataset_name="d", max_object_size=9000),
        logs="axis",
    )
    density, velocity = (arrays[name].reshape(30, 12, 16, -1) for name in list(arrays)[:2])

    def places(index, seed, epochs=1):
        with Dataset(config, index=index, with_index=True) as dataset:
            windows = Windows(dataset, {"t?_fields/*": (0, 3, 2)}, crop=(4, 6))
            loader, found = DataLoader(windows, batch_size=5, seed=seed), []
            for batch in (batch for _ in range(epochs) for batch in loader):
                for first, second, row in zip(*(one.numpy() for one in batch), strict=True):
                    (x, y), rows = np.argwhere(density[row, ..., 0] == first[0, 0, 0])[0], [row, row + 2]
                    assert np.array_equal(first, density[rows, x : x + 4, y : y + 6, 0])
                    assert np.array_equal(second, velocity[rows, x : x + 4, y : y + 6])
                    found.append((x, y))
            with pytest.raises(ConfigError, match="at least as large"):
                Windows(dataset, {"t0_fields/density": 0}, crop=(13, 4))
        return found

    twice = places(False, 0, epochs=2)
    assert twice[:24] == places(True, 0) != twice[24:] and twice[:24] != places(False, 1)
    assert len(set(twice)) > 24


def test_index_mode_fetches_only_the_chunks_of_a_crop(tmp_path, s3_location):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset(
            "u", data=np.random.default_rng(0).random((1, 1, 128, 128, 128), "f4"), chunks=(1, 1, 16, 16, 16)
        )
    config = DataConfig(**s3_location, dataset_name="d")
    link(upload(tmp_path / "a.h5", config), config, logs="axis")
    with Dataset(config, index=True) as dataset:
        assert Windows(dataset, {"u": 0}, crop=(32, 32, 32))[0][0].shape == torch.Size([32, 32, 32])
        assert dataset.stats["bytes_downloaded"] < 30 * 16**3 * 4
