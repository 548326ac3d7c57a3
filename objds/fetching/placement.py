"""Where an edited version keeps each attribute of each row.

Its shards and column files are laid end to end as one `ShardSet`, which the backends read like any other. A
`Track` leads from a stored row to the row there that holds an attribute's value.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np

from objds.fetching.shards import Run, ShardSet
from objds.format.arrays import arrays_of, stored_arrays
from objds.format.contents import Contents
from objds.format.edits import ColumnFile
from objds.format.links.sources import Sources
from objds.format.numbering import DeletedRows
from objds.sampling.arrays import Bins
from objds.sampling.units import RowRuns
from objds.schema import DataAttribute
from objds.store import Store


class Track:
    """Stretches of stored rows, each of which lies in one file. Attributes that lie together share one."""

    def __init__(self, ends: np.ndarray, files: np.ndarray, shifts: np.ndarray, splits_shards: bool) -> None:
        self.ends, self.files, self._shifts = ends, files, shifts
        self.splits_shards, self._bins = splits_shards, Bins(ends)
        self._shift = int(shifts[0]) if len(shifts) and (shifts == shifts[0]).all() else None

    def stretches(self, stored: np.ndarray) -> np.ndarray:
        return self._bins.of(stored)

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
        return Track(ends[last], numbers[last], shifts[last], len(np.setdiff1d(ends[last], self.ends)) > 0)


class EditedShards(ShardSet):
    """The shards as orders see them: without their deleted rows."""

    def __init__(self, placement: Placement, mask: DeletedRows) -> None:
        files = placement.files
        super().__init__(files.store, placement.schema, placement.shards, files.sources)
        self.placement, self.mask = placement, mask
        self._count(np.diff(mask.rows_before(placement.ends), prepend=0))

    def located(
        self, attributes: Sequence[DataAttribute], runs: RowRuns
    ) -> Iterator[tuple[tuple[int, ...], RowRuns]]:
        starts, stops, owners = runs.cut_at(self.mask.gaps)[0]
        stored = RowRuns(first := self.mask.stored(starts), first + (stops - starts), owners)
        tracks: dict[Track, list[DataAttribute]] = {}
        for one in attributes:
            tracks.setdefault(self.placement.tracks[one.name], []).append(one)
        for track, some in tracks.items():
            starts, stops, owners = stored.cut_at(track.ends)[0]
            yield (
                self.numbers_of(some),
                RowRuns(first := track.rows(starts), first + (stops - starts), owners),
            )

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
