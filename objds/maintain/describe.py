"""Plain descriptions of datasets, from their commits."""

import os
from typing import Any

from objds.config import DataConfig, StorageConfig
from objds.config.sources import folders_above
from objds.config.storage import describe
from objds.errors import AccessError, FormatError, IntegrityError, NotFoundError
from objds.format import keys, logs
from objds.format.commit import DATASET, RUN
from objds.format.digest import checked_bytes
from objds.format.entries import StoredFile
from objds.format.history import History
from objds.format.snapshot import Snapshot, snapshot_of
from objds.maintain import checkpoints, inventory
from objds.store import Store
from objds.threads import each

_LISTED_AT_ONCE = 8


def list_datasets(config: StorageConfig, timeout: float) -> list[dict[str, Any]]:
    """The datasets directly under a prefix, or the one that it names. One that doesn't open has a `problem`."""
    root = config.root_store(timeout)
    if root.in_place and os.path.isfile(root.url()):
        raise NotFoundError(f"{root.url()} is a file, not a folder of datasets.")
    if inventory.stored_versions(root):
        return [found for found in [_summary(root)] if found is not None]
    stores = [root.child(name) for name in root.folders() if name.isprintable() and "\\" not in name]
    return [found for found in each(_summary, stores, _LISTED_AT_ONCE) if found is not None]


def describe_dataset(config: DataConfig, version: int | str | None, timeout: float) -> dict[str, Any]:
    history = config.history(timeout)
    snapshot, store = snapshot_of(history, version), history.store
    return {
        **_overview(snapshot, history),
        "dataset_id": snapshot.dataset_id,
        "oldest_version": max(1, history.retired_before),
        "latest_version": history.version,
        "shards": len(snapshot.shards),
        "values_size": sum(
            shard.values_size for shard in (*snapshot.shards, *snapshot.contents.column_files)
        ),
        **_edits(snapshot),
        **({"tags": history.tags} if history.tags else {}),
        **_links(snapshot),
        "files": {name: file.size for name, file in snapshot.files.items()},
        **(_count_logs(snapshot, store) if snapshot.kind == DATASET else {}),
    }


def list_versions(config: DataConfig, timeout: float) -> list[dict[str, Any]]:
    """As `Reader.history()`, and whether `gc` has retired each."""
    history = config.history(timeout)
    return [{**one, "retired": history.is_retired(one["version"])} for one in snapshot_of(history).log]


def _summary(store: Store) -> dict[str, Any] | None:
    try:
        history = History(store).update()
        if history.described_by is not None:
            return _overview(snapshot_of(history), history)
        if not history.commits and not any(inventory.own_objects(store, *inventory.PATTERNS)):
            return None
        problem = f"Nothing is published at {store.url()}: a write is under way, or was given up."
    except (AccessError, FormatError, IntegrityError, NotFoundError) as error:
        problem = str(error)
    name, _ = keys.identity_in(os.path.basename(store.url()), {})
    return {"dataset_name": name, "url": store.url(), "problem": problem}


def _overview(snapshot: Snapshot, history: History) -> dict[str, Any]:
    size = sum(entry.size for entry in snapshot.contents.objects())
    found = {**describe(snapshot, history.store.url()), "size": size, "time": snapshot.log[-1]["time"]}
    return found | checkpoints.overview(history) if snapshot.kind == RUN else found


def _edits(snapshot: Snapshot) -> dict[str, Any]:
    """What a compaction would fold in."""
    contents = snapshot.contents
    edits = {
        "deleted_rows": contents.deleted,
        "column_files": len(contents.column_files),
        "patches": len(contents.patches),
    }
    return {"edits": edits} if contents.is_edited else {}


def _links(snapshot: Snapshot) -> dict[str, Any]:
    links = [shard.link for shard in snapshot.shards if shard.link]
    linked = {
        "shards": len(links),
        "unchecked_shards": sum(not link.checked for link in links),
        "size": sum(link.size for link in links),
        "sources": folders_above({folder: None for link in links for folder in link.under}),
    }
    return {"linked": linked} if links else {}


def _count_logs(snapshot: Snapshot, store: Store) -> dict[str, Any]:
    def fetch(file: StoredFile) -> bytes:
        return bytes(checked_bytes(store, file.key, file.size, file.digest))

    tables, mask = snapshot.tables, snapshot.mask(store, fetch)
    stored, anchors = logs.read_logs(tables, store, fetch), dict.fromkeys(logs.anchor_names(tables), 0)
    for _, file in tables:
        if file.name.startswith(logs.ANCHORS):
            anchors[file.name.removeprefix(logs.ANCHORS)] += file.size // logs.NUMBER.itemsize
    for name in anchors if mask.count else ():
        anchors[name] = len(mask.left_of(logs.read_anchors(name, tables, stored, store, fetch)))
    return {"logs": len(mask.logs_left(stored).names), "anchors": anchors}
