"""An MKV or WebM file gives all its frames, or is refused."""

import io
import random
import re
from contextlib import nullcontext
from fractions import Fraction
from tempfile import NamedTemporaryFile

import av
import numpy as np
import pytest

from objds import DataConfig
from objds.datatypes.casts import Refused
from objds.datatypes.frames.files import frame_times, read_track
from objds.errors import DataError
from objds.importers import import_data, link
from tests.support.videos import H264, VP9, footage

FRAMES, CLUSTER, UNKNOWN_SIZE = 40, b"\x1f\x43\xb6\x75", b"\xff"


def written(container="matroska", codec=H264, pix_fmt="yuv420p", **options):
    """With sound, and frames at uneven times."""
    options = {"cluster_time_limit": "200", **options}
    with NamedTemporaryFile() as file, av.open(file.name, "w", container, options) as output:
        video = output.add_stream(codec[0], 30, dict(codec[1]), width=48, height=32, pix_fmt=pix_fmt)
        audio = output.add_stream("libopus", 48_000, layout="mono")
        for at, pixels in enumerate(footage(FRAMES, (48, 32))):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels))
            frame.pts, frame.time_base = at + at // 7, Fraction(1, 30)
            sound = av.AudioFrame.from_ndarray(np.zeros((1, 1600), "int16"), "s16", "mono")
            sound.sample_rate, sound.pts = 48_000, 1600 * at
            output.mux([*video.encode(frame), *audio.encode(sound)])
        output.mux([*video.encode(None), *audio.encode(None)])
        output.close()
        return file.read()


def from_a_browser():
    """Its clusters state no size either. Each begins with a Void element and a laced block of sound."""

    def opening(found):
        rest = found[1][9 - found[1][0].bit_length() :]
        time, rest = rest[: 2 + rest[1] - 128], rest[2 + rest[1] - 128 :]
        laced = b"\xa3\x8b\x82\0\0\x84\x01" + b"\xf8\xff\xfe" * 2
        return CLUSTER + UNKNOWN_SIZE + time + b"\xec\x82\0\0" + laced + rest

    return re.sub(CLUSTER + b"(.{16})", opening, written("webm", VP9, live="1"), flags=re.DOTALL)


KINDS = {
    "plain": written,
    "cues in front": lambda: written(cues_to_front="1"),
    "room for cues": lambda: written(reserve_index_space="2000"),
    "padded": lambda: written() + bytes(100),
    "live": lambda: written(live="1"),
    "alpha": lambda: written("webm", VP9, "yuva420p"),
    "browser": from_a_browser,
}


def opener(data):
    return lambda: nullcontext(io.BytesIO(data))


@pytest.mark.parametrize("kind", KINDS)
def test_damage_loses_no_frame_silently(kind):
    whole, rng, refused = KINDS[kind](), random.Random(0), 0
    assert read_track(opener(whole)).frames == len(set(frame_times(opener(whole)))) == FRAMES
    with av.open(io.BytesIO(whole)) as file:
        blocks = [one.pos for one in file.demux() if one.size]
    for _ in range(60):
        at, length = rng.choice(blocks) + rng.randrange(-20, 5), rng.choice([1, 1, 4, 300])
        data = whole[:at] + rng.choice([bytes, rng.randbytes])(length) + whole[at + length :]
        try:
            assert read_track(opener(data)).frames == FRAMES, (at, length)
        except Refused:
            refused += 1
    assert refused > 10


def test_a_block_of_no_track_is_damage():
    whole = written()
    with av.open(io.BytesIO(whole)) as file:
        at = [one.pos for one in file.demux(video=0) if one.size][-1]
    with pytest.raises(Refused, match="damaged at byte"):
        read_track(opener(whole[:at] + b"\x89" + whole[at + 1 :]))


@pytest.mark.parametrize(("add", "options"), [(import_data, {}), (import_data, {"gop": 4}), (link, {})])
def test_the_refusal_names_the_file_and_a_step_that_works(tmp_path, add, options):
    whole, path, config = written(), tmp_path / "a.mkv", DataConfig(tmp_path, dataset_name="d")
    at = whole.rindex(CLUSTER)
    path.write_bytes(damaged := whole[:at] + bytes(4) + whole[at + 4 :])
    with pytest.raises(DataError, match=rf"a\.mkv.*damaged at byte {at:,}.*-c copy"):
        add(path, config, **options)
    with av.open(io.BytesIO(damaged)) as source, av.open(path, "w") as copy:
        stream = copy.add_stream_from_template(source.streams.video[0])
        for packet in (packets := [one for one in source.demux(video=0) if one.size]):
            packet.stream = stream
            copy.mux(packet)
    assert add(path, config, **options).rows == len(packets) < FRAMES
