"""SPDL: its pipeline on threads, with its own decoding, cropping and scaling, which are FFmpeg's.

Its wheels don't bring FFmpeg's libraries: install Debian's `ffmpeg`, or the like.
"""

import random

import numpy as np
import spdl.io
from spdl.pipeline import PipelineBuilder

from benchmarks.photos import SIDE, random_box


class Loader:
    def __init__(self, workload, threads):
        self._workload, self._threads = workload, threads

    def __iter__(self):
        workload = self._workload
        pipeline = (
            PipelineBuilder()
            .add_source(random.sample(range(workload.rows), workload.rows))
            .pipe(self._decoded, concurrency=self._threads)
            .aggregate(workload.batch)
            .pipe(_collated)
            .add_sink(3)
            .build(num_threads=self._threads, max_failures=0)
        )
        with pipeline.auto_stop():
            yield from pipeline.get_iterator(timeout=60)

    def _decoded(self, number):
        packets = spdl.io.demux_image(self._workload.path(number).read_bytes())
        left, top, width, height = random_box(packets.width, packets.height)
        flip = "hflip," * (random.random() < 0.5)
        steps = f"crop={width}:{height}:{left}:{top},scale={SIDE}:{SIDE}:flags=bilinear,{flip}format=rgb24"
        return spdl.io.decode_packets(packets, filter_desc=steps), number


def _collated(rows):
    frames, numbers = zip(*rows, strict=True)
    return spdl.io.to_torch(spdl.io.convert_frames(list(frames))).permute(0, 3, 1, 2), np.array(numbers)


def photos(setting, workers):
    return Loader(setting.workload, workers)
