"""Tables whose log says which of their Parquet files count: Delta Lake's is read, others are refused."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import unquote

import pyarrow.parquet as pq

from objds.errors import DataError
from objds.importers.finding import SourceFile
from objds.importers.places import Place, absolute, entries_if_visible
from objds.importers.survey import Survey, reading
from objds.importers.tabular.partitions import Partition, table_folder
from objds.names import listing

_LOG = "_delta_log"
_COMMIT = re.compile(r"([0-9]{20})\.json")
_CHECKPOINT = re.compile(r"([0-9]{20})\.checkpoint(?:\.[0-9]{10}\.([0-9]{10}))?\.parquet")
_ACTIONS = ("add", "remove", "metaData", "protocol", "sidecar")
_HARMLESS_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "vacuumProtocolCheck",
    "v2Checkpoint",
}
"""Those that matter only where a file or the table's settings show that they are in use."""
_WAY_OUT = "Write its rows as plain Parquet with the table's own tools, and import those."


def live_files(
    files: Sequence[SourceFile], survey: Survey
) -> tuple[list[SourceFile], dict[Place, Partition]]:
    """The files that hold current rows, and the partitions that a log gives them."""
    roots: dict[Place, Place | None] = {}
    tables: dict[Place, dict[Place, Partition]] = {}
    kept, partitions = [], {}
    for file in files:
        path = absolute(file.path)
        if (folder := table_folder(path)) not in roots:
            roots[folder] = _delta_root(folder)
        if (root := roots[folder]) is None:
            kept.append(file)
            continue
        if root not in tables:
            with reading(root / _LOG):
                tables[root] = _replay(root)
        if path not in tables[root]:
            survey.tally(
                "are no part of their Delta table as it is now, and were left out", file.name, "files"
            )
            continue
        kept.append(file)
        partitions[file.path] = tables[root][path]
    found = {absolute(file.path) for file in kept}
    for root, live in tables.items():
        if missing := [str(path) for path in live if path not in found and not path.is_file()]:
            raise DataError(f"The Delta table {root} lacks its files {listing(missing, 3)}. Copy all of it.")
    if not kept:
        raise DataError("The log of their Delta table says that none of the source files holds current rows.")
    return kept, partitions


def _delta_root(folder: Place) -> Place | None:
    """Writers put files one folder down for a random prefix, for change data, and in Iceberg."""
    for root in (folder, folder.parent):
        if entries_if_visible(root / _LOG):
            return root
    is_iceberg = folder.name == "data" and any(
        entry.name.endswith(".metadata.json") for entry in entries_if_visible(folder.parent / "metadata")
    )
    if is_iceberg or any(entries_if_visible(root / ".hoodie") for root in (folder, folder.parent)):
        raise DataError(
            f"{folder} belongs to {'an Iceberg' if is_iceberg else 'a Hudi'} table, whose files also hold rows "
            f"that were deleted or replaced. {_WAY_OUT} --raw takes every file as it is."
        )
    return None


def _replay(root: Place) -> dict[Place, Partition]:
    files: dict[str, Any] = {}
    settings: dict[str, Any] = {}
    for actions in _versions(root / _LOG):
        # Within a version, a file that is both removed and added stays.
        for action in actions:
            if action.get("remove"):
                files.pop(action["remove"]["path"], None)
        for action in actions:
            if action.get("add"):
                files[action["add"]["path"]] = action["add"]
            settings |= {
                name: action[name] for name in ("metaData", "protocol", "sidecar") if action.get(name)
            }
    configuration = dict(settings.get("metaData", {}).get("configuration") or {})
    unknown = [
        *sorted(set(settings.get("protocol", {}).get("readerFeatures") or ()) - _HARMLESS_FEATURES),
        *["deletion vectors"] * any(add.get("deletionVector") for add in files.values()),
        *["column mapping"] * (configuration.get("delta.columnMapping.mode", "none") != "none"),
        *["sidecar files"] * ("sidecar" in settings),
        *["files outside its folder"]
        * any(re.match(r"/|\w+:/|(.*/)?\.\./", unquote(path)) for path in files),
    ]
    if unknown:
        raise DataError(
            f"The Delta table {root} uses {', '.join(unknown)}, which objds can't read. {_WAY_OUT}"
        )
    return {
        root / unquote(path): {
            key: text or None for key, text in dict(add.get("partitionValues") or {}).items()
        }
        for path, add in files.items()
    }


def _versions(log: Place) -> Iterator[list[dict[str, Any]]]:
    """The actions of the latest whole checkpoint, then those of each later commit."""
    commits: dict[int, Place] = {}
    checkpoints: dict[tuple[int, int], list[Place]] = {}
    for entry in entries_if_visible(log):
        if commit := _COMMIT.fullmatch(entry.name):
            commits[int(commit[1])] = entry
        elif checkpoint := _CHECKPOINT.fullmatch(entry.name):
            checkpoints.setdefault((int(checkpoint[1]), int(checkpoint[2] or 1)), []).append(entry)
    start = max((key for key, parts in checkpoints.items() if len(parts) == key[1]), default=(-1, 0))
    actions = []
    for part in checkpoints.get(start, ()):
        with part.open("rb") as file, pq.ParquetFile(file) as opened:
            wanted = [name for name in _ACTIONS if name in opened.schema_arrow.names]
            actions += opened.read(wanted, use_threads=False).to_pylist()
    yield actions
    for version in range(start[0] + 1, max([*commits, start[0], 0]) + 1):
        if version not in commits:
            raise DataError(f"{log} lacks version {version}, so the table's files are unknown. {_WAY_OUT}")
        with commits[version].open("rb") as file:
            yield [json.loads(line) for line in file if line.strip()]
