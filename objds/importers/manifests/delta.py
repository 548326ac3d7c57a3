"""Tables whose log says which of their Parquet files count: `deltalake` reads Delta's, and others are refused."""

import json
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote

from objds.errors import DataError, import_extra
from objds.importers.files.places import Place, SourceFile, absolute, entries_if_visible, table_folder
from objds.importers.surveying.survey import Declared, Survey, reading
from objds.names import listing
from objds.threads import each

_LOG = "_delta_log"
_KNOWN_FEATURES = {
    *("columnMapping", "deletionVectors", "timestampNtz", "typeWidening", "typeWidening-preview"),
    *("v2Checkpoint", "vacuumProtocolCheck"),
}
_WAY_OUT = "Write its rows as plain Parquet with the table's own tools, and import those."
_DOWNLOADS_AT_ONCE = 16


def live_files(files: Sequence[SourceFile], survey: Survey) -> list[SourceFile]:
    """The files that hold current rows. Their schema and partitions go to `survey.declared`."""
    if survey.options.raw:
        return list(files)
    roots: dict[Place, Place | None] = {}
    tables: dict[Place, dict[Place, Declared]] = {}
    kept = []
    for file in files:
        path = absolute(file.path)
        if (folder := table_folder(path)) not in roots:
            roots[folder] = _delta_root(folder)
        if (root := roots[folder]) is None:
            kept.append(file)
            continue
        if root not in tables:
            tables[root] = _current_files(root)
        if path in tables[root]:
            kept.append(file)
            survey.declared[str(file.path)] = tables[root][path]
        else:
            survey.tally(
                "are no part of their Delta table as it is now, and were left out", file.name, "files"
            )
    found = {absolute(file.path) for file in kept}
    for root, live in tables.items():
        if missing := [str(path) for path in live if path not in found and not path.is_file()]:
            raise DataError(f"The Delta table {root} lacks its files {listing(missing, 3)}. Copy all of it.")
        survey.tables[root] = list(live)
    if not kept:
        raise DataError("The log of their Delta table says that none of the source files holds current rows.")
    return kept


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


def _current_files(root: Place) -> dict[Place, Declared]:
    deltalake = import_extra("deltalake", "delta", "Importing a Delta table")
    pa = import_extra("pyarrow", "delta", "Importing a Delta table")
    with reading(root / _LOG), _local_log(root) as folder:
        table = deltalake.DeltaTable(folder)
        files, schema = pa.table(table.get_add_actions()), pa.schema(table.schema().to_arrow())
        features = set(table.protocol().reader_features or ())
        mapping = table.metadata().configuration.get("delta.columnMapping.mode")
        partitioned_by = table.metadata().partition_columns
    paths = list(map(unquote, files["path"].to_pylist()))
    has_vectors = "deletion_vector" in files.column_names and files["deletion_vector"].null_count < len(files)
    unknown = [
        *sorted(features - _KNOWN_FEATURES),
        *["deletion vectors"] * has_vectors,
        *["column mapping by id"] * (mapping == "id"),
        *["files outside its folder"] * any(re.match(r"/|\w+:/|(.*/)?\.\./", path) for path in paths),
    ]
    if unknown:
        raise DataError(
            f"The Delta table {root} uses {', '.join(unknown)}, which objds can't read. {_WAY_OUT}"
        )
    columns = pa.schema([column for column in schema if column.name not in partitioned_by])
    partitions = files["partition"] if partitioned_by else [{}] * len(paths)
    return {
        root / path: Declared({}, columns, {name: partition[name] for name in partitioned_by})
        for path, partition in zip(paths, partitions, strict=True)
    }


@contextmanager
def _local_log(root: Place) -> Iterator[Path]:
    """A bucket's log is copied from its last checkpoint on, so that only our client and its keys reach the store."""
    if isinstance(root, Path):
        yield root
        return
    entries = {entry.name: entry for entry in entries_if_visible(root / _LOG) if entry.is_file()}
    first = 0
    if "_last_checkpoint" in entries:
        with entries["_last_checkpoint"].open("rb") as file:
            first = json.load(file)["version"]
    wanted = {
        name: entry for name, entry in entries.items() if name[:20].isdecimal() and int(name[:20]) >= first
    }
    wanted |= {f"_sidecars/{one.name}": one for one in entries_if_visible(root / _LOG / "_sidecars")}
    with tempfile.TemporaryDirectory(prefix="objds-") as folder:
        Path(folder, _LOG, "_sidecars").mkdir(parents=True)

        def download(name: str) -> None:
            with wanted[name].open("rb") as source, open(Path(folder, _LOG, name), "wb") as copy:
                shutil.copyfileobj(source, copy)

        list(each(download, list(wanted), _DOWNLOADS_AT_ONCE))
        yield Path(folder)
