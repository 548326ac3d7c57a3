import io

import h5py
import numpy as np
import pytest
import soundfile

import objds
from objds import AudioDecoder, DataConfig, DataSaver, Reader
from objds.errors import DataError
from objds.importers import export_data, import_data
from objds.torch import DataLoader, Dataset, pad_collate
from tests.support.sounds import sound_file, sweep

FORMS = [(1, 16_000, 1, "WAV"), (2, 44_100, 2, "FLAC"), (1.5, 48_000, 1, "MP3"), (0.25, 8_000, 2, "OGG")]


def save(location, files, **options):
    config = DataConfig(**location, dataset_name="d", attributes=[("audio", "audio")], **options)
    with DataSaver(config) as saver:
        saver({"audio": files})
    return config.replace(attributes=None)


@pytest.fixture(scope="module")
def files():
    return [sound_file(*form) for form in FORMS]


def test_files_stay_as_they_are_beside_their_facts(folder_location, files, tmp_path):
    reader = Reader(save(folder_location, files))
    assert reader.take(slice(None), decode=False)["audio"] == files
    assert reader.lengths("audio").tolist() == [1, 2, 1.5, 0.25]
    for got, file in zip(reader[:]["audio"], files, strict=True):
        assert got.dtype == np.float32 and np.allclose(got, soundfile.read(io.BytesIO(file))[0], atol=1e-6)
    with h5py.File(next(tmp_path.rglob("*.h5"))) as shard:
        assert shard["audio/shapes"][1].tolist() == [88_200, 2, 44_100]
    assert reader.describe()["attributes"]["audio"]["lengths"]["max"] == 2
    assert reader.show().html.count("<audio ") == 4


def test_an_mp3_file_of_another_length_than_it_states_is_refused(folder_location):
    whole = sound_file(4, 44_100, format="MP3")
    without_header = whole[whole.index(b"\xff\xfb", 4) :]
    for wrong in (whole + whole, whole[: len(whole) // 2], without_header):
        with pytest.raises(DataError, match=r"wrong length.*ffmpeg"):
            save(folder_location, [wrong])
    tagged = [whole + b"TAG" + bytes(125), whole + b"APETAGEX" + bytes(9000)]
    assert Reader(save(folder_location, tagged)).lengths("audio").tolist() == [4, 4]


def test_samples_are_stored_without_loss(folder_location):
    tone = sweep(0.1, 8000, 2)
    assert np.array_equal(
        Reader(save(folder_location, [{"array": tone, "sampling_rate": 8000}]))[0]["audio"], tone
    )
    for wrong in (
        tone,
        b"noise",
        {"array": tone.T, "sampling_rate": 8000},
        {"array": tone, "sampling_rate": 0},
    ):
        with pytest.raises(DataError, match="'audio', row 0"):
            save(folder_location, [wrong])


def test_resampling_gives_the_same_sound(folder_location, files):
    reader = Reader(save(folder_location, files), decode={"audio": AudioDecoder()})
    for got, (seconds, _, channels, _) in zip(reader[:]["audio"], FORMS, strict=True):
        assert np.abs(got - sweep(seconds) * (1, 0.75)[channels - 1])[100:-100].mean() < 0.02
    assert AudioDecoder(8000, mono=False)(files[1]).shape == (2, 16_000)


def test_stretches_are_keyed_and_lie_in_the_sound(folder_location, files):
    dataset = Dataset(save(folder_location, files), decode={"audio": AudioDecoder(seconds=0.5)})
    (first,), (again,), (other,) = (next(iter(DataLoader(dataset, 4, seed=seed))) for seed in (0, 0, 1))
    assert first.shape == (4, 8000) and first.equal(again) and not first[:3].equal(other[:3])
    for stretch, file in zip(first[:3].numpy(), files, strict=False):
        whole = AudioDecoder()(file)
        start = np.correlate(whole, stretch).argmax()
        assert np.abs(whole[start : start + 8000] - stretch).max() < 0.04
    assert first[3, :4000].any() and not first[3, 4000:].any()


def test_a_budget_counts_seconds(location):
    seconds = np.random.default_rng(0).integers(5, 50, 120) / 100
    files = [sound_file(one, (8000, 16_000)[at % 2], format="WAV") for at, one in enumerate(seconds)]
    dataset = Dataset(save(location, files), decode={"audio": AudioDecoder()})
    batches = [
        batch
        for (batch,) in DataLoader(
            dataset, max_tokens=2, length="audio", shuffle=True, collate_fn=pad_collate
        )
    ]
    assert sorted(np.concatenate([one.lengths for one in batches]) / 16_000) == sorted(seconds)
    assert max(one.values.numel() for one in batches) <= 32_000
    assert sum(one.values.numel() for one in batches) < 1.15 * 16_000 * seconds.sum()


def test_edits_and_exports_keep_the_facts(folder_location, files, tmp_path):
    config = save(folder_location, files)
    with objds.DataEditor(config) as edit:
        edit.update([0], {"audio": [files[2]]})
        edit.delete([1])
    with objds.DataEditor(config) as edit:
        edit.add_column(("echo", "audio"), files[:3])
    assert Reader(config).lengths("audio").tolist() == [1.5, 1.5, 0.25]
    objds.compact(config, shuffle=True)
    for ending in (".h5", ".parquet"):
        export_data(config, tmp_path / f"out{ending}")
        back = DataConfig(**folder_location, dataset_name=ending[1:])
        import_data(tmp_path / f"out{ending}", back, types={"audio": "audio", "echo": "audio"})
        assert sorted(Reader(back).lengths("echo")) == [1, 1.5, 2]
