"""Folders, tars and tables of videos, sounds and masks."""

import io
import json
import tarfile
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

import objds
from objds import DataConfig, Reader
from objds.errors import ConfigError, DataError, ObjdsWarning
from objds.importers import import_data, link
from tests.support.lerobot import CAMERAS, LENGTHS, TASKS, write_lerobot
from tests.support.photos import encoded, snapshot
from tests.support.sounds import sound_file
from tests.support.videos import OPEN_HEVC, VP9, assert_frames, decoded_from_start, footage, write_video

IDS = np.arange(48, dtype=np.uint8).reshape(6, 8)


@pytest.fixture
def config(folder_location):
    return DataConfig(**folder_location, dataset_name="d", max_object_size=8000)


@pytest.fixture
def source(tmp_path_factory):
    return tmp_path_factory.mktemp("robot", numbered=True)


@pytest.fixture(params=[import_data, link])
def add(request):
    return request.param


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def read(config, source, **options):
    return Reader(config, allow_sources=[str(source)], **options)


def palette_png():
    image = Image.fromarray(IDS)
    image.putpalette(list(range(255, 0, -1)))
    return encoded(image, "PNG")


def test_videos_in_class_folders(add, source, config):
    paths = [
        write_video(source / "run/a.mp4", footage(300, (48, 32)), sound=True),
        write_video(source / "run/b.MKV", codec=OPEN_HEVC),
        write_video(source / "walk/a.webm", footage(20), VP9),
    ]
    assert add(source, config).logs == 3
    paths.append(write_video(source / "jump/c.mov", rotation=90))
    assert add(source, config).rows == 30  # The others are there already.
    assert not add(source, config).published
    frames = [one for path in paths for one in decoded_from_start(path)]
    for reader in (read(config, source), read(config, source, index=True)):
        assert list(reader.logs) == ["run/a", "run/b", "walk/a", "jump/c"]
        assert [reader.classes[one] for one in reader[[0, 329, 330, 350]]["label"]] == [
            "run",
            "run",
            "walk",
            "jump",
        ]
        assert_frames(reader[::-1]["video"], frames[::-1])
    assert (reader.lengths("video")[:300] > 15).sum() == 38  # Each group is stored once.


def test_videos_with_a_table(add, source, config):
    paths = [write_video(source / f"{name}.mp4", footage(10, start=at)) for at, name in enumerate("abc")]
    (source / "metadata.csv").write_text(
        "file_name,caption,score\nb.mp4,a pan,0.5\na.mp4,another,2\nc.mp4,x,3\n"
    )
    add(source, config)
    reader = read(config, source)
    assert list(reader.logs) == ["b", "a", "c"] and reader[9:11]["caption"] == ["a pan", "another"]
    assert_frames(reader[:20]["video"], decoded_from_start(paths[1]) + decoded_from_start(paths[0]))


def test_far_keyframes_are_reported_and_gop_mends_them(source, config):
    path = write_video(
        source / "a.mp4", footage(120, (48, 32)), ("libx264", {"g": "250", "sc_threshold": "0"})
    )
    assert any("--gop 16" in note for note in import_data(source, config, dry_run=True).notes)
    write_video(source / "b.mp4", codec=("mpeg4", {}))
    with pytest.raises(DataError, match=r"b.mp4.*mpeg4.*--gop 16"):
        import_data(source, config)
    assert not any("--gop" in note for note in import_data(source, config, gop=16).notes)
    reader = Reader(config)
    assert max(one.groups[-1].frames for one in reader.take(slice(None), decode=False)["video"]) <= 16
    assert (
        len(reader) == 150
        and np.abs(np.stack(reader[:120]["video"]) - np.stack(decoded_from_start(path), dtype=int)).mean() < 5
    )


def test_bad_videos_are_named(source, config):
    good = write_video(source / "good.mp4").read_bytes()
    write(source, {"cut.mp4": good[: len(good) // 2], "empty.mov": b""})
    with pytest.raises(DataError, match=r"(?s)2 of the videos.*cut.mp4.*empty.mov.*--on-error skip"):
        import_data(source, config)
    with pytest.raises(ConfigError, match="--shuffle"):
        import_data(source / "good.mp4", config, shuffle=True)
    with pytest.warns(ObjdsWarning, match="Left out 2"):
        assert import_data(source, config, on_error="skip").rows == 30


@pytest.mark.parametrize("gop", [None, 4])
def test_a_matroska_file_that_was_cut_short_is_refused(source, config, gop):
    whole = write_video(source / "a.mkv").read_bytes()
    write(source, {"a.mkv": whole[: len(whole) * 3 // 4]})
    with pytest.raises(DataError, match=f"cut short.*of its {len(whole):,} bytes"):
        import_data(source, config, gop=gop)
    with av.open(source / "a.mkv", "w", options={"live": "1"}) as live:  # It states no size.
        stream = live.add_stream("libx264", 30, width=96, height=64)
        for frame in [*map(av.VideoFrame.from_ndarray, footage(5)), None]:
            live.mux(stream.encode(frame))
    assert import_data(source, config, gop=gop).rows == 5


def test_encoding_anew_hides_no_damage(source, config):
    with av.open(path := write_video(source / "a.mp4")) as file:
        keyframe = bytes([one for one in file.demux() if one.is_keyframe][1])
    path.write_bytes(path.read_bytes().replace(keyframe[100:140], b"\xff" * 40))
    with pytest.raises(DataError, match="its frame 8 is damaged"):
        import_data(source, config, gop=4)


def test_tables_that_give_no_logs_are_refused_with_the_cause(source, config):
    write(source, {"a.jpg": snapshot(0), "metadata.csv": b"file_name,text\na.jpg,one\n"})
    with pytest.raises(DataError, match="only the videos that it names"):
        link(source, config)
    write_video(source / "a.mp4")
    write(source, {"metadata.csv": b"file_name,text\na.mp4,one\na.mp4,two\n"})
    with pytest.raises(DataError, match=r"names a.mp4 in .* list of captions"):
        import_data(source, config)
    (source / "metadata.csv").unlink()
    (source / "a.jpg").unlink()
    write(source, {"metadata.jsonl": b'{"file_name": "a.mp4", "text": ["one", "two"]}'})
    import_data(source, config)
    assert Reader(config)[29]["text"] == ["one", "two"]


def test_a_recording_beside_other_data_is_a_stray(source, config):
    write(source, {"cat/a.jpg": snapshot(0), "dog/b.jpg": snapshot(1), "intro.wav": sound_file(0.1)})
    write_video(source / "demo.mp4")
    with pytest.warns(ObjdsWarning, match="2 stray"):
        assert import_data(source, config).format == "images"


@pytest.mark.parametrize("version", ["2.1", "3.0"])
def test_lerobot(add, source, config, version):
    frames = write_lerobot(source, version)
    assert add(source, config).format == "lerobot"
    reader = read(config, source)
    assert [(name, stop - start) for name, (start, stop) in reader.logs.items()] == [
        (f"{source.name}/episode_00000{at}", length) for at, length in enumerate(LENGTHS)
    ]
    batch = reader[:]
    assert batch["action"][:, 0].tolist() == list(range(39)) and batch["task"][10:12] == TASKS
    for name in CAMERAS:
        assert_frames(batch[name], frames[name])
    stats = Path(reader.get_filetype_from_key(f"{source.name}/meta/stats.json")).read_text()
    assert json.loads(stats)["action"]["mean"] == [19, -19]


@pytest.mark.parametrize("version", ["2.1", "3.0"])
def test_an_episode_whose_video_lacks_frames_is_refused_by_name(source, config, version):
    frames = write_lerobot(source, version, lacking=1)["observation.images.top"]
    with pytest.raises(DataError, match=r"episode_000001: .* has 19 of its 20 frames"):
        import_data(source, config)
    with pytest.warns(ObjdsWarning, match="episode_000001"):
        import_data(source, config, on_error="skip", select=["*top", "action"])
    assert_frames(Reader(config)[:]["observation.images.top"], frames[:11] + frames[30:])


def test_a_folder_of_lerobot_datasets_is_not_taken_for_tables(source, config):
    for name, version in (("a", "2.1"), ("b", "3.0")):
        write_lerobot(source / name, version)
    for above in (source, f"{source}/*"):
        with pytest.raises(ConfigError, match=r"holds LeRobot datasets. Give their own folders"):
            import_data(above, config)
    assert import_data([source / "a", source / "b"], config).logs == 6


def test_lerobot_names_no_file_outside_its_folder(source, config):
    write_lerobot(source, "2.1")
    info = source / "meta/info.json"
    info.write_text(info.read_text().replace("videos/chunk", "../videos/chunk"))
    with pytest.raises(DataError, match="outside"):
        import_data(source, config)


def test_ingest_makes_a_log_of_each_input(source, config):
    paths = [write_video(source / f"{at}.mp4", footage(5 + at, start=at)) for at in range(4)]
    config = config.replace(attributes=[("video", "video")])

    def frames(path):
        return [] if path.stem == "2" else {"video": path}

    objds.ingest(frames, paths, config, log_name=lambda path: path.stem, workers=2, write_id="a")
    reader = Reader(config)
    assert reader.logs == {"0": (0, 5), "1": (5, 11), "3": (11, 19)}
    assert_frames(reader[11:]["video"], decoded_from_start(paths[3]))
    with pytest.raises(ConfigError, match="several inputs"):
        objds.ingest(frames, paths, config, log_name=lambda path: "same")


def test_sounds_in_class_folders(source, config):
    files = {"no/a.wav": sound_file(1, format="WAV"), "yes/b.mp3": sound_file(2, format="MP3")}
    write(source, {**files, "yes/cut.flac": sound_file(3)[:9000], "yes/text.ogg": b"hello"})
    with pytest.raises(DataError, match=r"(?s)2 sounds are bad.*cut.flac.*text.ogg"):
        import_data(source, config)
    with pytest.warns(ObjdsWarning):
        import_data(source, config, on_error="skip", shuffle=True)
    reader = Reader(config)
    assert dict(zip(reader[:]["label"], reader.lengths("audio"), strict=True)) == {0: 1, 1: 2}


def test_sounds_with_a_table_and_from_hugging_face(source, config):
    datasets = pytest.importorskip("datasets")
    files = [sound_file(0.5), sound_file(1, 8000, format="WAV")]
    write(
        source,
        {"a.flac": files[0], "b.wav": files[1], "metadata.csv": b"file_name,text\na.flac,hi\nb.wav,ho\n"},
    )
    import_data(source, config)
    table = datasets.Dataset.from_dict(
        {"audio": [{"bytes": one, "path": None} for one in files], "text": ["a", "b"]}
    )
    import_data(table.cast_column("audio", datasets.Audio(decode=False)), config)
    assert Reader(config).lengths("audio").tolist() == [0.5, 1, 0.5, 1]


def test_sounds_and_masks_in_a_tar(add, source, config):
    with tarfile.open(source / "a.tar", "w") as tar:
        for key in "ab":
            for ending, data in {
                "flac": sound_file(0.5),
                "seg.png": palette_png(),
                "png": palette_png(),
            }.items():
                (member := tarfile.TarInfo(f"{key}.{ending}")).size = len(data)
                tar.addfile(member, io.BytesIO(data))
    report = add(source, config)
    assert [one.type for one in report.attributes[:3]] == ["audio", "mask", "image"]
    assert any("taken for masks" in note for note in report.notes)
    reader = read(config, source)
    assert np.array_equal(reader[1]["seg.png"], IDS) and reader.lengths("flac").tolist() == [0.5, 0.5]


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{}.jpg", "masks/{}.png"),
        ("{}.jpg", "{}.seg.png"),
        ("train/images/{}.jpg", "train/masks/{}.png"),
        ("images/training/{}.jpg", "annotations/training/{}.png"),
    ],
)
def test_masks_are_paired_by_name(source, config, image, mask):
    write(source, {image.format(at): snapshot(at) for at in range(3)})
    write(source, {mask.format(at): encoded(Image.fromarray(IDS + at), "PNG") for at in range(2)})
    split = {"split": "train"} if "train" in image else {}
    with pytest.raises(DataError, match=f"1 images have no mask.*--skip {image.format(2)}"):
        import_data(source, config, **split)
    report = import_data(source, config, skip=image.format(2), **split)
    assert [one.type for one in report.attributes] == ["image", "mask"]
    assert any("taken for masks" in note for note in report.notes)
    batch = Reader(config).take([1], decode=False)
    assert batch["image"] == [snapshot(1)] and np.array_equal(Reader(config)[1]["mask"], IDS + 1)


def test_a_class_named_masks_is_a_class(source, config):
    write(source, {"masks/1.png": palette_png(), "hats/1.png": palette_png()})
    import_data(source, config)
    assert Reader(config).classes == ["hats", "masks"]


def test_a_link_copies_no_packet_and_notices_a_change(s3_location, source):
    paths = [write_video(source / name, footage(60, (208, 80)), sound=True) for name in ("a.mp4", "b.mkv")]
    config = DataConfig(**s3_location, dataset_name="d")
    link(source, config)
    reader = read(config, source, index=True)
    assert (
        sum(shard.size for shard in reader.view.storage.snapshot.shards) < reader.lengths("video").sum() / 8
    )
    with objds.DataEditor(config.replace(allow_sources=[str(source)])) as edit:
        edit.delete([0])
    assert_frames(
        read(config, source)[:]["video"], [one for path in paths for one in decoded_from_start(path)][1:]
    )
    data = paths[0].read_bytes()
    paths[0].write_bytes(data[:1000] + bytes(50) + data[1050:])
    with pytest.raises(objds.errors.IntegrityError, match=r"a\.mp4"):
        read(config, source, index=True)[0]
