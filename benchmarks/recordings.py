"""Footage made from photographs, and sounds with the lengths and the bit rate of speech."""

import io
import os
from importlib import metadata
from pathlib import Path

import av
import numpy as np
import soundfile
from PIL import Image

from benchmarks.photos import SOURCES
from benchmarks.workloads import WrongRows

WIDTH, HEIGHT, FRAMES, FPS = 320, 240, 240, 30
RATE = 16_000
_THUMBNAIL = np.s_[..., ::16, ::16, :]
_DISTINCT_SOUNDS = 150


def write_videos(folder: Path, count: int, gop: int) -> None:
    """Each photograph gives a pan with a zoom and a sensor's noise. Further videos are copies of those."""
    (folder / "videos").mkdir()
    paths = [metadata.distribution(name).locate_file(one) for name, some in SOURCES.items() for one in some]
    thumbnails = []
    for number, path in enumerate(paths[:count]):
        _film(Image.open(path).convert("RGB"), video_path(folder, number), gop)
        with av.open(video_path(folder, number)) as file:
            thumbnails.append([one.to_ndarray(format="rgb24")[_THUMBNAIL] for one in file.decode(video=0)])
    for number in range(len(paths), count):
        os.link(video_path(folder, number % len(paths)), video_path(folder, number))
    np.save(folder / "thumbnails.npy", thumbnails)


def video_path(folder: Path, number: int) -> str:
    return str(folder / "videos" / f"{number:05}.mp4")


def _film(photo: Image.Image, path: str, gop: int) -> None:
    noise = np.random.default_rng(0).integers(-4, 5, (HEIGHT + FRAMES, WIDTH, 3), np.int16)
    with av.open(path, "w") as file:
        stream = file.add_stream("libx264", FPS, {"g": str(gop), "crf": "23", "preset": "veryfast"})
        stream.width, stream.height, stream.pix_fmt = WIDTH, HEIGHT, "yuv420p"
        for at, turn in enumerate(np.linspace(0, 4 * np.pi, FRAMES)):
            zoom = min(photo.width / WIDTH, photo.height / HEIGHT) * (0.7 + 0.1 * np.sin(turn))
            left = (photo.width - zoom * WIDTH) * (0.5 + 0.49 * np.cos(turn))
            top = (photo.height - zoom * HEIGHT) * (0.5 + 0.49 * np.sin(turn))
            view = photo.resize(
                (WIDTH, HEIGHT), Image.BILINEAR, (left, top, left + zoom * WIDTH, top + zoom * HEIGHT)
            )
            pixels = (np.asarray(view) + noise[at * 37 % FRAMES :][:HEIGHT]).clip(0, 255).astype(np.uint8)
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        file.mux(stream.encode(None))


class FrameCheck:
    def __init__(self, folder: Path, tolerance: float = 0) -> None:
        """`tolerance` is for another build of FFmpeg, which may round colours differently."""
        self._thumbnails, self._tolerance = np.load(folder / "thumbnails.npy").astype(np.int16), tolerance

    def __call__(self, clips, rows) -> None:
        """`clips` are `(B, T, H, W, 3)`, and begin at these rows."""
        videos, firsts = np.divmod(np.asarray(rows), FRAMES)
        wanted = self._thumbnails[
            videos[:, None] % len(self._thumbnails), firsts[:, None] + np.arange(clips.shape[1])
        ]
        if np.abs(np.asarray(clips)[_THUMBNAIL] - wanted).mean(axis=(2, 3, 4)).max() > self._tolerance:
            raise WrongRows(f"A wrong frame among those from the rows {rows}.")


def speech(count: int) -> tuple[list[bytes], np.ndarray]:
    """FLAC files of 2 to 16 seconds, and the samples of each: a hum and a hiss that come and go like syllables."""
    random, files = np.random.default_rng(0), []
    lengths = random.integers(2 * RATE, 16 * RATE, min(count, _DISTINCT_SOUNDS))
    for length in lengths:
        time = np.arange(length) / RATE
        voice = np.sin(2 * np.pi * random.uniform(90, 250) * time) + 0.1 * random.standard_normal(length)
        soundfile.write(file := io.BytesIO(), 0.05 * voice * np.sin(12 * time) ** 2, RATE, format="FLAC")
        files.append(file.getvalue())
    chosen = np.arange(count) % len(files)
    return [files[one] for one in chosen], lengths[chosen]
