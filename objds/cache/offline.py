"""A copy of a dataset's commits beside its kept shards, so that it opens with no server."""

import os
import re
from contextlib import suppress

from objds.cache.folder import PARTIAL, CacheFolder, touch
from objds.errors import IntegrityError, NotFoundError
from objds.format.digest import digest_of
from objds.format.history import History, pack_commits
from objds.format.keys import new_id
from objds.format.snapshot import Snapshot, snapshot_of
from objds.store import Store

_VERSION_MARK = re.compile(r"([0-9a-f]{32})\.v([0-9]+)")


def remember(folder: CacheFolder, history: History, snapshot: Snapshot) -> None:
    """Save the commits, and note that this version was opened to be kept."""
    path, pack = _path(folder, history.store), pack_commits(history.commits)
    with folder.clear_errors():
        os.makedirs(records_folder(folder), exist_ok=True)
        touch(os.path.join(records_folder(folder), f"{snapshot.dataset_id}.v{snapshot.version}"))
        with suppress(FileNotFoundError), open(path, "rb") as file:
            if file.read() == pack:
                return
        temporary = f"{path}.{new_id()}"
        try:
            with open(temporary, "wb") as file:
                file.write(pack)
            os.replace(temporary, path)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(temporary)


def recall(folder: CacheFolder, store: Store) -> History:
    history, path = History(store), _path(folder, store)
    try:
        with open(path, "rb") as file:
            history.add_pack(file.read())
    except FileNotFoundError:
        pass
    except OSError as error:
        raise IntegrityError(
            f"The cached commits in {path} can't be used; run `objds pull` again. {error}"
        ) from error
    if history.described_by is None:
        raise NotFoundError(
            f"{store.url()} is not in the cache at {folder.root}, so it can't be opened offline. Run `objds pull`, "
            "or prefetch() with clear=False, while the store can be reached."
        )
    return history


def kept_version(folder: CacheFolder, history: History) -> int | None:
    """The newest kept version that is wholly cached, or else the newest kept version."""
    newest = None
    with folder.clear_errors():
        for dataset, version in sorted(filter(None, map(version_mark, records(folder))), reverse=True):
            if dataset == history.commits[0].dataset_id:
                with suppress(NotFoundError):  # `objds gc` has removed it since.
                    if _is_whole(folder, snapshot_of(history, version)):
                        return version
                    newest = newest or version
    return newest


def records_folder(folder: CacheFolder) -> str:
    """The folder of the saved commits, which all hosts share."""
    return os.path.join(folder.user_path, "offline")


def records(folder: CacheFolder) -> list[str]:
    with suppress(FileNotFoundError):
        return os.listdir(records_folder(folder))
    return []


def version_mark(record: str) -> tuple[str, int] | None:
    """The dataset id and the version that a record notes. None for saved commits."""
    match = _VERSION_MARK.fullmatch(record)
    return (match[1], int(match[2])) if match else None


def _is_whole(folder: CacheFolder, snapshot: Snapshot) -> bool:
    names = [*folder.kept(snapshot.dataset_id), *folder.kept_elsewhere(snapshot.dataset_id)]
    digests = {name.partition(".")[0] for name in names if not name.endswith(PARTIAL)}
    return all(shard.digest in digests for shard in (*snapshot.shards, *snapshot.contents.column_files))


def _path(folder: CacheFolder, store: Store) -> str:
    return os.path.join(records_folder(folder), f"{digest_of([os.fsencode(store.identity)])}.jsonl")
