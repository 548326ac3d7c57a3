import base64
import io
import json
import warnings

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import objds
from objds import DataConfig, DataSaver, ImageDecoder, Reader
from objds.datatypes.frames import decoding
from objds.errors import ConfigError, DataError
from objds.importers import export_data, import_data
from objds.torch import DataLoader, Dataset, Windows
from tests.support.videos import (
    AV1,
    H264,
    OPEN_H264,
    OPEN_HEVC,
    VP9,
    assert_frames,
    decoded_from_start,
    footage,
    save_videos,
    write_video,
)

FILES = {
    "b-frames.mp4": {},
    "sound.mov": {"sound": True},
    "plain.mkv": {},
    "open-h264.mp4": {"codec": OPEN_H264},
    "open-hevc.mp4": {"codec": OPEN_HEVC},
    "open-hevc.mkv": {"codec": OPEN_HEVC},
    "ten-bits.mp4": {"codec": OPEN_HEVC, "pix_fmt": "yuv420p10le"},
    "full-range.mp4": {"pix_fmt": "yuvj420p"},
    "vp9.webm": {"codec": VP9},
    "av1.mp4": {"codec": AV1},
    "av1.webm": {"codec": AV1},
    "variable-rate.mp4": {"times": [at + at * at // 7 for at in range(30)]},
    "edit-list.mp4": {"times": list(range(-11, 19))},
    "left.mp4": {"rotation": 90},
    "right.mov": {"rotation": -90},
    "upside-down.mp4": {"rotation": 180},
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Closed and open groups, and cameras of differing sizes."""
    folder = tmp_path_factory.mktemp("videos")
    return [
        write_video(folder / "a.mp4", footage(30)),
        write_video(folder / "b.mp4", footage(40, (80, 96), 30), OPEN_HEVC),
        write_video(folder / "c.mp4", footage(30, start=70), OPEN_H264),
    ]


@pytest.fixture
def saved(folder_location, files):
    return save_videos(folder_location, files, max_object_size=4000)


def one_by_one(reader):
    return [reader[row]["video"] for row in range(len(reader))]


@pytest.mark.parametrize("name", FILES)
def test_every_frame_is_that_of_a_decode_from_the_start(folder_location, tmp_path, name):
    config, frames = save_videos(folder_location, [write_video(tmp_path / name, **FILES[name])])
    reader = Reader(config)
    assert len(frames) == (19 if name.startswith("edit") else 30)
    assert frames[0].shape == ((96, 64, 3) if name.startswith(("left", "right")) else (64, 96, 3))
    assert_frames(one_by_one(reader), frames)
    order = np.random.default_rng(0).integers(0, len(frames), 40)
    assert_frames(reader[order]["video"], [frames[row] for row in order])
    raw = reader.take(slice(None), decode=False)["video"]
    assert max(one.groups[-1].frames for one in raw) < 13
    assert any(len(one.groups) == 2 for one in raw) == name.startswith(("open", "ten")) or "av1" in name


def test_keyframes_that_are_no_sound_start_are_not_used(folder_location, tmp_path):
    refreshing = ("libx264", {"x264-params": "keyint=8:intra-refresh=1:scenecut=0"})
    config, frames = save_videos(folder_location, [write_video(tmp_path / "a.mp4", codec=refreshing)])
    assert_frames(one_by_one(Reader(config)), frames)


@pytest.mark.parametrize("index", [False, True])
def test_groups_that_cross_shards(s3_location, files, index):
    config, frames = save_videos(s3_location, files, max_object_size=2000)
    reader = Reader(config, index=index)
    assert len(reader.view.storage.snapshot.shards) > 12
    assert_frames(one_by_one(reader), frames)


def test_it_takes_the_room_of_its_file_and_names_its_feature(folder_location, tmp_path):
    path = write_video(tmp_path / "a.mp4", footage(120, (208, 80))[:, ::-1])
    config, _ = save_videos(folder_location, [path])
    reader = Reader(config)
    assert reader.lengths("video").sum() < 1.02 * path.stat().st_size
    assert config.history().commits[0].change.reader_features == ["video"]


def test_first_needed_covers_every_reference(saved):
    reader = Reader(saved[0])
    raw, sizes = reader.take(slice(None), decode=False)["video"], reader.lengths("video")
    holders = {}
    needed = [min(holders.setdefault(group, row) for group in one.groups) for row, one in enumerate(raw)]
    first = reader.attributes[0].datatype.first_needed(sizes)
    assert (first <= needed).all() and (first == needed)[sizes < 16].all()


def test_a_clip_decodes_each_packet_once(saved, monkeypatch):
    config, frames = saved
    runs, plain = [], decoding.PacketDecoder.frames
    monkeypatch.setattr(
        decoding.PacketDecoder,
        "frames",
        lambda self, run, wanted: runs.append(run) or plain(self, run, wanted),
    )
    windows = objds.Windows(Reader(config), {"video": (0, 24, 2), "number": 0})
    for item in (0, 12, len(windows) - 1):
        runs.clear()
        clip = windows[item]
        assert_frames(clip["video"], frames[clip["number"] :][:24:2])
        tags = [group.tag for run in runs for group in run]
        assert len(tags) == len(set(tags)) > 2


@pytest.mark.parametrize("workers", [0, 1])
def test_clips_are_cut_like_images(saved, folder_location, workers):
    config, frames = saved
    stills = DataConfig(
        **folder_location, dataset_name="stills", attributes=[("video", "image"), ("number", "int64")]
    )
    with DataSaver(stills) as saver:
        for name, (start, stop) in Reader(config).logs.items():
            saver.append_log(name, {"video": frames[start:stop], "number": np.arange(start, stop)})
    batches = []
    for one in (config, stills):
        dataset = Dataset(one, decode={"video": ImageDecoder(48, "random", True, scale=(0.5, 1))})
        clips = Windows(dataset, {"video": (0, 16, 2), "number": 0}, per_log=2)
        batches.append(list(DataLoader(clips, 3, num_workers=workers)))
    for (video, numbers), (images, same) in zip(*batches, strict=True):
        assert video.shape == (3, 8, 3, 48, 48) and numbers.equal(same) and video.equal(images)


def test_frames_are_encoded(folder_location):
    config = DataConfig(**folder_location, dataset_name="d", attributes=[("video", "video")])
    even, odd = footage(20), footage(5, (33, 31))
    with DataSaver(config) as saver:
        saver.append_log("lossy", {"video": [*even, *odd]})
        saver.append_log("exact", {"video": objds.video_frames(odd, crf=0)})
        for wrong in (even[..., :2], even / 2, ["a.mp4"], "missing.mp4", b"no video", 3):
            with pytest.raises(DataError, match="video"):
                saver({"video": wrong})
    got = one_by_one(Reader(config))
    assert max(np.abs(one.astype(int) - its).mean() for one, its in zip(got, [*even, *odd], strict=False)) < 8
    assert_frames(got[25:], odd)


def test_other_codecs_are_refused_with_advice_that_works(tmp_path, folder_location):
    path = write_video(tmp_path / "old.mp4", codec=("mpeg4", {}), rotation=90)
    with pytest.raises(DataError, match=r"mpeg4.*video_frames\(file, gop=16\)"):
        objds.video_frames(path)
    config = DataConfig(**folder_location, dataset_name="d", attributes=[("video", "video")])
    with DataSaver(config) as saver:
        saver({"video": objds.video_frames(path, gop=16, crf=0)})
    assert_frames(one_by_one(Reader(config)), decoded_from_start(path))


def test_tags_in_another_encoding_do_no_harm(files):
    assert b"VideoHandler" in (file := files[0].read_bytes())
    assert len(objds.video_frames(file.replace(b"VideoHandler", "VidéoHandler".encode("latin-1")))) == 30


def test_a_playlist_opens_no_other_file(files, tmp_path):
    (tmp_path / "a.mp4").write_bytes(files[0].read_bytes())
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile a.mp4\n")
    with pytest.raises(DataError, match="no MP4"):
        objds.video_frames(tmp_path / "list.mp4")


@pytest.mark.parametrize("deleted", [[0], [9], [37, 38], [46], [69, 70], range(30, 70), range(0, 100, 3)])
def test_deleted_frames_go_and_the_others_stay_exact(saved, deleted):
    config, frames = saved
    before = Reader(config).take(list(deleted), decode=False)["video"]
    with objds.DataEditor(config) as edit:
        edit.delete(list(deleted))
    left = [one for row, one in enumerate(frames) if row not in deleted]
    assert_frames(one_by_one(Reader(config)), left)
    objds.compact(config)
    reader = Reader(config)
    assert_frames(one_by_one(reader), left)
    kept = {group.body for one in reader.take(slice(None), decode=False)["video"] for group in one.groups}
    assert not kept & {one.groups[-1].body for one in before}
    if deleted == range(30, 70):  # A whole log takes no other with it.
        assert {one.groups[-1].codec.name for one in reader.take(slice(None), decode=False)["video"]} == {
            "h264"
        }


@pytest.mark.slow
def test_any_single_deletion_survives_compaction(folder_location, files):
    for row in range(40):
        config, frames = save_videos(folder_location, files[1:2], f"d{row}", max_object_size=60)
        with objds.DataEditor(config) as edit:
            edit.delete([row])
        objds.compact(config)
        assert_frames(Reader(config)[:]["video"], frames[:row] + frames[row + 1 :])


def test_a_shuffle_moves_whole_logs(saved, files, folder_location):
    config, frames = saved
    objds.compact(config, shuffle=True, seed=3)
    reader = Reader(config)
    numbers = reader[:]["number"]
    assert numbers.tolist() != sorted(numbers)
    assert_frames(one_by_one(reader), [frames[number] for number in numbers])
    loose = DataConfig(**folder_location, dataset_name="loose", attributes=[("video", "video")])
    with DataSaver(loose) as saver:
        saver({"video": files[0]})
    with pytest.raises(ConfigError, match="whole logs"):
        objds.compact(loose, shuffle=True)


def test_edits_of_frames(saved, files):
    config, frames = saved
    with objds.DataEditor(config) as edit:
        with pytest.raises(ConfigError, match="can't be updated"):
            edit.update([0], {"video": [frames[1]]})
        edit.add_column(("mean", "float64"), lambda rows: [one.mean() for one in rows["video"]], workers=1)
        edit.add_column(("again", "video"), [one for path in files for one in objds.video_frames(path)])
        stored = [one for path in files for one in objds.video_frames(path)]
        both = [("third", "video"), ("place", "int64")]
        edit.add_column(both, lambda rows: {"third": stored, "place": range(len(stored))}, workers=1)
    reader = Reader(config)
    assert_frames(reader[::-7]["third"], frames[::-7])
    assert reader[:]["mean"].tolist() == [one.mean() for one in frames]
    assert_frames(reader[::-7]["again"], frames[::-7])
    assert len(reader.filter(lambda rows: [one.shape[0] == 96 for one in rows["video"]])) == 40


def _in_place(batch):
    batch["video"][0][:] = 128
    return batch


@pytest.mark.parametrize("decode", [True, False])
def test_map_keeps_the_packets_of_frames_that_it_leaves_alone(saved, folder_location, decode):
    config, frames = saved
    order, mapped = [*range(99, 50, -3), *range(5, 45)], DataConfig(**folder_location, dataset_name="mapped")
    objds.map(
        lambda batch: batch,
        Reader(config, decode={"video": decode}).select(order),
        mapped,
        workers=1,
        batch_size=25,
    )
    assert Reader(mapped).attributes[0].type == "video"
    assert_frames(one_by_one(Reader(mapped)), [frames[row] for row in order])
    if decode:
        objds.map(_in_place, Reader(config), mapped, workers=1, refresh=True)
        first, *rest = one_by_one(Reader(mapped))
        assert np.abs(first - 128.0).max() < 3
        assert_frames(rest, frames[1:])


@pytest.mark.filterwarnings("ignore::objds.ObjdsWarning")
@pytest.mark.parametrize("ending", [".h5", ".npz", ".parquet", ".jsonl"])
def test_exports_hold_every_frame(saved, folder_location, tmp_path, ending):
    config, frames = saved
    with objds.DataEditor(config) as edit:
        edit.delete([0, 40])
    left = frames[1:40] + frames[41:]
    export_data(config, path := tmp_path / f"out{ending}")
    if ending == ".parquet":
        files = pq.read_table(path)["video"].to_pylist()
        assert_frames([np.asarray(Image.open(io.BytesIO(one["bytes"]))) for one in files], left)
    elif ending == ".jsonl":
        files = [base64.b64decode(json.loads(line)["video"]) for line in path.read_text().splitlines()]
        assert_frames([np.asarray(Image.open(io.BytesIO(one))) for one in files], left)
    else:
        import_data(path, back := DataConfig(**folder_location, dataset_name="back"))
        assert_frames(one_by_one(Reader(back)), left)


def test_on_error_applies(folder_location, tmp_path):
    path = write_video(tmp_path / "a.mp4", footage(40), H264)
    frames, raw = decoded_from_start(path), objds.video_frames(path)
    group = raw[16].groups[-1]
    group.body = group.body[:-600] + b"\xff" * 600
    config = DataConfig(
        **folder_location, dataset_name="d", attributes=[("video", "video"), ("number", "int64")]
    )
    with DataSaver(config) as saver:
        saver({"video": raw, "number": np.arange(40)})
    with pytest.raises(DataError, match="Row 23 of attribute 'video'"):
        Reader(config)[23]
    with warnings.catch_warnings(action="ignore"):
        batch = Reader(config, on_error="substitute")[:]
    assert 23 not in batch["number"]
    assert_frames(batch["video"], [frames[number] for number in batch["number"]])


def test_describe_and_show(saved):
    config, frames = saved
    reader = Reader(config)
    found = reader.describe(channel_axis=-1)["attributes"]["video"]
    assert found["mean"] == pytest.approx(np.concatenate(frames, axis=None).mean())
    assert (found["heights"]["min"], found["heights"]["max"]) == (64, 96)
    assert reader.show(3).html.count("<video ") == 3
