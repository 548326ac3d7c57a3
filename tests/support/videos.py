"""Footage made from a photograph, written and read by PyAV in the plainest way."""

from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from functools import wraps

import av
import numpy as np

import objds
from tests.support.photos import photo

H264 = ("libx264", {"g": "8", "bf": "3", "sc_threshold": "0", "b_strategy": "0"})
OPEN_H264 = ("libx264", {"x264-params": "keyint=8:open-gop=1:bframes=3:b-adapt=0:scenecut=0"})
OPEN_HEVC = (
    "libx265",
    {"x265-params": "keyint=8:bframes=4:b-adapt=0:pools=none:frame-threads=1:log-level=none"},
)
VP9 = ("libvpx-vp9", {"g": "8", "deadline": "realtime", "cpu-used": "8"})
AV1 = ("libsvtav1", {"g": "8", "preset": "12", "svtav1-params": "lp=1"})


def footage(frames=30, size=(96, 64), start=0):
    """A pan, in which no two frames are alike."""
    whole, (width, height) = np.asarray(photo()), size
    places = [(3 * at % 290, 2 * at % 390) for at in range(start, start + frames)]
    return np.stack([whole[top : top + height, left : left + width] for top, left in places])


def _on_its_own_thread(function):
    """Run by root, the AV1 encoder gives its caller real-time priority for good, which starves all other processes."""

    @wraps(function)
    def call(*arguments, **options):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(function, *arguments, **options).result()

    return call


@_on_its_own_thread
def write_video(path, pictures=None, codec=H264, *, pix_fmt="yuv420p", times=None, rotation=0, sound=False):
    """`times` are in thirtieths of a second. Negative ones make an edit list that hides their frames."""
    pictures = footage() if pictures is None else pictures
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec[0], 30, dict(codec[1]))
        encoder = stream.codec_context
        encoder.height, encoder.width, _ = pictures[0].shape
        encoder.pix_fmt = pix_fmt
        if rotation:
            stream.set_display_rotation(rotation)
        audio = container.add_stream("aac", 48_000, layout="mono") if sound else None
        for at, pixels in enumerate(pictures):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts, frame.time_base = at if times is None else times[at], Fraction(1, 30)
            container.mux(stream.encode(frame))
            if audio:
                noise = av.AudioFrame.from_ndarray(
                    pixels.reshape(1, -1)[:, :1600] / np.float32(255), "fltp", "mono"
                )
                noise.sample_rate, noise.pts = 48_000, 1600 * at
                container.mux(audio.encode(noise))
        for one in filter(None, (stream, audio)):
            container.mux(one.encode(None))
    return path


def decoded_from_start(path):
    with av.open(str(path)) as container:
        return [
            np.rot90(one.to_ndarray(format="rgb24"), one.rotation // 90) for one in container.decode(video=0)
        ]


def save_videos(location, paths, name="videos", **options):
    """A log for each file, with each row's `number`. Returns the config and all frames."""
    attributes = [("video", "video", ()), ("number", "int64", ())]
    config, frames = objds.DataConfig(**location, dataset_name=name, attributes=attributes, **options), []
    with objds.DataSaver(config) as saver:
        for path in paths:
            its = decoded_from_start(path)
            saver.append_log(path.stem, {"video": path, "number": np.arange(len(its)) + len(frames)})
            frames += its
    return config.replace(attributes=None), frames


def assert_frames(got, expected):
    assert len(got) == len(expected)
    assert [at for at, pair in enumerate(zip(got, expected, strict=True)) if not np.array_equal(*pair)] == []
