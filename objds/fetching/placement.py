"""Where an edited version keeps each attribute of each row.

Its shards and column files are laid end to end as one `ShardSet`, which the backends read like any other. A
`Track` leads from a stored row to the row there that holds an attribute's value.
"""

from collections.abc import Sequence
from itertools import groupby

import numpy as np

from objds.fetching.shards import Run, ShardSet
from objds.format.arrays import arrays_of, stored_arrays
from objds.format.contents import Contents
from objds.format.edits import ColumnFile
from objds.format.links.sources import Sources
from objds.format.numbering import Mask
from objds.schema import DataAttribute, Schema
from objds.store import Store


class Track:
    """Stretches of stored rows, each of which lies in one file. Attributes that lie together share one."""

    def __init__(self, ends: np.ndarray, files: np.ndarray, shifts: np.ndarray) -> None:
        self.ends, self.files, self._shifts = ends, files, shifts
        self._shift = int(shifts[0]) if len(shifts) and (shifts == shifts[0]).all() else None

    def stretches(self, stored: np.ndarray) -> np.ndarray:
        return self.ends.searchsorted(stored, "right")

    def rows(self, stored: np.ndarray) -> np.ndarray:
        if self._shift is not None:
            return stored + self._shift if self._shift else stored
        rows: np.ndarray = stored + self._shifts.take(self.stretches(stored))
        return rows


class Placement:
    def __init__(self, store: Store, contents: Contents, sources: Sources) -> None:
        self.schema, self.shards = contents.schema, contents.shards
        numbers = {array: number for number, array in enumerate(stored_arrays(self.schema))}
        current, entries, runs = contents.attributes, list(contents.shards), []

        def run_of(stop: int, held: dict[int, DataAttribute]) -> Run:
            arrays = stored_arrays(tuple(held.values()))
            places = {array: place for place, array in enumerate(arrays)}
            pairs = (
                pair
                for identity in held.keys() & current.keys()
                for pair in zip(arrays_of(current[identity]), arrays_of(held[identity]), strict=True)
            )
            return Run(stop, arrays, {numbers[ours]: places[theirs] for ours, theirs in pairs})

        stops = [era.first for era in contents.eras[1:]] + [len(entries)]
        runs += [run_of(stop, era.attributes) for era, stop in zip(contents.eras, stops, strict=False)]
        placed: dict[str, list[tuple[int, ColumnFile]]] = {}
        for name, storage in contents.storage.items():
            placed[name] = list(enumerate(storage.files, len(entries)))
            for attribute, files in groupby(storage.files, lambda file: file.attribute):
                entries += [file.shard for file in files]
                runs.append(run_of(len(entries), {storage.identity: attribute}))
        self.files = ShardSet(store, self.schema, entries, sources, runs)
        self.ends = self.files.ends[: len(self.shards)]
        in_shards = self._track([])
        self.tracks = {name: self._track(files) if files else in_shards for name, files in placed.items()}

    def _track(self, files: list[tuple[int, ColumnFile]]) -> Track:
        edges = [edge for _, file in files for edge in (file.first, file.stop) if edge]
        ends = np.union1d(self.ends, np.array(edges, np.int64))
        numbers, shifts = self.ends.searchsorted(ends), np.zeros_like(ends)
        for number, file in files:
            start, stop = ends.searchsorted([file.first, file.stop], "right")
            numbers[start:stop], shifts[start:stop] = number, self.files.starts[number] - file.first
        last = np.diff(numbers, append=-1) != 0
        return Track(ends[last], numbers[last], shifts[last])


class EditedShards(ShardSet):
    """The shards as orders see them: without their deleted rows, and with the files that their readers want."""

    def __init__(self, placement: Placement, mask: Mask) -> None:
        files = placement.files
        super().__init__(files.store, placement.schema, placement.shards, files.sources)
        self.placement, self.mask = placement, mask
        self._count(np.diff(mask.rows_before(placement.ends), prepend=0))
        self._wanted: dict[Track, tuple[np.ndarray, np.ndarray]] = {}
        """The stretches of each track that each shard overlaps, from one up to another."""
        self.cached_sizes = np.zeros_like(self.ends)

    def want(self, attributes: Schema) -> None:
        """A file counts in full for each shard that needs it, so that what is pinned is sure to fit."""
        for track in (self.placement.tracks[one.name] for one in attributes):
            if track not in self._wanted:
                first, stop = overlaps = self._overlaps(track)
                self._wanted = {**self._wanted, track: overlaps}
                sizes = np.append(0, self.placement.files.cached_sizes[track.files].cumsum())
                self.cached_sizes = self.cached_sizes + sizes[stop] - sizes[first]

    def files_of(self, shards: Sequence[int]) -> Sequence[int]:
        wanted = self._wanted.items()
        files = (track.files[first[one] : stop[one]] for one in shards for track, (first, stop) in wanted)
        return list(dict.fromkeys(file for some in files for file in some.tolist()))

    @property
    def row_bytes(self) -> np.ndarray:
        total, each = np.zeros(len(self.ends)), self.placement.files.row_bytes
        for track in set(self.placement.tracks.values()):
            total += [
                each[track.files[first:stop]].mean()
                for first, stop in zip(*self._overlaps(track), strict=True)
            ]
        return total

    def _overlaps(self, track: Track) -> tuple[np.ndarray, np.ndarray]:
        ends = self.placement.ends
        return track.stretches(np.append(0, ends)[:-1]), track.stretches(ends - 1) + 1
