"""Video files as the frames of logs."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import IO, Any

import numpy as np

from objds.datatypes.casts import Refused
from objds.datatypes.frames.encoding import DEFAULT_GOP, encoded_frames
from objds.datatypes.frames.files import NeedsEncoding, frame_times, pixels_in, rate_of, read_track
from objds.datatypes.frames.groups import frames_of
from objds.errors import DataError
from objds.importers.files.places import Place, file_size, state_of
from objds.importers.linking.frames import LinkedFrames
from objds.importers.linking.ragged import RaggedAddress
from objds.importers.surveying.batches import RawBatch, side_by_side
from objds.importers.surveying.survey import Array, Log, Part, Survey
from objds.schema import DataAttribute, Schema

_BATCH_FRAMES = 256
_LONG_GROUP = 100
_SHOWN = 20


class BadVideo(DataError):
    """Its text names the file and the cause."""


class VideoFile:
    def __init__(self, place: Place, survey: Survey) -> None:
        """Counts its frames. Raises `BadVideo`."""
        self.place, self._gop = place, survey.options.gop
        self._is_linked = survey.is_link
        self._source: Generator[Any, None, None] | None = None
        self._position = 0
        if not place.is_file():
            raise BadVideo(f"{place} is missing")
        survey.states[place] = state_of(place)
        survey.cleanup.callback(self._close)
        with self._naming():
            self._track = track = None if self._gop else read_track(self._open, survey.options.check)
            self.times = np.sort(track.times[track.numbers >= 0] if track else frame_times(self._open))
            """Each frame's time, in seconds."""
            if not len(self.times):
                raise Refused("it has no frame that decodes")
        if track and track.frames > _LONG_GROUP * len(track.starts):
            survey.tally(
                f"have keyframes over {_LONG_GROUP} frames apart, so single frames read slowly. An import with "
                f"--gop {DEFAULT_GOP} encodes them anew",
                place.name,
                "videos",
            )
        if track and track.bits > 8:
            survey.tally("have over 8 bits a channel, and read as 8", place.name, "videos")

    def _open(self) -> IO[bytes]:
        return self.place.open("rb")

    def array(self, name: str, start: int = 0, stop: int | None = None) -> Array:
        """These frames as an attribute."""
        stop = len(self.times) if stop is None else stop
        size = file_size(self.place) * (stop - start) // len(self.times)
        read = partial(self._read, name, start, stop)
        array = Array(name, (DataAttribute(name, "video"),), stop - start, size, read, place=self.place)
        array.addresses = {
            name: RaggedAddress(lambda: LinkedFrames(one for some in read(1) for one in some[name]))
        }
        return array

    def _read(self, name: str, start: int, stop: int, _share: float) -> Iterator[RawBatch]:
        with self._naming():
            frames = self._between(start, stop)
            if self._gop:
                frames = encoded_frames(frames, self._gop, rate=rate_of(self._open))
            while some := list(islice(frames, _BATCH_FRAMES)):
                yield {name: some}

    def _between(self, start: int, stop: int) -> Iterator[Any]:
        """One file may hold many logs, so reading goes on from where it stopped."""
        if self._source is None or start < self._position:
            self._close()
            self._source, self._position = self._from_start(), 0
        for frame in islice(self._source, stop - self._position):
            self._position += 1
            if self._position > start:
                yield frame
        if stop == len(self.times):
            self._close()

    def _from_start(self) -> Generator[Any, None, None]:
        if self._track is None:
            yield from pixels_in(self._open)
        else:
            yield from frames_of(self._track.groups(with_addresses=self._is_linked))

    def _close(self) -> None:
        if self._source is not None:
            self._source.close()
        self._source = None

    @contextmanager
    def _naming(self) -> Iterator[None]:
        try:
            yield
        except Refused as refused:
            advice = f". An import with --gop {DEFAULT_GOP} encodes it anew" * isinstance(
                refused, NeedsEncoding
            )
            raise BadVideo(f"{self.place} can't be taken: {refused.cause}{advice}") from None


def constant_array(schema: Schema, row: Mapping[str, Any], rows: int) -> Array:
    """Values that hold for all frames of a log. `row` is a batch of one."""

    def read(_share: float) -> Iterator[RawBatch]:
        for start in range(0, rows, _BATCH_FRAMES):
            count = min(_BATCH_FRAMES, rows - start)
            yield {
                name: values.repeat(count, 0) if isinstance(values, np.ndarray) else list(values) * count
                for name, values in row.items()
            }

    return Array("", schema, rows, 0, read)


def log_part(origin: str, log: str, arrays: Sequence[Array]) -> Part:
    """One log, from arrays with the same rows."""
    arrays = [array for array in arrays if array.schema]
    if not arrays:
        raise DataError(f"{origin} holds nothing to import. Check --select and --skip.")
    rows = arrays[0].rows or 0
    return Part(
        origin,
        tuple(attribute for array in arrays for attribute in array.schema),
        rows,
        sum(array.size or 0 for array in arrays),
        lambda: side_by_side([array.read(1 / len(arrays)) for array in arrays]),
        logs=[Log(log, 0, rows)],
        locate=lambda row: f"frame {row:,}",
        arrays=arrays,
        place=next((array.place for array in arrays if array.place), None),
    )


def leave_out(bad: Sequence[str], noun: str, survey: Survey) -> None:
    """Refuses them, unless the user asked to go on without."""
    if bad and (survey.options.on_error != "skip" or not survey.parts):
        lines = "".join(f"\n{line}." for line in bad[:_SHOWN])
        more = f"\n... and {len(bad) - _SHOWN:,} more." * (len(bad) > _SHOWN)
        skip = ", or leave them out with --on-error skip" * bool(survey.parts)
        raise DataError(f"{len(bad):,} of the {noun} are bad:{lines}{more}\nReplace them{skip}")
    survey.left_out += bad
