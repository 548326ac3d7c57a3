"""Jobs that decode video and sound. The peers here are a few lines around a library, under torch's loader."""

import io
import itertools
import time
from fractions import Fraction

import av
import numpy as np
import soundfile
import torch

import objds
import objds.torch
from benchmarks import proxy, recordings
from benchmarks.contenders.ours import config_for
from benchmarks.recordings import FPS, FRAMES, HEIGHT, RATE, WIDTH, FrameCheck, video_path
from benchmarks.workloads import WrongRows

BATCH_FRAMES = 64
BATCH_SECONDS = 200


def store_videos(setting, bucket, videos, gop, **options):
    recordings.write_videos(setting.folder, videos, gop)
    objds.import_data(setting.folder / "videos", config_for(setting, bucket, **options))
    yield {}


class Seeking(torch.utils.data.Dataset):
    """Opens the file and seeks, for each item."""

    tolerance = 0

    def __init__(self, folder, rows, length):
        self._folder, self._rows, self._length, self._held = folder, rows, length, {}

    def __len__(self):
        return len(self._rows)

    def __getitem__(self, index):
        video, first = divmod(int(self._rows[index]), FRAMES)
        return self.clip(video_path(self._folder, video), first), self._rows[index]

    def clip(self, path, first):
        with av.open(path) as file:
            return self._read(file, first)

    def _read(self, file, first):
        stream, frames = file.streams.video[0], []
        if not stream.codec_context.is_open:
            stream.codec_context.thread_count = 1
        converter = self._held.get("converter") or self._held.setdefault(
            "converter", av.video.reformatter.VideoReformatter()
        )
        file.seek(start := round(Fraction(first, FPS) / stream.time_base), stream=stream)
        for frame in file.decode(stream):
            if frame.pts >= start:
                frames.append(converter.reformat(frame, format="rgb24", threads=1).to_ndarray())
                if len(frames) == self._length:
                    break
        return torch.from_numpy(np.stack(frames))


class HeldOpen(Seeking):
    def clip(self, path, first):
        return self._read(self._held.get(path) or self._held.setdefault(path, av.open(path)), first)


class Torchcodec(Seeking):
    tolerance = 2

    def clip(self, path, first):
        from torchcodec.decoders import VideoDecoder

        if path not in self._held:
            self._held[path] = VideoDecoder(path, dimension_order="NHWC", num_ffmpeg_threads=1)
        return self._held[path][first : first + self._length]


_PEERS = {"seeking": Seeking, "held": HeldOpen, "torchcodec": Torchcodec}


def _clips(config, length, anchors=None, stride=1, **options):
    decode = {"video": objds.ImageDecoder((HEIGHT, WIDTH))}
    dataset = objds.torch.Dataset(config, decode=decode, with_index=True, **options)
    windows = objds.torch.Windows(dataset, {"video": (0, length)}, anchors, stride)
    return objds.torch.DataLoader(windows, BATCH_FRAMES // length, shuffle=True)


def _epoch(loader, check, channels_first):
    frames, start = 0, time.perf_counter()
    for clips, rows in loader:
        check(clips.permute(0, 1, 3, 4, 2) if channels_first else clips, rows)
        frames += clips.shape[0] * clips.shape[1]
    return frames, time.perf_counter() - start


def warm(setting, bucket, videos, items, length, peer=None, workers=0):
    """Frames a second, over whole epochs of the same random clips, so few that they seldom share a group."""
    random = np.random.default_rng(0)
    rows = np.unique(
        random.integers(videos, size=items) * FRAMES + random.integers(FRAMES - length + 1, size=items)
    )
    if peer is None:
        loader, check = _clips(config_for(setting, bucket), length, rows), FrameCheck(setting.folder)
    else:
        dataset = _PEERS[peer](setting.folder, rows, length)
        check = FrameCheck(setting.folder, dataset.tolerance)
        loader = torch.utils.data.DataLoader(
            dataset, BATCH_FRAMES // length, True, num_workers=workers, persistent_workers=True
        )
        for _ in range(2 * (peer != "seeking")):  # Until each worker holds most files open.
            _epoch(loader, check, False)
    _epoch(loader, check, peer is None)
    while True:
        frames, seconds = _epoch(loader, check, peer is None)
        yield {"value": frames / seconds, "seconds": seconds}


def cold(setting, bucket, length):
    """Seconds from opening to the end of an epoch of all frames, its bytes, and the seconds of a second epoch."""
    check = FrameCheck(setting.folder)
    while True:
        before, start = proxy.carried_so_far(setting.endpoint), time.perf_counter()
        loader = _clips(
            config_for(setting, bucket), length, stride=length, cache_folder_path=setting.new_folder()
        )
        _epoch(loader, check, True)
        seconds = time.perf_counter() - start
        _, size = np.subtract(proxy.carried_so_far(setting.endpoint), before).tolist()
        yield {"value": seconds, "seconds": seconds, "bytes": size, "again": _epoch(loader, check, True)[1]}


def store_speech(setting, bucket, rows):
    import datasets

    files, lengths = recordings.speech(rows)
    with objds.DataSaver(config_for(setting, bucket, attributes=[("audio", "audio")])) as saver:
        saver({"audio": files})
    table = datasets.Dataset.from_dict({"audio": [{"bytes": one, "path": None} for one in files]})
    table.cast_column("audio", datasets.Audio(decode=False)).save_to_disk(setting.folder / "speech")
    np.save(setting.folder / "lengths.npy", lengths)
    yield {}


def _padded_sounds(rows):
    sounds = [
        torch.from_numpy(soundfile.read(io.BytesIO(row["audio"]["bytes"]), dtype="float32")[0])
        for row in rows
    ]
    return [(torch.nn.utils.rnn.pad_sequence(sounds, True), torch.tensor(list(map(len, sounds))))]


def _batches_by_duration(lengths):
    batches = [[]]
    for row in np.argsort(lengths).tolist():
        if (len(batches[-1]) + 1) * lengths[row] > BATCH_SECONDS * RATE:
            batches.append([])
        batches[-1].append(row)
    return [batches[at] for at in np.random.default_rng(0).permutation(len(batches))]


def speech(setting, bucket, workers=None):
    """Seconds of sound a second, and the padding in percent. With `workers`, from Hugging Face's datasets."""
    lengths = np.load(setting.folder / "lengths.npy")
    if workers is None:
        dataset = objds.torch.Dataset(config_for(setting, bucket), decode={"audio": objds.AudioDecoder(RATE)})
        loader = objds.torch.DataLoader(
            dataset,
            max_tokens=BATCH_SECONDS,
            length="audio",
            shuffle=True,
            collate_fn=objds.torch.pad_collate,
        )
    else:
        import datasets

        loader = torch.utils.data.DataLoader(
            datasets.load_from_disk(setting.folder / "speech"),
            batch_sampler=_batches_by_duration(lengths),
            collate_fn=_padded_sounds,
            num_workers=workers,
            persistent_workers=True,
        )
    for epoch in itertools.count():
        found, room, start = [], 0, time.perf_counter()
        for ((samples, its),) in loader:
            found, room = found + its.tolist(), room + samples.numel()
        seconds = time.perf_counter() - start
        if sorted(found) != sorted(lengths):
            raise WrongRows("An epoch of speech gave other lengths than were stored.")
        if epoch:
            yield {
                "value": sum(found) / RATE / seconds,
                "seconds": seconds,
                "padding": 100 * (1 - sum(found) / room),
            }
