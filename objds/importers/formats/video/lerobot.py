"""LeRobot's datasets, versions 2 and 3. An episode is a log, and each camera's video is an attribute."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from objds.errors import ConfigError, DataError
from objds.importers.files.places import Place, SourceFile, absolute, read_whole
from objds.importers.finding.search import natural
from objds.importers.finding.splits import ALL, resolve_split, several_splits
from objds.importers.formats.video.files import BadVideo, VideoFile, leave_out, log_part
from objds.importers.options import flags
from objds.importers.surveying.batches import RawBatch
from objds.importers.surveying.huggingface import features_of
from objds.importers.surveying.survey import Array, Part, Survey, reading
from objds.importers.tabular.table import ArrowSource, add_sources
from objds.schema import NUMBER_TYPES

_KEPT = ("info.json", "stats.json", "episodes_stats.jsonl")
_PLACEHOLDER = re.compile(r"\{(\w+)(?::(0\d?d))?\}")
_TASK = "task"


def survey_lerobot(folders: Sequence[SourceFile], survey: Survey) -> None:
    bad: list[str] = []
    for folder in folders:
        with reading(folder.path):
            bad += _Dataset(folder.path, survey).add_episodes()
    leave_out(bad, "episodes", survey)


class _Episode(NamedTuple):
    name: str
    rows: ArrowSource
    cameras: list[Array]


class _Dataset:
    def __init__(self, folder: Place, survey: Survey) -> None:
        self._folder, self._survey, self._name = folder, survey, absolute(folder).name
        self._info = info = json.loads(self._bytes("meta/info.json"))
        if not (version := str(info["codebase_version"])).startswith(("v2.", "v3.")):
            raise DataError(
                f"{folder} is a LeRobot dataset of version {version:.20}. Convert it to 2.1 or 3.0."
            )
        self._is_joined = version.startswith("v3.")
        """Whether a file holds many episodes."""
        survey.options.offer([*info["features"], _TASK])
        videos = {name: one for name, one in info["features"].items() if one["dtype"] == "video"}
        self._cameras = [name for name in videos if survey.options.wants(name)]
        if depths := [name for name in self._cameras if _is_depth(videos[name])]:
            raise DataError(
                f"{folder} has depth videos, whose numbers would lose all but 8 bits. Leave them out with "
                + flags("--skip", depths)
            )
        self._tasks = self._read_tasks()
        self._table = lru_cache(1)(self._read_table)
        self._videos: dict[Place, VideoFile | BadVideo] = {}

    def add_episodes(self) -> list[str]:
        """Returns those that are bad, each with its cause."""
        survey, bad, parts = self._survey, [], []
        for entry in self._entries():
            name = f"{self._name}/episode_{entry['episode_index']:06d}"
            try:
                episode = _Episode(
                    name, self._rows(entry), [self._frames(entry, one) for one in self._cameras]
                )
            except BadVideo as error:
                bad.append(f"{name}: {error}")
            else:
                parts.append(self._part(episode))
        survey.parts += parts
        for name in (f"meta/{one}" for one in _KEPT):
            if self._place(name).is_file() and f"{self._name}/{name}" not in survey.options.skip:
                survey.add_file(
                    f"{self._name}/{name}", str(self._folder), partial(read_whole, [self._place(name)])
                )
        return bad

    def _part(self, episode: _Episode) -> Part:
        survey, arrays = self._survey, episode.cameras
        if any(map(survey.options.wants, episode.rows.schema.names)):
            add_sources([episode.rows], survey)
            table = survey.parts.pop()

            def read(_share: float) -> Iterator[RawBatch]:
                return table.read()

            rows = Array("", table.schema, table.rows, table.size, read)
            return replace(
                log_part(episode.rows.origin, episode.name, [*arrays, rows]), meanings=table.meanings
            )
        return log_part(episode.rows.origin, episode.name, arrays)

    def _entries(self) -> list[dict[str, Any]]:
        """The episodes of the wanted split."""
        if self._is_joined:
            chunks = _sorted(self._place("meta/episodes"))
            entries = [one for chunk in chunks for file in _sorted(chunk) for one in _records(file)]
        else:
            entries = self._lines("meta/episodes.jsonl")
        splits, wanted = self._info.get("splits") or {}, self._survey.options.split
        if wanted is None and len(splits) > 1:
            raise several_splits(list(splits))
        if wanted is not None and wanted != ALL:
            start, stop = map(int, splits[resolve_split(wanted, list(splits))].split(":"))
            entries = [one for one in entries if start <= one["episode_index"] < stop]
        if not entries:
            raise ConfigError(f"{self._folder} has no episodes{f' of the split {wanted!r}' * bool(wanted)}.")
        return sorted(entries, key=lambda one: one["episode_index"])

    def _read_tasks(self) -> dict[int, str]:
        if not self._is_joined:
            return {one["task_index"]: one[_TASK] for one in self._lines("meta/tasks.jsonl")}
        # The text is pandas' index, which had no name at first.
        tasks = _records(self._place("meta/tasks.parquet"))
        return {one["task_index"]: one[_TASK if _TASK in one else "__index_level_0__"] for one in tasks}

    def _rows(self, entry: dict[str, Any]) -> ArrowSource:
        place, number = self._file("data_path", entry, "data"), entry["episode_index"]
        if not place.is_file():
            raise BadVideo(f"{place} is missing")

        def table() -> Any:
            whole = self._table(place)
            return whole.filter(pc.equal(whole["episode_index"], number))

        found = table()
        if not np.array_equal(found["frame_index"].to_numpy(), np.arange(entry["length"])) or not len(found):
            raise BadVideo(
                f"{place} has {len(found):,} rows of it, not its {entry['length']:,} frames in order"
            )
        return ArrowSource(
            f"{place}, episode {number}",
            found.schema.remove_metadata(),
            len(found),
            lambda names: (one for one in table().select(names).to_batches()),
            lambda name: table()[name].combine_chunks(),
            features=features_of((found.schema.metadata or {}).get(b"huggingface")),
        )

    def _read_table(self, place: Place) -> Any:
        """A data file's table, with each row's task as text, and with the sizes that the features declare."""
        table = pq.read_table(pa.BufferReader(read_whole([place])[0]))
        for at, column in enumerate(table.schema):
            feature = self._info["features"].get(column.name, {})
            is_vector = feature.get("dtype") in NUMBER_TYPES and len(feature["shape"]) == 1
            if is_vector and pa.types.is_list(column.type):
                kind = pa.list_(column.type.value_type, feature["shape"][0])
                table = table.set_column(at, column.name, table[at].cast(kind))
        if _TASK in table.schema.names:
            return table
        texts = [self._tasks[number] for number in table["task_index"].to_pylist()]
        return table.append_column(_TASK, pa.array(texts, pa.string()))

    def _frames(self, entry: dict[str, Any], camera: str) -> Array:
        place = self._file("video_path", entry, f"videos/{camera}", video_key=camera)
        if place not in self._videos:
            try:
                self._videos[place] = VideoFile(place, self._survey)
            except BadVideo as error:
                self._videos[place] = error
        if isinstance(video := self._videos[place], BadVideo):
            raise video
        start, stop, length = 0, len(video.times), entry["length"]
        if self._is_joined:  # Half a frame early, so that no rounding of the times can choose another frame.
            ends = [
                entry[f"videos/{camera}/{end}_timestamp"] - 0.5 / self._info["fps"] for end in ("from", "to")
            ]
            start, stop = video.times.searchsorted(ends).tolist()
        if stop - start < length:
            raise BadVideo(f"{place} has {stop - start:,} of its {length:,} frames")
        if stop - start > length:
            self._survey.tally(
                "have frames after their last row, which are left out", place.name, "episodes' videos"
            )
        return video.array(camera, start, start + length)

    def _file(self, template: str, entry: dict[str, Any], prefix: str, **more: str) -> Place:
        number = entry["episode_index"]
        values = {"episode_index": number, "episode_chunk": number // self._info["chunks_size"], **more}
        values |= {name: entry.get(f"{prefix}/{name}") for name in ("chunk_index", "file_index")}
        return self._place(
            _PLACEHOLDER.sub(lambda found: format(values[found[1]], found[2] or ""), self._info[template])
        )

    def _place(self, name: str) -> Place:
        if any(part in ("", "..") or ":" in part for part in re.split(r"[/\\]", name)):
            raise DataError(f"{self._folder} names the file {name!r:.200}, which lies outside it.")
        return self._folder / name

    def _bytes(self, name: str) -> bytes:
        return read_whole([self._place(name)])[0]

    def _lines(self, name: str) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self._bytes(name).splitlines() if line.strip()]


def _is_depth(feature: dict[str, Any]) -> bool:
    info = feature.get("info") or feature.get("video_info") or {}
    return bool(info.get("is_depth_map") or info.get("video.is_depth_map"))


def _sorted(folder: Place) -> list[Place]:
    entries: list[Place] = [one for one in folder.iterdir() if not one.name.startswith(".")]
    return sorted(entries, key=lambda one: natural(one.name))


def _records(place: Place) -> list[dict[str, Any]]:
    """A metadata file's records, without each episode's statistics."""
    file = pq.ParquetFile(pa.BufferReader(read_whole([place])[0]))
    records: list[dict[str, Any]] = file.read(
        [one for one in file.schema_arrow.names if not one.startswith("stats/")]
    ).to_pylist()
    return records
